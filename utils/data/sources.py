"""Locates, downloads and loads the data sets that a config can name."""

import pickle
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from utils.data.domains import join_domains, read_domains
from utils.data.download import RemoteFile, fetch_file, unpack_archive
from utils.data.folders import read_classes, read_layout, read_named_dataset
from utils.data.hash_split import VALIDATION_HASH_INDEX, get_hash_values, split_by_content
from utils.data.image_set import ImageSet, Split, decode_square_images, hold_out
from utils.data.scenarios import create_class_order
from utils.engine.settings import ProtocolSettings
from utils.system.errors import UserError, format_suggestion, format_truncated_list

_HENDRYCKS_URL = "https://people.eecs.berkeley.edu/~hendrycks"
_CODA_SPLITS_URL = (
    "https://raw.githubusercontent.com/GT-RIPL/CODA-Prompt/"
    "6417d4f68754be68b697c7ca2323ee61e791e1a3/dataloaders/splits"
)
REMOTES = {
    "cifar": RemoteFile(
        # The mirror comes first: the authors' host is often throttled, which raises no error.
        "https://huggingface.co/datasets/nakroy/cifar100-python/resolve/"
        "201a32345d2c6b970e1a36c582930c83e09c96d2/cifar-100-python.tar.gz",
        "md5",
        "eb9058c3a382ffc7106e4002c42a8d85",
        fallback_urls=("https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz",),
    ),
    "imagenet-r": RemoteFile(
        f"{_HENDRYCKS_URL}/imagenet-r.tar",
        "sha256",
        "18c6bf493b39a0d975d48e587437f562caab9c52ae6327dcfa9dd8eb54aa1b52",
        fallback_urls=("https://huggingface.co/flashingtt/imagenet-r/resolve/main/imagenet-r.tar",),
    ),
    "imagenet-r train": RemoteFile(
        f"{_CODA_SPLITS_URL}/imagenet-r_train.yaml", "md5", "b90d9c763369c87dbd9becb80abd83b3"
    ),
    "imagenet-r test": RemoteFile(
        f"{_CODA_SPLITS_URL}/imagenet-r_test.yaml", "md5", "3ea5a3aa2e96578874254d4ee87321b3"
    ),
    "imagenet-a": RemoteFile(
        f"{_HENDRYCKS_URL}/imagenet-a.tar",
        "sha256",
        "3bb3632277e6ba6392ea64c02ddbf4dd2266c9caffd6bc09c9656d28f012589e",
    ),
    "cub": RemoteFile(
        "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz",
        "md5",
        "97eceeb196236b17998738112f37df78",
    ),
}
FIXED_TEST_FRACTION = 0.2


def _load_cifar100(root: Path) -> ImageSet:
    from torchvision.datasets import CIFAR100

    directory = unpack_archive(REMOTES["cifar"], root, CIFAR100.base_folder)
    try:
        datasets = [CIFAR100(root, train=train) for train in (True, False)]
    except RuntimeError:
        raise UserError(f"{directory} is incomplete or damaged; delete it and run again") from None
    train, test = (Split(dataset.data, np.array(dataset.targets)) for dataset in datasets)
    return ImageSet(datasets[0].classes, train, test, "official")


def _load_cifar50(root: Path) -> ImageSet:
    """Return CIFAR-100's first 50 classes in PILOT's order, each with its first files by name."""
    cifar100 = _load_cifar100(root)
    classes = create_class_order(100, shuffle=True, seed=1993)[:50]

    def select_first_files(images: Split, file: str, image_count: int) -> Split:
        # torchvision has just verified this file's checksum, but it drops the file names.
        content = (root / "cifar-100-python" / file).read_bytes()
        file_names = pickle.loads(content, encoding="latin1")["filenames"]
        class_indices = images.get_class_indices(100)
        selected = [
            sorted(class_indices[label], key=file_names.__getitem__)[:image_count]
            for label in classes
        ]
        labels = np.repeat(np.arange(50), [len(indices) for indices in selected])
        return Split(images.data[np.concatenate(selected)], labels)

    names = [f"{index:02}_{cifar100.class_names[label]}" for index, label in enumerate(classes)]
    return ImageSet(
        names,
        select_first_files(cifar100.train, "train", 100),
        select_first_files(cifar100.test, "test", 40),
        "official",
    )


def _load_digits(_: Path) -> ImageSet:
    from sklearn.datasets import load_digits

    digits = load_digits()
    grey = (digits.images * (255 / 16)).round().astype(np.uint8)
    images = Split(grey[..., None].repeat(3, axis=-1), digits.target)
    return hold_out(
        list("0123456789"), images, FIXED_TEST_FRACTION, "iprompt's own, 20% of each class"
    )


def _load_imagenet_r(root: Path) -> ImageSet:
    """Return ImageNet-R with CODA-Prompt's split."""
    split_files = [
        fetch_file(REMOTES[f"imagenet-r {split_name}"], root) for split_name in ("train", "test")
    ]
    directory = unpack_archive(REMOTES["imagenet-r"], root, "imagenet-r")
    layout = read_classes(directory)
    names = layout.class_names
    images = layout.images
    index_by_file = {
        "/".join(Path(path).parts[-2:]): index for index, path in enumerate(images.data)
    }
    splits = []
    for split_file in split_files:
        files = sorted(re.findall(r"imagenet-r/(\S+)", split_file.read_text("utf-8")))
        if missing := [file for file in files if file not in index_by_file]:
            raise UserError(
                f"{directory} lacks {format_truncated_list(missing)}; "
                "delete the folder and run again"
            )
        splits.append(images.take(np.array([index_by_file[file] for file in files])))
    return ImageSet(names, splits[0], splits[1], "CODA-Prompt's")


def _load_imagenet_a(root: Path) -> ImageSet:
    return read_named_dataset(
        unpack_archive(REMOTES["imagenet-a"], root, "imagenet-a"), FIXED_TEST_FRACTION
    )


def _load_cub(root: Path) -> ImageSet:
    return read_named_dataset(
        unpack_archive(REMOTES["cub"], root, "CUB_200_2011") / "images", FIXED_TEST_FRACTION
    )


@dataclass(frozen=True)
class DatasetSource:
    directory_name: str | None
    """A path below `data_root`. If it contains train/, as in PILOT, `load` is not called."""
    load: Callable[[Path], ImageSet] | None = None
    class_count: int = 0
    """The class count of `load`, so that task sizes can be validated before a download."""
    side_length: int | None = None
    """The size of small square images, which are then held in memory as one array."""

    def read_directory(self, directory: Path) -> tuple[int, Callable[[], ImageSet]]:
        """Return the class count of `directory`, and a function that returns its images."""
        images = read_named_dataset(directory, FIXED_TEST_FRACTION)
        return len(
            images.class_names
        ), lambda: decode_square_images(images, self.side_length) if self.side_length else images


SOURCES = {
    "cifar224": DatasetSource("cifar224", _load_cifar100, 100, side_length=32),
    "cifar50": DatasetSource("cifar50", _load_cifar50, 50),
    "digits": DatasetSource(None, _load_digits, 10),
    "imagenetr": DatasetSource("imagenet-r", _load_imagenet_r, 200),
    "imageneta": DatasetSource("imagenet-a", _load_imagenet_a, 200),
    "cub": DatasetSource("cub", _load_cub, 200),
    "cars": DatasetSource("cars", class_count=196),
    "objectnet": DatasetSource("objectnet"),
    "omnibenchmark": DatasetSource("omnibenchmark"),
    "vtab": DatasetSource("vtab-cil/vtab"),
}


def locate_dataset(
    protocol: ProtocolSettings, cache_directory: Path | None = None
) -> tuple[int, Callable[[], ImageSet]]:
    """Return the class count, without downloading, and a function that loads the images."""
    root = Path(protocol.data_root).expanduser()
    name = protocol.dataset
    if name == "folder":
        if not root.is_dir():
            raise UserError(f'"data_root": there is no folder {root.absolute()}')
        if protocol.domains:
            layouts = read_domains(root, protocol.domains)
            load_domains = partial(join_domains, layouts, protocol.test_fraction, cache_directory)
            return len(layouts[0].class_names), load_domains
        layout = read_layout(root)
        return len(layout.class_names), lambda: split_by_content(
            layout, protocol.test_fraction, cache_directory
        )
    if name not in SOURCES:
        known_names = [*SOURCES, "folder"]
        raise UserError(
            f'"dataset": unknown "{name}"{format_suggestion(name, known_names)}; choose from '
            f"{', '.join(known_names)}"
        )
    source = SOURCES[name]
    if source.directory_name:
        # `data_root` may also name the data set's own directory.
        directory = (
            root if root.name == Path(source.directory_name).name else root / source.directory_name
        )
        if (directory / "train").is_dir():
            return source.read_directory(directory)
        if "data_root" in protocol.model_fields_set and all(
            (root / split_name).is_dir() for split_name in ("train", "test")
        ):
            class_count, load_images = source.read_directory(root)
            if source.class_count not in (0, class_count):
                raise UserError(
                    f'"data_root": {root} has {class_count} classes, '
                    f"but {name} has {source.class_count}; "
                    'for other images, set "dataset" to "folder"'
                )
            return class_count, load_images
        if directory == root:
            root = root.parent
    if not (load_source := source.load):
        raise UserError(
            f"{name} has no download: put its train and test folders in {directory.absolute()}"
        )
    return source.class_count, lambda: load_source(root)


def load_dataset(protocol: ProtocolSettings, cache_directory: Path | None = None) -> ImageSet:
    """Return the training images and the test, or validation, images of `protocol`."""
    _, load_images = locate_dataset(protocol, cache_directory)
    images = load_images()
    if not protocol.val_fraction:
        return images
    split = f"validation, {protocol.val_fraction:.0%} of each class's training images"
    hash_values = get_hash_values(images.train, VALIDATION_HASH_INDEX)
    validation_set = hold_out(
        images.class_names, images.train, protocol.val_fraction, split, hash_values
    )
    return replace(validation_set, notes=images.notes)

"""Defines a labelled data set and its splits."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from utils.engine.loader.images import read_image
from utils.system.errors import UserError, format_truncated_list
from utils.system.progress import create_progress_bar


@dataclass(frozen=True)
class Split:
    data: NDArray[Any]
    """uint8 images [N, H, W, 3], or N file paths."""
    labels: NDArray[np.int64]
    digests: Any = None
    """None, or uint8 [N, 2, 32]: the SHA-256 of each file and of its pixels."""
    domains: Any = None
    """None, or the domain index of each image."""

    @property
    def file_digests(self) -> NDArray[np.uint8]:
        return self.digests[:, 0]

    @property
    def pixel_digests(self) -> NDArray[np.uint8]:
        return self.digests[:, 1]

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, indices: NDArray[Any]) -> "Split":
        """Return the images at `indices`, which may also be a boolean mask."""
        extras = (
            None if extra is None else extra[indices] for extra in (self.digests, self.domains)
        )
        return Split(self.data[indices], self.labels[indices], *extras)

    def get_class_indices(self, class_count: int) -> list[NDArray[np.int64]]:
        """Return the indices of each class's images."""
        ends = np.bincount(self.labels, minlength=class_count).cumsum()
        return np.split(np.argsort(self.labels, kind="stable"), ends[:-1])


@dataclass(frozen=True)
class ImageSet:
    class_names: list[str]
    train: Split
    test: Split
    split: str
    """A description of the split's origin, for reports."""
    notes: tuple[str, ...] = ()
    """Messages about ignored files and dropped images."""

    def relabel_after(self, known_names: list[str]) -> "ImageSet":
        """Return the images with the labels of `known_names`, and higher ones for new classes."""
        matches = match_names(self.class_names, known_names)
        names = known_names + [name for name in self.class_names if name not in matches]
        labels = np.array([names.index(matches.get(name, name)) for name in self.class_names])
        train, test = (
            replace(split, labels=labels[split.labels]) for split in (self.train, self.test)
        )
        return replace(self, class_names=names, train=train, test=test)


def index_by_casefold(names: Iterable[str]) -> dict[str, str]:
    """Map case-folded names to names, except those of 1 or 2 characters, where case matters."""
    return {name.casefold(): name for name in names if len(name) > 2}


def match_names(names: list[str], known_names: list[str]) -> dict[str, str]:
    """Map `names` to their exact, or else case-insensitive, matches in `known_names`."""
    spellings = index_by_casefold(known_names)
    matches = {
        name: name if name in known_names else spellings.get(name.casefold()) for name in names
    }
    return {name: match for name, match in matches.items() if match}


def hold_out(
    class_names: list[str], images: Split, fraction: float, split: str, hash_values: Any = None
) -> ImageSet:
    """Use `fraction` of each class for testing: at least one image, and never all.

    The split is independent of the seed. With `hash_values` in [0, 1], an image is held out if its
    value is below `fraction`.
    """
    class_indices = images.get_class_indices(len(class_names))
    small_classes = [
        name for name, indices in zip(class_names, class_indices, strict=True) if len(indices) < 2
    ]
    if small_classes:
        raise UserError(
            f"a class needs at least 2 images to be split, "
            f"unlike {format_truncated_list(small_classes)}"
        )
    is_held_out = np.zeros(len(images), dtype=bool)
    for label, indices in enumerate(class_indices):
        if hash_values is None:  # RandomState's output is stable across NumPy releases
            order = np.random.RandomState(label).permutation(indices)
            count = round(fraction * len(indices))
        else:
            order = indices[hash_values[indices].argsort()]
            count = (hash_values[indices] < fraction).sum()
        is_held_out[order[: min(max(1, count), len(indices) - 1)]] = True
    return ImageSet(class_names, images.take(~is_held_out), images.take(is_held_out), split)


def decode_square_images(images: ImageSet, side_length: int) -> ImageSet:
    """Return `images` as arrays for cropping on the device, if all are `side_length` square."""
    splits = []
    for split in (images.train, images.test):
        pixels = np.empty((len(split), side_length, side_length, 3), np.uint8)
        for index, path in enumerate(create_progress_bar(split.data, "Reading", delay=1)):
            try:
                image = read_image(path)
            except UserError:
                return images  # computing the digests reports every unreadable file
            if image.shape != pixels.shape[1:]:
                return images
            pixels[index] = image
        splits.append(Split(pixels, split.labels))
    return replace(images, train=splits[0], test=splits[1])

"""Tests for the named data sets, from local directories and from a loopback server."""

import hashlib
import io
import pickle
import shutil
import tarfile

import numpy as np
import pytest
from data_helpers import list_files_except_locks, load_dataset, run_file_server
from PIL import Image
from torchvision.datasets import CIFAR100

from utils.data import sources
from utils.data_manager import DataManager
from utils.engine.settings import ProtocolSettings
from utils.experiment.config import load_config
from utils.system.errors import UserError


@pytest.fixture(autouse=True)
def server(monkeypatch):
    with run_file_server(monkeypatch) as server:
        yield server


def create_archive(files, mode="w"):
    """Return a tar archive of `files`, which maps member names to contents."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def create_image_files(directory, class_sizes):
    """Return the contents of JPEG files and a README by their paths below `directory`."""
    buffer = io.BytesIO()
    Image.new("L", (8, 8)).save(buffer, "JPEG")
    files = {
        f"{directory}/n{label}/{index}.jpg": buffer.getvalue()
        for label, size in enumerate(class_sizes)
        for index in range(size)
    }
    return files | {f"{directory}/README.txt": b"about"}


def publish_imagenet_r(server):
    """Publish an archive of five images, and split lists in CODA-Prompt's format."""

    def create_split_list(*paths):
        lines = ["data:", *(f"- data/imagenet-r/{path}" for path in paths), "targets:", "- 0"]
        return "\n".join(lines).encode()

    server.publish("imagenet-r", create_archive(create_image_files("imagenet-r", [3, 2])))
    server.publish("imagenet-r train", create_split_list("n1/0.jpg", "n0/2.jpg", "n0/0.jpg"))
    server.publish("imagenet-r test", create_split_list("n1/1.jpg", "n0/1.jpg"))


def test_imagenet_r_uses_published_split_and_downloads_once(server, tmp_path):
    publish_imagenet_r(server)
    for _ in range(2):
        images = load_dataset(tmp_path, "imagenetr")
        assert [path[-8:] for path in images.test.data] == ["n0/1.jpg", "n1/1.jpg"]
        assert images.train.labels.tolist() == [0, 0, 1]
    assert len(server.requested_paths) == 3
    (tmp_path / "imagenet-r/n0/2.jpg").unlink()
    with pytest.raises(UserError, match=r"lacks n0/2\.jpg"):
        load_dataset(tmp_path, "imagenetr")


def test_imagenet_r_falls_back_to_second_source_and_verifies_its_checksum(server, tmp_path):
    publish_imagenet_r(server)
    archive = server.files.pop("/imagenet-r.tar")
    server.files["/second/imagenet-r.tar"] = create_archive(
        create_image_files("imagenet-r", [4, 2])
    )
    with pytest.raises(UserError, match=r"404.* or .*second/imagenet-r\.tar .*sha256 check"):
        load_dataset(tmp_path, "imagenetr")
    assert list_files_except_locks(tmp_path) == ["imagenet-r_test.yaml", "imagenet-r_train.yaml"]

    server.files["/second/imagenet-r.tar"] = archive
    server.requested_paths.clear()
    assert load_dataset(tmp_path, "imagenetr").train.labels.tolist() == [0, 0, 1]
    assert server.requested_paths == ["/imagenet-r.tar", "/second/imagenet-r.tar"]


@pytest.mark.parametrize(
    ("dataset", "key", "directory", "mode"),
    [("imageneta", "imagenet-a", "imagenet-a", "w"), ("cub", "cub", "CUB_200_2011/images", "w:gz")],
)
def test_archive_without_split_gets_fixed_holdout(dataset, key, directory, mode, server, tmp_path):
    server.publish(key, create_archive(create_image_files(directory, [10, 3]), mode))
    images = load_dataset(tmp_path, dataset)
    assert np.bincount(images.train.labels).tolist() == [8, 2]
    assert np.bincount(images.test.labels).tolist() == [2, 1]
    assert images.split.startswith("iprompt's own")


def test_cifar100_and_cifar50_load_from_archive(server, tmp_path, monkeypatch):
    def create_split_pickle(images_per_class):
        indices = np.arange(100 * images_per_class)
        labels = indices % 100
        data = np.zeros((len(indices), 3072), np.uint8)
        data[:, 0] = labels
        data[:, 1] = indices // 100
        names = [f"{999 - index // 100}.png" for index in indices]  # in descending order
        return pickle.dumps({"data": data, "fine_labels": labels.tolist(), "filenames": names})

    files = {
        "train": create_split_pickle(2),
        "test": create_split_pickle(42),
        "meta": pickle.dumps({"fine_label_names": [f"c{label}" for label in range(100)]}),
    }
    checksums = {name: hashlib.md5(content).hexdigest() for name, content in files.items()}
    assert sources.REMOTES["cifar"].checksum == CIFAR100.tgz_md5
    monkeypatch.setattr(CIFAR100, "train_list", [["train", checksums["train"]]])
    monkeypatch.setattr(CIFAR100, "test_list", [["test", checksums["test"]]])
    monkeypatch.setitem(CIFAR100.meta, "md5", checksums["meta"])
    members = {f"cifar-100-python/{name}": content for name, content in files.items()}
    server.publish("cifar", create_archive(members, "w:gz"))
    cifar100 = load_dataset(tmp_path, "cifar224")
    assert cifar100.train.data.shape == (200, 32, 32, 3)
    assert cifar100.train.data[:, 0, 0, 0].tolist() == cifar100.train.labels.tolist()
    cifar50 = load_dataset(tmp_path, "cifar50")
    assert cifar50.class_names[:2] == ["00_c68", "01_c56"]
    assert cifar50.test.data[:40, 0, :2, 0].tolist() == [[68, index] for index in range(41, 1, -1)]


@pytest.mark.parametrize("fault", ["missing", "truncated", "modified"])
def test_failed_download_names_path_for_manual_download(fault, server, tmp_path):
    content = create_archive(create_image_files("imagenet-a", [3, 3]))
    server.publish("imagenet-a", content)
    if fault == "missing":
        server.files.clear()
    elif fault == "truncated":
        server.max_response_bytes = 100
    else:
        server.files["/imagenet-a.tar"] += b"x"
    with pytest.raises(UserError, match=f"save that file as {tmp_path}/imagenet-a.tar"):
        load_dataset(tmp_path, "imageneta")
    allowed_files = {".imagenet-a.tar.part"} if fault == "truncated" else set()
    assert set(list_files_except_locks(tmp_path)) <= allowed_files
    (tmp_path / "imagenet-a.tar").write_bytes(content[:-1])
    with pytest.raises(UserError, match="fails its sha256 check"):
        load_dataset(tmp_path, "imageneta")
    (tmp_path / "imagenet-a.tar").write_bytes(content)
    assert len(load_dataset(tmp_path, "imageneta").test) == 2


def test_archive_member_outside_target_directory_is_rejected(server, tmp_path):
    files = create_image_files("imagenet-a", [3]) | {"../escaped": b"x"}
    server.publish("imagenet-a", create_archive(files))
    with pytest.raises(UserError, match="could not unpack"):
        load_dataset(tmp_path, "imageneta")
    assert list_files_except_locks(tmp_path) == ["imagenet-a.tar"]


def test_digits_load_without_download(server, tmp_path):
    digits = load_dataset(tmp_path, "digits")
    assert len(digits.train) + len(digits.test) == 1797
    assert digits.train.data.max() == 255
    assert server.requested_paths == []


def test_cars_preset_gives_ten_tasks_from_train_and_test_directories(server, tmp_path):
    for split, image_count in (("train", 2), ("test", 1)):
        for label in range(196):
            class_directory = tmp_path / "cars" / split / f"car{label:03}"
            class_directory.mkdir(parents=True)
            for index in range(image_count):
                image = Image.new("RGB", (4, 4), (label, index, image_count))
                image.save(class_directory / f"{index}.png")
    values = load_config({"data_root": str(tmp_path)}, ["cars"]).merge_layers()
    assert values["dataset"] == "cars"
    data = DataManager("cars", True, 1993, values["init_cls"], values["increment"], values)
    assert data.task_sizes == [16] + [20] * 9
    for index, class_count in enumerate(data.task_sizes):
        task = data.get_task(index)
        assert len(task.train[0]) == 2 * class_count
        assert len(task.test[0]) == class_count
        assert all(path.startswith(str(tmp_path / "cars/train")) for path in task.train[0])
        assert all(path.startswith(str(tmp_path / "cars/test")) for path in task.test[0])
    assert server.requested_paths == []


@pytest.mark.parametrize(
    ("dataset", "directory"),
    [
        ("imagenetr", "imagenet-r"),
        ("imageneta", "imagenet-a"),
        ("cub", "cub"),
        ("objectnet", "objectnet"),
        ("omnibenchmark", "omnibenchmark"),
        ("vtab", "vtab-cil/vtab"),
    ],
)
def test_pilot_directory_takes_precedence_over_download(
    dataset, directory, image_dataset, tmp_path
):
    shutil.copytree(image_dataset, tmp_path / directory)
    roots = [tmp_path, tmp_path / directory]
    if not sources.SOURCES[dataset].class_count:
        roots.append(image_dataset)
    for root in roots:
        assert len(load_dataset(root, dataset).train) == 42


def test_splits_in_default_root_are_not_used_as_named_dataset(image_dataset, tmp_path, monkeypatch):
    shutil.copytree(image_dataset, tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="objectnet has no download"):
        sources.load_dataset(ProtocolSettings.parse({"dataset": "objectnet"}))


def test_named_dataset_rejects_directory_with_other_class_count(image_dataset):
    with pytest.raises(UserError, match="has 6 classes, but imagenetr has 200"):
        load_dataset(image_dataset, "imagenetr")


@pytest.mark.parametrize("root", ["data", "data/cifar224"])
def test_cifar224_directories_load_as_array_if_images_are_32_pixels(root, tmp_path):
    class_names = ["apple", "bear", "cloud"]
    pixels = np.random.default_rng(0).integers(0, 256, (2, 3, 32, 32, 3), dtype=np.uint8)
    for split, split_pixels in zip(("train", "test"), pixels, strict=True):
        for name, image in zip(class_names, split_pixels, strict=True):
            class_directory = tmp_path / "data/cifar224" / split / name
            class_directory.mkdir(parents=True)
            Image.fromarray(image).save(class_directory / "0.png")
    images = load_dataset(tmp_path / root, "cifar224")
    assert images.class_names == class_names
    assert np.array_equal([images.train.data, images.test.data], pixels)
    large_path = class_directory / "enlarged.png"
    Image.new("RGB", (224, 224)).save(large_path)
    assert load_dataset(tmp_path / root, "cifar224").test.data[-1] == str(large_path)


def test_validation_split_is_taken_from_training_images(image_dataset):
    images = load_dataset(image_dataset, val_fraction=0.3)
    expected = sorted(load_dataset(image_dataset).train.data)
    assert sorted([*images.train.data, *images.test.data]) == expected
    assert set(images.test.labels) == set(images.train.labels) == set(range(6))

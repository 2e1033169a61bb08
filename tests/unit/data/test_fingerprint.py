"""Tests for the fingerprint of a data set."""

import os

import pytest
from data_helpers import load_dataset
from PIL import Image

from utils.data.fingerprint import compute_data_fingerprint
from utils.system.errors import UserError

NON_IMAGE_PATHS = [
    ".DS_Store",
    "README.md",
    "class0/._0.png",
    "class0/Thumbs.db",
    "__MACOSX/class0/._0.png",
    ".ipynb_checkpoints/0.png",
    "class1/.ipynb_checkpoints/0.png",
]


def fingerprint_directory(root, tmp_path):
    """Return the fingerprint of the data set in `root`, with the digest cache in `tmp_path`."""
    return compute_data_fingerprint(load_dataset(root), tmp_path / "cache")


def test_fingerprint_ignores_metadata_files_links_and_names(dataset_copy, image_dataset, tmp_path):
    train = dataset_copy / "train"
    for path in NON_IMAGE_PATHS:
        (train / path).parent.mkdir(exist_ok=True, parents=True)
        (train / path).write_text("metadata")
    (train / "class2/6.png").rename(train / "class2/6 last, фото.JPEG")
    (train / "class3").rename(tmp_path / "elsewhere")
    (train / "class3").symlink_to(tmp_path / "elsewhere")
    (train / "class4/loop").symlink_to(train / "class4")
    actual = fingerprint_directory(dataset_copy, tmp_path)
    assert actual == fingerprint_directory(image_dataset, tmp_path)


def test_fingerprint_detects_new_content_with_same_size_and_mtime(dataset_copy, tmp_path):
    path = dataset_copy / "train/class0/0.bmp"
    Image.new("RGB", (8, 8), "red").save(path)
    old_fingerprint = fingerprint_directory(dataset_copy, tmp_path)
    stat = path.stat()
    Image.new("RGB", (8, 8), "blue").save(path)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert fingerprint_directory(dataset_copy, tmp_path) != old_fingerprint


def test_unreadable_images_are_named_in_error(dataset_copy, tmp_path):
    path = dataset_copy / "train/class1/truncated.jpg"
    Image.effect_noise((200, 200), 50).save(path)
    path.write_bytes(path.read_bytes()[:2000])
    (dataset_copy / "train/class2/empty.png").touch()
    with pytest.raises(UserError, match=r"unreadable images: .*truncated\.jpg .*empty\.png"):
        fingerprint_directory(dataset_copy, tmp_path)

"""Tests for the content-based split and the removal of duplicates."""

import shutil

import pytest
from data_helpers import load_dataset, read_split_contents
from helpers import write_classes
from PIL import Image

from utils.system.errors import UserError


def test_split_of_class_directories_is_independent_of_seed(tmp_path):
    write_classes(tmp_path, 3, 10)
    (tmp_path / "class0").rename(tmp_path / "train")  # a class of vehicles, not a split
    images = load_dataset(tmp_path, seed=1)
    assert images.class_names == ["class1", "class2", "train"]
    assert len({*images.train.data, *images.test.data}) == 30
    assert images.test.data.tolist() == load_dataset(tmp_path, seed=2).test.data.tolist()


def test_class_with_one_image_cannot_be_split(tmp_path):
    write_classes(tmp_path, 2, 1)
    with pytest.raises(UserError, match="at least 2 images to be split, unlike class0, class1"):
        load_dataset(tmp_path)


def test_split_assignment_is_stable_when_images_and_classes_are_added(tmp_path):
    root = tmp_path / "a"
    write_classes(root, 3, 40)
    old_train, old_test = read_split_contents(load_dataset(root))
    write_classes(tmp_path / "b", 4, 10, seed=1)
    for path in (tmp_path / "b").glob("*/*"):
        class_directory = root / path.parent.name.replace("class3", "apple")
        class_directory.mkdir(exist_ok=True)
        path.rename(class_directory / f"0new{path.name}")
    (root / "class1").rename(root / "zebra")
    new_train, new_test = read_split_contents(load_dataset(root))
    assert old_train <= new_train
    assert old_test <= new_test
    assert len(new_test) / 160 == pytest.approx(0.2, abs=0.07)


def test_duplicates_are_removed_across_file_formats(tmp_path):
    write_classes(tmp_path, 2, 10)
    expected = read_split_contents(load_dataset(tmp_path))
    for path in list(tmp_path.glob("*/*")):
        shutil.copy(path, path.with_name(f"x copy of {path.name}"))
        Image.open(path).save(path.with_name(f"x{path.stem}.bmp"))
    images = load_dataset(tmp_path)
    assert read_split_contents(images) == expected
    assert images.notes[0].startswith("Left out 40 copies")


def test_training_images_are_removed_from_test_split(dataset_copy):
    train = dataset_copy / "train"
    test = dataset_copy / "test"
    shutil.copy(train / "class0/0.png", test / "class0/again.png")
    shutil.copy(train / "class1/0.png", train / "class2/mislabeled.png")
    images = load_dataset(dataset_copy)
    assert (len(images.train), len(images.test)) == (41, 18)
    assert "class1/0.png = " in images.notes[0]
    assert "class2/mislabeled.png" in images.notes[0]
    assert "1 test images that are also training images" in images.notes[1]
    shutil.rmtree(test)
    shutil.copytree(train, test)
    with pytest.raises(UserError, match=r"no test image is left of class0.*remove the test folder"):
        load_dataset(dataset_copy)

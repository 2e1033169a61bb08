"""Tests for the detection of splits and classes in image directories."""

import shutil
import unicodedata
from functools import partial

import pytest
from data_helpers import load_dataset, read_split_contents
from helpers import write_classes
from PIL import Image

from utils.system.errors import UserError


def write_images(root, paths):
    """Write a PNG of noise to each of `paths` below `root`, whatever its suffix."""
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        Image.effect_noise((8, 8), 50).save(root / path, "PNG")


def write_report_files(root):
    """Write a cache, a report and an evaluation below `root`."""
    write_images(root, ["logs/.cache/x", "report/confusions.png"])
    for name in ("index.html", "tables.tex", "classes.csv"):
        (root / "report" / name).write_text("text")


def nest_in_same_name(root):
    """Move `root` into a new directory of the same name, as unpacking an archive often does."""
    temporary_path = root.rename(root.with_name("moved"))
    root.mkdir()
    temporary_path.rename(root / root.name)


def add_whitespace_variants(root):
    """Move two images of class0 to directories whose names differ only in whitespace."""
    for directory, name in (("class0 ", "0.png"), ("\u00a0class0", "1.png")):
        (root / directory).mkdir()
        (root / "class0" / name).rename(root / directory / name)


@pytest.mark.parametrize(
    ("train_name", "test_name"),
    [
        ("train", "val"),
        ("Training", "Testing"),
        ("training_set", "test_set"),
        ("seg_train", "seg_test"),
        ("TrainImages", "validation2017"),
    ],
)
def test_common_split_names_are_recognized(train_name, test_name, dataset_copy):
    (dataset_copy / "train").rename(dataset_copy / train_name)
    (dataset_copy / "test").rename(dataset_copy / test_name)
    images = load_dataset(dataset_copy)
    assert (len(images.train), len(images.test)) == (42, 18)
    (dataset_copy / test_name).rename(dataset_copy / "holdout")
    with pytest.raises(UserError, match=f"has holdout beside {train_name}"):
        load_dataset(dataset_copy)


def test_class_names_match_between_splits_across_unicode_forms(dataset_copy):
    for split, form in (("train", "NFC"), ("test", "NFD")):
        directory = dataset_copy / split
        (directory / "class0").rename(directory / unicodedata.normalize(form, "café"))
    assert load_dataset(dataset_copy).class_names[0] == "café"


def test_unicode_forms_of_one_name_are_one_class(tmp_path):
    write_classes(tmp_path, 3, 4)
    for label, form in enumerate(("NFC", "NFD")):
        (tmp_path / f"class{label}").rename(tmp_path / unicodedata.normalize(form, "café"))
    assert load_dataset(tmp_path).class_names == ["café", "class2"]


def test_mismatched_and_empty_classes_are_named_in_error(dataset_copy):
    (dataset_copy / "test/class5").rename(dataset_copy / "test/other")
    with pytest.raises(UserError, match=r"test lacks class5; .*train lacks other"):
        load_dataset(dataset_copy)
    (dataset_copy / "train/void").mkdir()
    with pytest.raises(UserError, match=r"no images in .*void"):
        load_dataset(dataset_copy)


NAS_PATHS = ["@eaDir/class0/a.png", "class0/@eaDir/0.png/THUMB.png", "#recycle/class1/b.png"]
RUN_PATHS = [
    f"logs/l2p/folder/0/2/run/{name}" for name in ("accuracy.png", "train.log", "results.json")
]
MODIFICATIONS = {
    "NAS metadata": partial(write_images, paths=NAS_PATHS),
    "run directory": partial(write_images, paths=RUN_PATHS),
    "report directory": write_report_files,
    "link to parent": lambda root: (root / "up").symlink_to(".."),
    "link to root": lambda root: (root / "class1/all").symlink_to(root),
    "nested root": nest_in_same_name,
    "whitespace": add_whitespace_variants,
}


@pytest.mark.parametrize("modification", MODIFICATIONS)
def test_extraneous_entries_do_not_change_dataset(modification, image_dataset, tmp_path):
    root = shutil.copytree(image_dataset / "train", tmp_path / "images")
    MODIFICATIONS[modification](root)
    actual = load_dataset(root)
    expected = load_dataset(image_dataset / "train")
    assert actual.class_names == expected.class_names
    assert read_split_contents(actual) == read_split_contents(expected)


@pytest.mark.parametrize("unlabeled_path", ["test/a.png", "test/unknown/a.png"])
def test_unlabeled_test_directory_is_ignored(unlabeled_path, dataset_copy):
    (dataset_copy / "test").rename(dataset_copy / "valid")
    write_images(dataset_copy, [unlabeled_path])
    images = load_dataset(dataset_copy)
    assert images.split == "the folders train and valid"
    assert images.notes == ("Not used: test.",)
    shutil.rmtree(dataset_copy / "valid")
    images = load_dataset(dataset_copy)
    assert len(images.train) + len(images.test) == 42


def test_ambiguous_directories_are_named_in_error(image_dataset, tmp_path):
    root = shutil.copytree(image_dataset / "train", tmp_path / "download/pets")
    with pytest.raises(UserError, match="holds only pets, which holds only folders"):
        load_dataset(root.parent)
    (root / "class1").rename(root / "Class0")
    with pytest.raises(UserError, match='both "Class0" and "class0"'):
        load_dataset(root)

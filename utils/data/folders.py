"""Determines which directories of a data set are splits and which are classes."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from utils.data.files import ScanResult, list_entries, normalize_name, scan_directory
from utils.data.image_set import ImageSet, Split, hold_out, index_by_casefold
from utils.engine.loader.image_files import is_image
from utils.system.errors import UserError, format_truncated_list

TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation", "eval")


@dataclass(frozen=True)
class DatasetLayout:
    class_names: list[str]
    """In sorted order, as in PILOT."""
    images: Split
    test: Split | None = None
    """The test images, if the directory has a split. `images` are then the training images."""
    split: str = ""
    notes: tuple[str, ...] = ()
    """Messages about the ignored files and directories."""


def read_named_dataset(root: Path, test_fraction: float) -> ImageSet:
    """Read a named data set, with its directories' split or else a fixed random one."""
    layout = read_layout(root)
    if layout.test is not None:
        return ImageSet(layout.class_names, layout.images, layout.test, layout.split, layout.notes)
    split = f"iprompt's own, {test_fraction:.0%} of each class"
    return hold_out(layout.class_names, layout.images, test_fraction, split)


def read_layout(root: Path) -> DatasetLayout:
    """Read `root`, which holds either a training and a test directory or class directories."""
    root = _skip_wrapper_directories(root)
    directories = _list_subdirectories(root)
    # A "train" without subdirectories is a class, as in a data set of vehicles.
    train_candidates = [
        directory
        for directory in _filter_by_name(directories, TRAIN_NAMES)
        if _list_subdirectories(directory)
    ]
    if not train_candidates:
        return read_classes(root)
    train = train_candidates[0]
    others = [directory for directory in directories if directory != train]
    class_names = _group_class_directories(_skip_wrapper_directories(train)).keys()
    labelled = [
        path
        for path in others
        if class_names
        & _group_class_directories(_skip_wrapper_directories(path, strict=False)).keys()
    ]
    test_candidates = _filter_by_name(labelled, TEST_NAMES)
    unrecognized = [
        path
        for path in others
        if path not in _filter_by_name(others, (*TEST_NAMES, "pred"))
        and scan_directory(path).images
    ]
    if unrecognized and not test_candidates:
        if train.name.lower() not in TRAIN_NAMES and not labelled:  # such as steam_train/2020/
            return read_classes(root)
        raise UserError(
            f"{root} has {format_truncated_list([path.name for path in unrecognized])} beside "
            f"{train.name}: name the test "
            f'split test, or set "data_root" to {train} to have that split'
        )
    layout = read_classes(train)
    if unused := [directory.name for directory in others if directory not in test_candidates[:1]]:
        layout = replace(
            layout, notes=(*layout.notes, f"Not used: {format_truncated_list(unused)}.")
        )
    return _add_test_split(layout, train, test_candidates[0]) if test_candidates else layout


def read_classes(root: Path) -> DatasetLayout:
    """Read `root`, which holds one directory per class."""
    root = _skip_wrapper_directories(root)
    images_by_class: dict[str, list[str]] = {}
    ignored_files: list[str] = []
    for name, directories in _group_class_directories(root).items():
        result = ScanResult()
        for directory in directories:
            scan_directory(directory, result)
        if result.images or not result.has_iprompt_output:
            images_by_class[name] = result.images
            ignored_files += result.other_files
    if not images_by_class:
        raise UserError(
            f"{root} has no class folders: put each class's images in a folder of its own"
        )
    empty_classes = [str(root / name) for name, images in images_by_class.items() if not images]
    if empty_classes:
        raise UserError(
            f"no images in {format_truncated_list(empty_classes)}; fill or remove each empty class"
        )
    spellings = index_by_casefold(images_by_class)
    case_collisions = [
        name for name in images_by_class if spellings.get(name.casefold(), name) != name
    ]
    if case_collisions:
        raise UserError(
            f'{root} has both "{case_collisions[0]}" and '
            f'"{spellings[case_collisions[0].casefold()]}"; merge them, '
            "or rename one if they are two classes"
        )
    ignored_files += [entry.path for entry in list_entries(root) if not entry.is_dir()]
    note = f"Passed over {len(ignored_files)} files that are no images or in no class: "
    labels = np.repeat(np.arange(len(images_by_class)), list(map(len, images_by_class.values())))
    paths = np.array([path for images in images_by_class.values() for path in images], dtype=object)
    notes = (f"{note}{format_truncated_list(ignored_files, 3)}.",) if ignored_files else ()
    return DatasetLayout(list(images_by_class), Split(paths, labels), notes=notes)


def _add_test_split(layout: DatasetLayout, train: Path, test: Path) -> DatasetLayout:
    """Return `layout` with the images in `test`. Raise if the two have different classes."""
    test_layout = read_classes(test)
    train_classes = set(layout.class_names)
    test_classes = set(test_layout.class_names)
    missing = {test: train_classes - test_classes, train: test_classes - train_classes}
    problems = [
        f"{path} lacks {format_truncated_list(sorted(names))}"
        for path, names in missing.items()
        if names
    ]
    if problems:
        raise UserError(f"the classes differ between the splits: {'; '.join(problems)}")
    split = f"the folders {train.name} and {test.name}"
    return replace(
        layout, test=test_layout.images, split=split, notes=layout.notes + test_layout.notes
    )


def _skip_wrapper_directories(root: Path, strict: bool = True) -> Path:
    """Descend while `root` holds only a wrapper directory, as an extracted archive often does.

    If `strict` is true, raise when the only subdirectory could be either a wrapper or a class.
    """
    if not root.is_dir():
        raise UserError(f"there is no folder {root.absolute()}")
    directories = _list_subdirectories(root)
    if len(directories) > 1:  # ignore iprompt's output directory
        directories = [path for path in directories if not (path / ".cache").is_dir()]
    if len(directories) != 1:
        return root
    subdirectory = directories[0]
    children = _list_subdirectories(subdirectory)
    if not children:
        return root
    if any(not entry.is_dir() and is_image(entry.path) for entry in list_entries(subdirectory)):
        return root
    has_same_name = _split_words(root.resolve()) == _split_words(subdirectory)
    if has_same_name or _filter_by_name([*children, subdirectory], TRAIN_NAMES):
        return _skip_wrapper_directories(subdirectory, strict)
    if strict:
        raise UserError(
            f"{root} holds only {subdirectory.name}, which holds only folders. If those are "
            f"the classes, name {subdirectory}; if {subdirectory.name} is the one class, "
            "put an image directly into it"
        )
    return root


def _group_class_directories(root: Path) -> dict[str, list[Path]]:
    """Return the subdirectories of `root` by normalized name."""
    directories_by_class = defaultdict(list)
    for directory in _list_subdirectories(root):
        directories_by_class[normalize_name(directory)].append(directory)
    return directories_by_class


def _filter_by_name(directories: list[Path], names: tuple[str, ...]) -> list[Path]:
    """Return the `directories` with one of `names` as a word, best match first.

    Examples are seg_train, TrainingSet and testset.
    """
    matches = (
        directory
        for name in names
        for directory in sorted(directories, key=lambda directory: len(directory.name))
        if {name, f"{name}set", f"{name}data"} & set(_split_words(directory))
    )
    return list(dict.fromkeys(matches))


def _split_words(directory: Path) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", directory.name).lower())


def _list_subdirectories(root: Path) -> list[Path]:
    return [Path(entry) for entry in list_entries(root) if entry.is_dir()]

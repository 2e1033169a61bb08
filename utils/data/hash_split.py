"""Splits a user's images by pixel digest, so that no test image is also a training image."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from utils.data.fingerprint import attach_digests
from utils.data.folders import DatasetLayout
from utils.data.image_set import ImageSet, Split, hold_out
from utils.system.errors import UserError, format_truncated_list

TEST_HASH_INDEX = 0
VALIDATION_HASH_INDEX = 1


def split_by_content(
    layout: DatasetLayout, test_fraction: float, cache_directory: Path | None
) -> ImageSet:
    """Remove duplicate images, and hold out `test_fraction` unless `layout` has a test split."""
    names = layout.class_names
    layout_splits = [layout.images, layout.test]
    splits = [
        attach_digests(split, cache_directory) for split in layout_splits if split is not None
    ]
    (train, *test), notes = _remove_duplicates(splits)
    for split_prefix, split in zip(("", "test "), (train, *test), strict=False):
        counts = np.bincount(split.labels, minlength=len(names))
        if empty_classes := [name for name, count in zip(names, counts, strict=True) if not count]:
            remedy = (
                "remove the test folder to have the rest split" if split_prefix else "sort them out"
            )
            raise UserError(
                f"no {split_prefix}image is left of {format_truncated_list(empty_classes)}; "
                f"{remedy}. {' '.join(notes)}"
            )
    if test:
        return ImageSet(names, train, test[0], layout.split, layout.notes + notes)
    description = f"iprompt's own, about {test_fraction:.0%} of the images by their content"
    hash_values = get_hash_values(train, TEST_HASH_INDEX)
    images = hold_out(names, train, test_fraction, description, hash_values)
    return replace(images, notes=layout.notes + notes)


def get_hash_values(images: Split, hash_index: int) -> NDArray[np.float64] | None:
    """Return a value in [0, 1] per image, from 64-bit word `hash_index` of its pixel digest."""
    if images.digests is None:
        return None
    return images.pixel_digests.copy().view(">u8")[:, hash_index] / 2.0**64


def _remove_duplicates(splits: list[Split]) -> tuple[list[Split], tuple[str, ...]]:
    """Keep the first copy of each image, training split first. Drop images with two labels."""
    occurrences = defaultdict(list)
    for split_index, split in enumerate(splits):
        for index, digest in enumerate(split.pixel_digests):
            occurrences[digest.tobytes()].append((split_index, index))
    kept_indices: list[list[int]] = [[] for _ in splits]
    label_conflicts: list[str] = []
    test_duplicates: list[str] = []
    duplicates: list[str] = []
    for (split_index, index), *later_occurrences in occurrences.values():
        conflicting_paths = [
            splits[other_split].data[other_index]
            for other_split, other_index in later_occurrences
            if splits[other_split].labels[other_index] != splits[split_index].labels[index]
        ]
        if conflicting_paths:
            label_conflicts.append(f"{splits[split_index].data[index]} = {conflicting_paths[0]}")
            continue
        kept_indices[split_index].append(index)
        for other_split, other_index in later_occurrences:
            dropped_paths = duplicates if other_split == split_index else test_duplicates
            dropped_paths.append(splits[other_split].data[other_index])
    reasons = {
        "pictures that stand under two classes": label_conflicts,
        "test images that are also training images": test_duplicates,
        "copies": duplicates,
    }
    notes = (
        f"Left out {len(files)} {reason}: {format_truncated_list(files, 3)}."
        for reason, files in reasons.items()
        if files
    )
    unique_splits = [
        split.take(np.array(indices, int))
        for split, indices in zip(splits, kept_indices, strict=True)
    ]
    return unique_splits, tuple(notes)

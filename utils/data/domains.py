"""Implements domain-incremental learning: each task has all classes, from one domain."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from utils.data.files import list_entries, normalize_name
from utils.data.folders import DatasetLayout, read_layout
from utils.data.hash_split import split_by_content
from utils.data.image_set import ImageSet, Split
from utils.data.scenarios import Scenario, TaskPartition, group_indices_by_task
from utils.system.errors import UserError, format_suggestion, format_truncated_list


class DomainScenario(Scenario):
    key = "domains"

    @property
    def task_names(self) -> list[str]:
        return self.protocol.domains or []

    def get_task_sizes(self, class_count: int) -> list[int]:
        return [class_count] + [0] * (len(self.task_names) - 1)

    @property
    def log_path_parts(self) -> tuple[object, object]:
        return "domains", len(self.task_names)

    def get_protocol_fields(self, class_count: int, batch_size: int) -> dict[str, Any]:
        return super().get_protocol_fields(class_count, batch_size) | {"domains": self.task_names}

    def create_partition(self, images: ImageSet, batch_size: int) -> TaskPartition:
        order = self.get_class_order(images.class_names)
        tasks = []
        for split in (images.train, images.test):
            (indices,) = group_indices_by_task(split, order, [len(order)])
            domains = split.domains[indices]
            tasks.append(
                [indices[domains == domain_index] for domain_index in range(len(self.task_names))]
            )
            empty_domains = [
                name for name, task in zip(self.task_names, tasks[-1], strict=True) if not len(task)
            ]
            if empty_domains:
                raise UserError(
                    f"{format_truncated_list(empty_domains)} has too few images to be split"
                )
        return TaskPartition(order, self.get_task_sizes(len(order)), *tasks)

    def format_notation(self, sizes: Sequence[int]) -> str:
        return f"{len(sizes)} domains"

    def describe(self, sizes: Sequence[int]) -> str:
        return f"the domains {', '.join(self.task_names)}"


def read_domains(root: Path, names: Sequence[str]) -> list[DatasetLayout]:
    """Return the layout of each domain in `names`. Raise unless all have the same classes."""
    directories = {
        normalize_name(Path(entry)): Path(entry) for entry in list_entries(root) if entry.is_dir()
    }
    requested_names = [normalize_name(Path(name)) for name in names]
    if missing_domains := [name for name in requested_names if name not in directories]:
        raise UserError(
            f'"domains": {root} has no folder '
            f'"{missing_domains[0]}"{format_suggestion(missing_domains[0], directories)}'
        )
    layouts = [read_layout(directories[name]) for name in requested_names]
    class_names = {name for layout in layouts for name in layout.class_names}
    for name, layout in zip(requested_names, layouts, strict=True):
        if missing_classes := sorted(class_names - set(layout.class_names)):
            raise UserError(
                f"every domain needs every class, but {name} lacks "
                f"{format_truncated_list(missing_classes)}"
            )
    return layouts


def join_domains(
    layouts: Sequence[DatasetLayout], test_fraction: float, cache_directory: Path | None
) -> ImageSet:
    """Split each domain separately, join them, and drop test images that any domain trains on."""
    image_sets = [split_by_content(layout, test_fraction, cache_directory) for layout in layouts]
    train = _concatenate_splits([image_set.train for image_set in image_sets])
    test = _concatenate_splits([image_set.test for image_set in image_sets])
    train_digests = {digest.tobytes() for digest in train.pixel_digests}
    is_duplicate = np.array([digest.tobytes() in train_digests for digest in test.pixel_digests])
    notes = [note for images in image_sets for note in images.notes]
    if is_duplicate.any():
        paths = format_truncated_list(test.data[is_duplicate].tolist(), 3)
        notes.append(
            f"Left out {is_duplicate.sum()} test images that another domain trains on: {paths}."
        )
    split = "; ".join(dict.fromkeys(images.split for images in image_sets))
    return replace(
        image_sets[0], train=train, test=test.take(~is_duplicate), split=split, notes=tuple(notes)
    )


def _concatenate_splits(splits: Sequence[Split]) -> Split:
    """Return one split whose `domains` hold each image's index in `splits`."""
    fields = zip(*((split.data, split.labels, split.digests) for split in splits), strict=True)
    data, labels, digests = map(np.concatenate, fields)
    return Split(data, labels, digests, np.repeat(range(len(splits)), list(map(len, splits))))

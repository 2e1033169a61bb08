"""Defines the scenarios, which partition a data set into tasks. Learners see only the tasks."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from utils.data.image_set import ImageSet, Split
from utils.data.subsampling import subsample_training_images
from utils.engine.settings import VARIATION_KEYS, ProtocolSettings
from utils.system.errors import UserError, format_suggestion

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class TaskPartition:
    class_order: list[int]
    """A class's label is its index in this list."""
    task_sizes: list[int]
    """The number of new classes in each task."""
    train: list[Indices]
    """The indices of each task's images in their split."""
    test: list[Indices]


@dataclass(frozen=True)
class Scenario(ABC):
    protocol: ProtocolSettings
    key: ClassVar[str] = ""
    """The config key that selects this scenario."""
    caveat: ClassVar[str] = ""
    """A note to print with the accuracies, if they do not cover all classes of the model."""

    @abstractmethod
    def get_task_sizes(self, class_count: int) -> list[int]:
        """Return the number of new classes in each task, as passed to the learner."""

    @property
    @abstractmethod
    def log_path_parts(self) -> tuple[object, object]:
        """The two middle components of PILOT's log path."""

    def get_protocol_fields(self, class_count: int, batch_size: int) -> dict[str, Any]:
        """Return the values that must be equal in a comparison, in canonical form."""
        protocol = self.protocol
        sizes = self.get_task_sizes(class_count)
        if protocol.class_order and len(protocol.class_order) != class_count:
            raise UserError(
                f'"class_order" lists {len(protocol.class_order)} of the {class_count} classes'
            )
        variations = protocol.model_dump(include={*VARIATION_KEYS}, exclude_defaults=True)
        shuffle = protocol.shuffle and not protocol.class_order
        return {"shuffle": shuffle, "task_sizes": sizes, "random_tasks": None} | variations

    @property
    def task_names(self) -> list[str]:
        """The names of the tasks. Empty if they have none."""
        return []

    def get_class_order(self, names: Sequence[str]) -> list[int]:
        """Return the original label of each class, in the order of training."""
        if not (listed_order := self.protocol.class_order):
            return create_class_order(len(names), self.protocol.shuffle, self.protocol.data_seed)
        labels = {key: label for label, name in enumerate(names) for key in (label, name)}
        if unknown_classes := [str(item) for item in listed_order if item not in labels]:
            hint = format_suggestion(unknown_classes[0], names)
            raise UserError(f'"class_order": the data has no class {unknown_classes[0]}{hint}')
        return [labels[item] for item in listed_order]

    def select_images(self, all_images: ImageSet) -> ImageSet:
        """Return the images that remain after few-shot or long-tail subsampling."""
        names = all_images.class_names
        return subsample_training_images(
            all_images,
            self.protocol,
            self.get_class_order(names),
            self.get_task_sizes(len(names))[0],
        )

    def create_partition(self, images: ImageSet, batch_size: int) -> TaskPartition:
        """Assign the training and test images to tasks."""
        order = self.get_class_order(images.class_names)
        sizes = self.get_task_sizes(len(order))
        return TaskPartition(
            order,
            sizes,
            *(group_indices_by_task(split, order, sizes) for split in (images.train, images.test)),
        )

    def format_title(self, sizes: Sequence[int]) -> str:
        """Return the notation, followed by the few-shot and long-tail settings."""
        protocol = self.protocol
        parts = [self.format_notation(sizes)]
        if protocol.shots:
            parts.append(f"{protocol.shots}-shot")
        if protocol.imbalance:
            tail_order = "shuffled" if protocol.imbalance_shuffled else "ordered"
            parts.append(f"{tail_order} tail of {protocol.imbalance:g}")
        return ", ".join(parts)

    @property
    def order_description(self) -> str:
        protocol = self.protocol
        seed = "the seed" if protocol.order_seed is None else f"seed {protocol.order_seed}"
        if protocol.class_order:
            return "in a listed order"
        return (
            f"shuffled by {seed}" if protocol.shuffle or protocol.online else "in their own order"
        )

    def format_notation(self, sizes: Sequence[int]) -> str:
        """Return the short name of the task `sizes`, in the paper's notation if it has one."""
        first, *rest = sizes
        if not rest:
            return "one task"
        if len(set(rest)) > 1:
            return "tasks of " + ", ".join(map(str, sizes))
        return f"B{0 if first == rest[0] else first}-Inc{rest[0]}"

    def describe(self, sizes: Sequence[int]) -> str:
        return f"{len(sizes)} tasks"


class IncrementScenario(Scenario):
    def get_task_sizes(self, class_count: int) -> list[int]:
        first_size = self.protocol.init_cls
        increment = self.protocol.increment
        if first_size > class_count:
            raise UserError(f'"init_cls" is {first_size}, but the data has {class_count} classes')
        full_task_count, remainder = divmod(class_count - first_size, increment)
        return [first_size] + [increment] * full_task_count + ([remainder] if remainder else [])

    @property
    def log_path_parts(self) -> tuple[object, object]:
        protocol = self.protocol
        return (
            0 if protocol.init_cls == protocol.increment else protocol.init_cls,
            protocol.increment,
        )


class ListedSizesScenario(Scenario):
    key = "task_sizes"

    def get_task_sizes(self, class_count: int) -> list[int]:
        sizes = self.protocol.task_sizes or []
        if sum(sizes) != class_count:
            raise UserError(
                f'"task_sizes" add up to {sum(sizes)}, but the data has {class_count} classes'
            )
        return sizes

    @property
    def log_path_parts(self) -> tuple[object, object]:
        return "listed", len(self.protocol.task_sizes or [])


class RandomSizesScenario(Scenario):
    """Samples uniformly among the partitions of the classes into tasks of at least 2."""

    key = "random_tasks"

    def get_task_sizes(self, class_count: int) -> list[int]:
        task_count = self.protocol.random_tasks or 1
        if task_count > (max_task_count := class_count // 2):
            raise UserError(
                f'"random_tasks" is {task_count}, but {class_count} classes make '
                f"{max_task_count} tasks at most"
            )
        spare_count = class_count - task_count
        generator = np.random.RandomState(self.protocol.data_seed)
        boundaries = np.sort(generator.permutation(np.arange(1, spare_count))[: task_count - 1])
        return [int(size) + 1 for size in np.diff([0, *boundaries, spare_count])]

    @property
    def log_path_parts(self) -> tuple[object, object]:
        return "random", self.protocol.random_tasks

    def get_protocol_fields(self, class_count: int, batch_size: int) -> dict[str, Any]:
        random_fields = {"task_sizes": None, "random_tasks": self.protocol.random_tasks}
        return super().get_protocol_fields(class_count, batch_size) | random_fields

    def format_notation(self, sizes: Sequence[int]) -> str:
        return f"{len(sizes)} random tasks"


@dataclass(frozen=True)
class ExtensionScenario(Scenario):
    """Adds one task with all images after a parent run's tasks, whose images are unavailable."""

    earlier_task_sizes: Sequence[int]
    caveat = "Only the images that extended the run were tested. Earlier classes were not measured."

    def get_task_sizes(self, class_count: int) -> list[int]:
        return [*self.earlier_task_sizes, class_count - sum(self.earlier_task_sizes)]

    @property
    def log_path_parts(self) -> tuple[object, object]:
        return "listed", len(self.earlier_task_sizes) + 1

    def create_partition(self, images: ImageSet, batch_size: int) -> TaskPartition:
        order = list(range(len(images.class_names)))
        class_counts = [0] * len(self.earlier_task_sizes) + [len(order)]
        train, test = (
            group_indices_by_task(split, order, class_counts)
            for split in (images.train, images.test)
        )
        return TaskPartition(order, self.get_task_sizes(len(order)), train, test)

    def format_notation(self, sizes: Sequence[int]) -> str:
        return f"{sum(sizes)} classes after {sum(self.earlier_task_sizes)}"

    def describe(self, sizes: Sequence[int]) -> str:
        return "an extended run, tested on the images that extended it alone"


def create_class_order(class_count: int, shuffle: bool, seed: int) -> list[int]:
    """Return PILOT's class order for `seed`."""
    order = (
        np.random.RandomState(seed).permutation(class_count) if shuffle else np.arange(class_count)
    )
    return [int(label) for label in order]


def group_indices_by_task(
    split: Split, order: Sequence[int], sizes: Sequence[int]
) -> list[Indices]:
    """Return the image indices of each task of `sizes` classes in `order`, sorted by class."""
    class_indices = split.get_class_indices(len(order))
    return [
        np.concatenate([np.arange(0), *(class_indices[label] for label in order[start:end])])
        for start, end in pairwise(accumulate(sizes, initial=0))
    ]

"""Implements the Si-Blurry stream (Moon et al., ICCV 2023): overlapping, hidden tasks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from utils.data.image_set import ImageSet
from utils.data.scenarios import Indices, Scenario, TaskPartition, group_indices_by_task
from utils.engine.settings import ProtocolSettings, StreamSettings


class SiBlurryScenario(Scenario):
    """Presents one task to the learner, in periods that each end with an evaluation."""

    key = "stream"

    def get_task_sizes(self, class_count: int) -> list[int]:
        return [class_count]

    @property
    def log_path_parts(self) -> tuple[object, object]:
        return self.protocol.stream, self.protocol.stream_tasks

    def get_protocol_fields(self, class_count: int, batch_size: int) -> dict[str, Any]:
        """Include `batch_size` in the protocol, because it determines the number of updates."""
        stream_fields = self.protocol.model_dump(include={*StreamSettings.model_fields})
        base_fields = super().get_protocol_fields(class_count, batch_size) | {"shuffle": True}
        return stream_fields | {"batch_size": batch_size} | base_fields

    def create_partition(self, images: ImageSet, batch_size: int) -> TaskPartition:
        """Split the stream into periods, and number the classes in order of first appearance."""
        labels = images.train.labels
        order = assign_stream(labels, len(images.class_names), self.protocol).order
        train = split_into_periods(order, self.protocol.eval_period, batch_size)
        _, first_indices = np.unique(labels[order], return_index=True)
        class_order = first_indices.argsort().tolist()
        ends = np.cumsum([0, *map(len, train)])
        sizes = np.diff(np.searchsorted(np.sort(first_indices), ends)).tolist()
        test = group_indices_by_task(images.test, class_order, sizes)
        return TaskPartition(class_order, sizes, train, test)

    def format_notation(self, sizes: Sequence[int]) -> str:
        protocol = self.protocol
        ratios = (
            f"{100 * protocol.disjoint_ratio:g}% disjoint, {100 * protocol.blurry_ratio:g}% blurry"
        )
        return f"Si-Blurry in {protocol.stream_tasks} tasks, {ratios}"

    def describe(self, sizes: Sequence[int]) -> str:
        return f"one pass with {len(sizes)} tests"


@dataclass(frozen=True)
class StreamAssignment:
    is_disjoint: NDArray[np.bool_]
    """For each class, whether all of its images are in the class's task."""
    class_to_task: Indices
    """The task of each class."""
    image_to_task: Indices
    """The task of each image."""
    order: Indices
    """A permutation of the images: sorted by task, and shuffled within each task."""


def assign_stream(
    labels: Indices, class_count: int, protocol: ProtocolSettings
) -> StreamAssignment:
    """Assign classes and then images to tasks. This order gives the authors' classes for a seed."""
    generator = torch.Generator().manual_seed(protocol.seed)
    task_count = protocol.stream_tasks

    def assign_tasks(item_count: int) -> Indices:
        """Return the task of each of `item_count` consecutive items. A random size may be zero."""
        if not (protocol.random_sizes and item_count):
            return np.arange(item_count) * task_count // max(1, item_count)
        boundaries = torch.randint(item_count, (task_count - 1,), generator=generator).sort().values
        return np.searchsorted(boundaries.numpy(), np.arange(item_count), side="right")

    class_ranks = torch.randperm(class_count, generator=generator).argsort().numpy()
    disjoint_count = int(class_count * protocol.disjoint_ratio + 1e-9) // task_count * task_count
    is_disjoint = class_ranks < disjoint_count
    disjoint_tasks = assign_tasks(disjoint_count)
    blurry_tasks = assign_tasks(class_count - disjoint_count)
    class_to_task = np.concatenate([disjoint_tasks, blurry_tasks])[class_ranks]

    image_to_task = class_to_task[labels]
    blurry_indices = np.flatnonzero(~is_disjoint[labels])
    reassigned_count = round(protocol.blurry_ratio * len(blurry_indices)) if task_count > 1 else 0
    permutation = torch.randperm(len(blurry_indices), generator=generator).numpy()
    reassigned_indices = blurry_indices[permutation[:reassigned_count]]
    if reassigned_count:
        # Each reassigned image samples a task by `task_weights`, excluding its class's task.
        task_weights = 1e-6 + np.bincount(assign_tasks(reassigned_count), minlength=task_count)
        is_other_task = image_to_task[reassigned_indices, None] != np.arange(task_count)
        sampling_weights = torch.from_numpy(task_weights * is_other_task)
        new_tasks = torch.multinomial(sampling_weights, 1, generator=generator)
        image_to_task[reassigned_indices] = new_tasks[:, 0]
    shuffled = torch.randperm(len(labels), generator=generator).numpy()
    order = shuffled[image_to_task[shuffled].argsort(kind="stable")]
    return StreamAssignment(is_disjoint, class_to_task, image_to_task, order)


def split_into_periods(order: Indices, eval_period: int, batch_size: int) -> list[Indices]:
    """Split `order` after each batch that reaches a multiple of `eval_period`."""
    ends = np.unique(-(-np.arange(eval_period, len(order), eval_period) // batch_size) * batch_size)
    return np.split(order, ends[ends < len(order)])

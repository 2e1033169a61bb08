"""A learner's view of the data: the arrays of tasks and classes, from any data manager."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from utils.engine.settings import VARIATION_KEYS, LearnerSettings
from utils.system.errors import UserError

LabeledImages = tuple[NDArray[Any], NDArray[np.int64]]
"""uint8 images [N, H, W, 3] or N paths, and their labels."""

KEYS_UNSUPPORTED_BY_PILOT = {
    *("val_fraction", "task_sizes", "random_tasks", "stream", "domains"),
    *VARIATION_KEYS,
}


@dataclass(frozen=True)
class Task:
    """The images of one task. Some scenarios include images of earlier classes."""

    train: LabeledImages
    test: LabeledImages


class DataSource(Protocol):
    """The part of PILOT's `DataManager` that a learner uses."""

    @property
    def nb_tasks(self) -> int: ...

    def get_task_size(self, task: int) -> int: ...

    def get_dataset(
        self, indices: Iterable[int], source: str, mode: str, *, ret_data: bool
    ) -> Any: ...


@runtime_checkable
class ScenarioSource(Protocol):
    """A data manager whose tasks need not be consecutive ranges of classes."""

    def get_task(self, task: int) -> Task: ...


class TaskData:
    """Wraps `source`. A learner that only predicts has no source, and so no tasks."""

    def __init__(self, source: DataSource | None, settings: LearnerSettings) -> None:
        self._source = source
        self.task_sizes: list[int] = []
        """The number of new classes in each task."""
        if source is None:
            return
        unsupported_keys = settings.model_fields_set & KEYS_UNSUPPORTED_BY_PILOT
        if unsupported_keys and not isinstance(source, ScenarioSource):
            key = min(unsupported_keys)
            raise UserError(f'this data manager does not read "{key}"; remove the key')
        self.task_sizes = [source.get_task_size(task) for task in range(source.nb_tasks)]

    def get_task(self, index: int) -> Task:
        """Return the training and test images of task `index`."""
        if isinstance(self._source, ScenarioSource):
            return self._source.get_task(index)
        classes = slice(sum(self.task_sizes[:index]), sum(self.task_sizes[: index + 1]))
        train = self.get_class_samples(classes, "train")
        return Task(train, self.get_class_samples(classes, "test"))

    def get_class_samples(self, classes: slice, split: str) -> LabeledImages:
        """Return the images of `classes` in `split`, "train" or "test", sorted by class."""
        if self._source is None:
            raise RuntimeError("the learner has no data source")
        indices = np.arange(classes.start, classes.stop)
        data, labels, _ = self._source.get_dataset(indices, split, "test", ret_data=True)
        return data, labels

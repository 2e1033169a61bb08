"""Implements PILOT's DataManager: a data set, relabelled in class order and split into tasks."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from utils.data import sources
from utils.data.catalogue import create_scenario
from utils.data.image_set import ImageSet, Split
from utils.engine.loader import Task
from utils.engine.settings import LearnerSettings, ProtocolSettings


class DataManager:
    """Serves each task's images. `args` is the config, and `images` avoids loading them again."""

    def __init__(
        self,
        dataset_name: str,
        shuffle: bool,
        seed: int,
        init_cls: int,
        increment: int,
        args: Mapping[str, Any],
        images: ImageSet | None = None,
        earlier_tasks: Sequence[int] = (),
    ) -> None:
        protocol_values = {
            key: value for key, value in args.items() if key in ProtocolSettings.model_fields
        }
        arguments = {"dataset": dataset_name, "shuffle": shuffle, "seed": seed}
        self.protocol = ProtocolSettings.parse(
            protocol_values | arguments | {"init_cls": init_cls, "increment": increment}
        )
        scenario = create_scenario(self.protocol, earlier_tasks)
        self.images = scenario.select_images(images or sources.load_dataset(self.protocol))
        self.nb_classes = len(self.images.class_names)
        batch_size = args.get("batch_size", LearnerSettings.model_fields["batch_size"].default)
        self.partition = scenario.create_partition(self.images, batch_size)
        self.class_order = self.partition.class_order
        self.task_sizes = self.partition.task_sizes
        self.class_names = [self.images.class_names[label] for label in self.class_order]
        self._splits = {"train": self.images.train, "test": self.images.test}
        self._class_indices = {
            name: split.get_class_indices(self.nb_classes) for name, split in self._splits.items()
        }

    @property
    def nb_tasks(self) -> int:
        return len(self.task_sizes)

    def get_task_size(self, task: int) -> int:
        return self.task_sizes[task]

    def getlen(self, label: int) -> int:
        """Return the number of training images of class `label`, as in PILOT's interface."""
        return len(self._class_indices["train"][self.class_order[label]])

    def get_dataset(
        self,
        indices: Iterable[int],
        source: str,
        mode: str,
        appendent: tuple[NDArray[Any], NDArray[Any]] | None = None,
        ret_data: bool = False,
    ) -> Split | tuple[NDArray[Any], NDArray[np.int64], Split]:
        """Return the images of the classes `indices`, sorted by class, followed by `appendent`.

        `mode` is accepted for PILOT's signature and ignored: the loader applies the transforms.
        """
        requested_labels = list(indices)
        class_indices = [
            self._class_indices[source][self.class_order[label]] for label in requested_labels
        ]
        data = self._splits[source].data[np.concatenate([np.arange(0), *class_indices])]
        labels = np.repeat(
            np.array(requested_labels, dtype=np.int64), list(map(len, class_indices))
        )
        if appendent:
            data = np.concatenate([data, appendent[0]])
            labels = np.concatenate([labels, appendent[1]])
        split = Split(data, labels)
        return (data, labels, split) if ret_data else split

    def get_task(self, task: int) -> Task:
        """Return the training and test images of `task`, labelled in class order."""
        labels = np.argsort(self.class_order)
        train = self.images.train.take(self.partition.train[task])
        test = self.images.test.take(self.partition.test[task])
        return Task((train.data, labels[train.labels]), (test.data, labels[test.labels]))

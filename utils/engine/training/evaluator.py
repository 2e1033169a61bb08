"""Evaluates a learner on the test images of all tasks so far."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from utils.engine.device import get_synchronized_time
from utils.engine.loader import Batch, Loader, LoaderFactory, TaskData
from utils.engine.training.inference import run_inference
from utils.engine.training.metrics import Accuracy, compute_accuracy

ScoreFunction = Callable[[Batch], dict[str, Tensor]]
"""Returns a batch's scores [B, classes] under the name of each classifier."""


class Evaluator:
    """Keeps one loader for each task, so a test image is always in the same batch."""

    def __init__(self, data: TaskData, loader_factory: LoaderFactory, cache_bytes: float) -> None:
        self.ms_per_image = 0.0
        """The time on the newest task's test images, for which nothing is cached yet."""
        self._data = data
        self._loader_factory = loader_factory
        self._cache_bytes = cache_bytes
        self._loaders: list[Loader | None] = []

    def get_loaders(self, task_count: int) -> list[Loader]:
        """Return the loaders of those of the first `task_count` tasks that have test images."""
        for index in range(len(self._loaders), task_count):
            data, labels = self._data.get_task(index).test
            cache_bytes = self._cache_bytes * len(labels) / self._test_image_count
            loader = self._loader_factory.create_loader(data, labels, cache_bytes=cache_bytes)
            self._loaders.append(loader if len(labels) else None)
        return [loader for loader in self._loaders[:task_count] if loader]

    def evaluate(self, compute_scores: ScoreFunction, task_count: int) -> dict[str, Accuracy]:
        """Return each classifier's accuracy among the classes of the first `task_count` tasks."""
        task_sizes = self._data.task_sizes[:task_count]
        class_count = sum(task_sizes)
        device = self._loader_factory.device
        class_to_task = torch.repeat_interleave(torch.tensor(task_sizes)).to(device)
        names: list[str] = []

        def predict(batch: Batch) -> Tensor:
            """Return [B, classifiers, 6]: the top 5 classes, then the top one in the true task."""
            scores_by_name = compute_scores(batch)
            names[:] = scores_by_name
            scores = torch.stack([s[:, :class_count] for s in scores_by_name.values()], 1)
            is_other_task = class_to_task[batch.labels, None, None] != class_to_task
            within_task = scores.masked_fill(is_other_task, -torch.inf).argmax(2, keepdim=True)
            return torch.cat([scores.topk(min(5, class_count)).indices, within_task], 2)

        loaders = self.get_loaders(task_count)
        predictions = [run_inference(predict, loader) for loader in loaders[:-1]]
        start_time = get_synchronized_time(device)
        predictions.append(run_inference(predict, loaders[-1]))
        if self._loaders[task_count - 1] or not self.ms_per_image:
            seconds = get_synchronized_time(device) - start_time
            self.ms_per_image = 1000 * seconds / len(loaders[-1].labels)
        labels = [loader.labels for loader in loaders]
        by_classifier = torch.cat(predictions).transpose(0, 1).cpu().numpy()
        return {
            name: compute_accuracy(classes[:, :-1], labels, task_sizes, classes[:, -1])
            for name, classes in zip(names, by_classifier, strict=True)
        }

    @cached_property
    def _test_image_count(self) -> int:
        task_count = len(self._data.task_sizes)
        return sum(len(self._data.get_task(index).test[1]) for index in range(task_count))

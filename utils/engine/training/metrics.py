"""Accuracies as PILOT defines them: percentages of images, rounded to two decimals."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from statistics import fmean
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray


class Accuracy(TypedDict):
    top1: float
    top5: float
    grouped: dict[str, float]
    """"total", one entry per task with test images, such as "00-09", then "old" and "new"."""
    per_task: list[float]
    """The accuracy on each task's test images: one row of the accuracy matrix."""
    per_class: list[float | None]
    """None for a class without test images."""
    task_known: float | None
    """The top-1 accuracy among the classes of each image's own task."""


def compute_accuracy(
    top_classes: NDArray[np.int64],
    labels_by_task: Sequence[NDArray[np.int64]],
    task_sizes: Sequence[int],
    within_task_classes: NDArray[np.int64] | None = None,
) -> Accuracy:
    """Return the accuracies of the predictions `top_classes` [N, up to 5], best first.

    `within_task_classes` [N] are the predictions among the classes of each image's own task.
    """
    labels = np.concatenate(labels_by_task)
    is_correct = top_classes[:, 0] == labels
    class_ranges = list(pairwise(accumulate(task_sizes, initial=0)))
    grouped = {"total": _to_percent(is_correct)}
    for start, stop in class_ranges:
        if len(group := is_correct[(labels >= start) & (labels < stop)]):
            grouped[f"{start:02}-{stop - 1:02}"] = _to_percent(group)
    is_new = labels >= class_ranges[-1][0]
    grouped["old"] = _to_percent(is_correct[~is_new])
    grouped["new"] = _to_percent(is_correct[is_new])
    task_boundaries = np.cumsum(list(map(len, labels_by_task)))[:-1]
    correct_counts = np.bincount(labels, is_correct, sum(task_sizes)).tolist()
    image_counts = np.bincount(labels, None, sum(task_sizes)).tolist()
    task_known = None if within_task_classes is None else _to_percent(within_task_classes == labels)
    return Accuracy(
        top1=grouped["total"],
        top5=_to_percent((top_classes == labels[:, None]).any(axis=1)),
        grouped=grouped,
        per_task=list(map(_to_percent, np.split(is_correct, task_boundaries))),
        per_class=[
            round(100 * correct_count / image_count, 2) if image_count else None
            for correct_count, image_count in zip(correct_counts, image_counts, strict=True)
        ],
        task_known=task_known,
    )


def compute_forgetting(matrix: Sequence[Sequence[float]]) -> float:
    """Return the best minus the final accuracy, averaged over all tasks but the last."""
    drops = [
        max(row[task] for row in matrix if task < len(row)) - final_accuracy
        for task, final_accuracy in enumerate(matrix[-1][:-1])
    ]
    return fmean(drops) if drops else 0.0


def compute_backward_transfer(matrix: Sequence[Sequence[float]]) -> float:
    """Return the final minus the initial accuracy, averaged over all tasks but the last."""
    changes = [matrix[-1][task] - row[-1] for task, row in enumerate(matrix[:-1])]
    return fmean(changes) if changes else 0.0


def _to_percent(is_correct: NDArray[np.bool_]) -> float:
    return round(100 * float(is_correct.mean()), 2) if len(is_correct) else 0.0

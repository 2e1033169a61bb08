"""Tests for accuracy and forgetting."""

import numpy as np

from utils.engine.training.metrics import compute_accuracy, compute_forgetting


def test_accuracy_averages_over_images_and_includes_single_class_task():
    top_classes = np.array([[0, 1], [0, 1], [1, 0], [2, 0], [0, 1], [0, 1]])
    accuracy = compute_accuracy(top_classes, [np.array([0, 1, 1]), np.array([2, 2, 2])], [2, 1])
    assert accuracy == {
        "top1": 50.0,
        "top5": 66.67,
        "grouped": {"total": 50.0, "00-01": 66.67, "02-02": 33.33, "old": 66.67, "new": 33.33},
        "per_task": [66.67, 33.33],
        "per_class": [100, 50, 33.33],
        "task_known": None,
    }


def test_forgetting_is_mean_drop_from_best_accuracy():
    assert compute_forgetting([[90], [95, 60], [80, 70, 10]]) == (15 + 0) / 2
    assert compute_forgetting([[90]]) == 0

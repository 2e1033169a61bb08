"""Tests for exemplar selection, distillation and the nearest-mean classifier."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import create_learner, randomise, train_tasks
from model_helpers import (
    compute_cross_entropy,
    compute_output_arrays,
    compute_soft_cross_entropy,
    mark_slow_except,
    start_second_task,
)

from utils.engine.learner.rehearsal import compute_distillation_loss, select_exemplars

REHEARSAL_LEARNERS = ["icarl", "bic", "foster"]


def normalize_rows(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def test_select_exemplars_returns_herding_order():
    # The mean is 4. After 3, adding 6 gives 4.5. Then 1 gives 3.33, which is nearer than 0's 3.
    points = torch.tensor([[0.0], [1.0], [3.0], [6.0], [10.0]])
    assert select_exemplars(points, 3) == [2, 3, 1]
    assert select_exemplars(points, 99) == [2, 3, 1, 4, 0]
    assert select_exemplars(torch.ones(3, 2), 3) == [0, 1, 2]


def test_distillation_loss_matches_worked_example():
    # At temperature 2, the teacher's probabilities are (3/4, 1/4) and the student's (1/5, 4/5).
    teacher = torch.tensor([[2 * math.log(3), 0]])
    student = torch.tensor([[0, 2 * math.log(4)]])
    class_losses = [math.log(5), math.log(5 / 4)]
    expected = 0.75 * class_losses[0] + 0.25 * class_losses[1]
    assert compute_distillation_loss(student, teacher, 2) == pytest.approx(expected)
    balanced_loss = compute_distillation_loss(student, teacher, 2, torch.tensor([1.0, 3.0]))
    assert balanced_loss == pytest.approx(sum(class_losses) / 2)


@pytest.mark.parametrize(
    ("overrides", "exemplar_counts"),
    [
        ({"memory_per_class": 3}, [3, 3, 3]),
        ({"memory_per_class": 20}, [7, 7, 7]),  # each class has 7 images
        ({"fixed_memory": False, "memory_size": 20}, [7, 5, 3]),
    ],
)
def test_memory_stores_prefix_of_herding_order(overrides, exemplar_counts, image_dataset):
    learner, data = create_learner("icarl", image_dataset, tuned_epoch=1, **overrides)
    herding_orders = []
    for task, exemplar_count in enumerate(exemplar_counts):
        train_tasks(learner, data, task_count=1)
        for label in (2 * task, 2 * task + 1):
            paths, labels = learner.get_class_samples(slice(label, label + 1))
            features = F.normalize(learner.task_features((paths, labels))[0])
            herding_orders.append(paths[select_exemplars(features, 7)].tolist())
        expected = [order[:exemplar_count] for order in herding_orders]
        assert [paths.tolist() for paths, _ in learner.get_exemplars()] == expected


@pytest.mark.parametrize("name", REHEARSAL_LEARNERS)
def test_nme_predicts_nearest_exemplar_mean(name, image_dataset):
    learner, data = create_learner(name, image_dataset, memory_per_class=2, tuned_epoch=1)
    train_tasks(learner, data)
    exemplar_features = [learner.task_features(images)[0] for images in learner.get_exemplars()]
    means = normalize_rows([normalize_rows(rows.numpy()).mean(0) for rows in exemplar_features])
    np.testing.assert_allclose(learner.sums["class_means"], means, atol=1e-5)
    test_images = learner.get_context().data.get_class_samples(slice(0, 6), "test")
    features, labels = learner.task_features(test_images)
    distances = np.linalg.norm(normalize_rows(features.numpy())[:, None] - means, axis=-1)
    expected = round(100 * (distances.argmin(1) == labels.numpy()).mean(), 2)
    assert learner.eval_task()[1]["top1"] == expected


@pytest.mark.parametrize(("name", "weights"), [("icarl", (1, 1)), ("bic", (0.6, 0.4))])
def test_loss_adds_distillation_from_previous_network(name, weights, image_dataset):
    learner, batch = start_second_task(name, image_dataset)
    learner._total_classes = 5  # makes BiC's two weights differ
    teacher_logits = compute_output_arrays(learner._network, batch)["logits"]
    logits = compute_output_arrays(randomise(learner._network), batch)["logits"]
    terms = [
        compute_cross_entropy(logits[:, :5], batch.labels),
        compute_soft_cross_entropy(logits[:, :2], teacher_logits[:, :2]),
    ]
    assert set(batch.labels.tolist()) == {0, 1, 2, 3}
    assert learner.loss(batch).item() == pytest.approx(np.dot(weights, terms), rel=1e-4)


@pytest.mark.parametrize("name", mark_slow_except([*REHEARSAL_LEARNERS, "joint"], "icarl"))
def test_old_classes_are_retained_after_single_class_tasks(name, image_dataset):
    overrides = {"init_cls": 4, "increment": 1, "tuned_epoch": 6, "init_lr": 0.003}
    assert train_tasks(*create_learner(name, image_dataset, **overrides))["top1"] >= 80

"""The evaluator's task-known accuracy, and backward transfer."""

import torch
from helpers import create_learner, train_tasks

from utils.engine.learner import MAIN_SCORE
from utils.engine.training.metrics import compute_backward_transfer


def test_backward_transfer_is_mean_change_since_each_task():
    assert compute_backward_transfer([[90], [95, 80], [70, 86, 99]]) == (-20 + 6) / 2


def test_task_known_accuracy_ignores_classes_of_other_tasks(image_dataset):
    learner, data = create_learner("simplecil", image_dataset)
    train_tasks(learner, data)

    def compute_scores(batch):
        """Rank task 0 first, and within a task the true class, except for class 5."""
        one_hot = torch.eye(6)[batch.labels.clamp(max=4)]
        return {MAIN_SCORE: one_hot + torch.tensor([5, 5, 0, 0, 0, 0])}

    accuracy = learner.get_context().evaluator.evaluate(compute_scores, 3)[MAIN_SCORE]
    assert (accuracy["top1"], accuracy["task_known"]) == (33.33, 83.33)

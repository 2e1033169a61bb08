"""Tests for MEMO's task-specific blocks."""

import torch
from helpers import create_learner, train_tasks
from model_helpers import get_first_test_batch


def test_later_tasks_train_only_newest_block(image_dataset):
    learner, data = create_learner("memo", image_dataset, init_lr=0.01)
    train_tasks(learner, data, task_count=1)
    images = get_first_test_batch(learner).images
    first_task_features = learner._network(images)["features"]
    train_tasks(learner, data)
    features_by_task = learner._network(images)["features"].chunk(3, dim=1)
    torch.testing.assert_close(features_by_task[0], first_task_features)
    assert not torch.allclose(features_by_task[2], first_task_features, atol=1e-3)

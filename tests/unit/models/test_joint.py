"""Tests for joint training."""

import torch
from helpers import create_learner, train_tasks


def test_result_does_not_depend_on_task_sizes(image_dataset):
    three_task_learner, three_tasks = create_learner("joint", image_dataset, init_cls=2)
    one_task_learner, one_task = create_learner("joint", image_dataset, init_cls=6)
    accuracy = train_tasks(three_task_learner, three_tasks)["top1"]
    assert accuracy == train_tasks(one_task_learner, one_task)["top1"]
    torch.testing.assert_close(three_task_learner.state(), one_task_learner.state(), atol=0, rtol=0)

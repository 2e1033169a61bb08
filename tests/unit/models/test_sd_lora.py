"""Tests for SD-LoRA's separation of direction and magnitude."""

import pytest
import torch
from helpers import create_learner, train_tasks


def test_later_task_trains_only_magnitude_of_earlier_direction(image_dataset):
    learner, data = create_learner("sd_lora", image_dataset, init_lr=0.01, rank=2)
    network = learner._network
    train_tasks(learner, data, task_count=1)
    down, up = (factor()[:2, 3, 1].detach() for factor in (network.down, network.up))
    train_tasks(learner, data, task_count=1)
    new_down, new_up = (factor[:2, 3, 1] for factor in network.get_factors())
    direction = up.T @ down / (up.norm() * down.norm())
    torch.testing.assert_close(new_up.T @ new_down, network.magnitudes[0] * direction)
    assert network.magnitudes[0].item() != pytest.approx(0.8)

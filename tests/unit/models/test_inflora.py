"""Tests for InfLoRA's gradient projection memory."""

import torch
from helpers import create_learner, train_tasks
from torch.testing import assert_close

from models import inflora


def create_diagonal(*values):
    return torch.tensor(values).diag()[None]


def test_projector_adds_fewest_directions_for_energy_threshold():
    projector = inflora.update_gpm_projector(
        create_diagonal(8.0, 5, 3, 1, 1), torch.zeros(1, 5, 5), 0.95
    )
    assert_close(projector, create_diagonal(1.0, 1, 0, 0, 0))  # 64% + 25% stays below 95%
    projector = inflora.update_gpm_projector(create_diagonal(8.0, 1, 1, 3, 5), projector, 0.95)
    assert_close(projector, create_diagonal(1.0, 1, 0, 1, 1))  # 65%, then 90%, then 99%


def test_new_down_projection_is_orthogonal_to_earlier_subspace(image_dataset):
    learner, data = create_learner("inflora", image_dataset)
    train_tasks(learner, data, task_count=1)
    projectors = learner.gpm_projectors.clone()
    train_tasks(learner, data, task_count=1)
    first, second, _ = learner._network.down()[:, :, 0].transpose(0, 1).chunk(3, dim=1)
    assert_close(second @ second.mT, torch.eye(4).expand(6, -1, -1) / 3, atol=1e-4, rtol=0)
    assert (second @ projectors).abs().max() < 1e-4 < (first @ projectors).abs().max()
    assert learner._network.up()[4:8].any()

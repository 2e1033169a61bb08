"""Tests for full fine-tuning, and for the baselines that differ from it in what they train."""

import pytest
import torch
from helpers import create_learner, train_tasks


@pytest.mark.parametrize(
    ("name", "expected_updates"),
    [("linear_probe", [False] * 3), ("finetune", [True] * 3), ("joint", [True, False, False])],
)
def test_baseline_updates_backbone_in_expected_tasks(name, expected_updates, image_dataset):
    learner, data = create_learner(name, image_dataset, precision="bf16")
    weight = learner._network.backbone.blocks[0].attn.qkv.weight
    updates = []
    for _ in expected_updates:
        weight_before = weight.clone()
        train_tasks(learner, data, task_count=1)
        updates.append(not torch.equal(weight, weight_before))
    assert updates == expected_updates
    assert weight.dtype == (torch.float32 if any(expected_updates) else torch.bfloat16)

"""Tests for DUCT's merging of task vectors."""

import torch
from helpers import create_learner, train_tasks


def test_weight_update_is_proportional_to_merge_scalar(image_dataset):
    def compute_update(merge_scalar):
        learner, data = create_learner(
            "duct", image_dataset, merge_scalar=merge_scalar, init_lr=0.1
        )
        weight = learner._network.backbone.blocks[0].attn.qkv.weight
        initial_weight = weight.detach().clone()
        train_tasks(learner, data, task_count=1)
        return weight.detach() - initial_weight

    quarter_update = compute_update(0.25)
    assert quarter_update.abs().max() > 1e-5
    torch.testing.assert_close(compute_update(1.0), 4 * quarter_update, atol=1e-6, rtol=1e-3)

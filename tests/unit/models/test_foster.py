"""Tests for FOSTER's boosting, compression and weight alignment."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from helpers import create_learner, randomise, train_tasks
from model_helpers import (
    compute_cross_entropy,
    compute_output_arrays,
    compute_soft_cross_entropy,
    start_second_task,
)

from backbone.vit_foster import BoostedNet
from models import foster


def test_class_weights_match_worked_example():
    # With beta = 1/2, mean class sizes of 1 and 2 are effective numbers of 1 and 1.5.
    weights = foster.compute_class_weights(torch.tensor([1, 1, 1, 3]), 2, beta=0.5)
    assert weights.tolist() == pytest.approx([1.2, 1.2, 0.8, 0.8])


def test_weight_alignment_matches_worked_example():
    weight = torch.tensor([[3.0, 4.0], [0.0, 1.0], [6.0, 0.0], [0.0, 0.0]])
    foster.align_weights(weight, slice(2, 3), 0.5)
    assert weight[2].tolist() == pytest.approx([3 * 0.25, 0])


@pytest.mark.parametrize("zeroed_classes", [slice(0, 0), slice(2, 4)])
def test_boosting_and_compression_losses_match_reference(zeroed_classes, image_dataset):
    learner, batch = start_second_task("foster", image_dataset, lambda_okd=0.5)
    old_outputs = compute_output_arrays(learner._network, batch)
    old_logits = old_outputs["logits"]
    new_vit = deepcopy(learner._network.backbone)
    boosted = BoostedNet(learner.create_frozen_copy(), new_vit, zeroed_classes)
    initial_logits = compute_output_arrays(boosted, batch)["logits"]
    np.testing.assert_allclose(initial_logits, old_logits, atol=1e-5)

    randomise(boosted)
    new_features = boosted.backbone(batch.images).detach().numpy()
    head_weight = boosted.weight.detach().numpy().copy()
    head_weight[zeroed_classes, : new_features.shape[1]] = 0
    features = np.hstack([old_outputs["features"], new_features])
    logits = (features @ head_weight.T + boosted.bias.detach().numpy())[:, :4]
    auxiliary_logits = boosted.auxiliary(torch.tensor(new_features)).detach().numpy()[:, :4]
    class_weights = torch.tensor([1.5, 1.3, 0.7, 0.5])
    expected = (
        compute_cross_entropy(logits / class_weights.numpy(), batch.labels)
        + compute_cross_entropy(auxiliary_logits, batch.labels)
        + 0.5 * compute_soft_cross_entropy(logits[:, :2], old_logits[:, :2])
    )
    loss = learner.compute_boosting_loss(boosted, class_weights, batch)
    loss.backward()
    assert loss.item() == pytest.approx(expected, rel=1e-4)
    for name, parameter in boosted.named_parameters():
        assert (parameter.grad is None) == name.startswith("old."), name

    expected = compute_soft_cross_entropy(old_logits[:, :4], logits, class_weights.numpy())
    loss = learner.compute_compression_loss(boosted, class_weights, batch)
    assert loss.item() == pytest.approx(expected, rel=1e-4)


def test_state_has_one_aligned_network_without_keep_teacher(image_dataset):
    overrides = {"keep_teacher": False, "is_teacher_wa": True, "is_student_wa": True}
    learner, data = create_learner("foster", image_dataset, **overrides)
    initial_keys = learner.state().keys()
    train_tasks(learner, data)
    assert learner.state().keys() == initial_keys
    norms = learner._network.fc.weight().norm(dim=1)
    assert norms[4:].mean().item() == pytest.approx(norms[:4].mean().item(), rel=1e-4)

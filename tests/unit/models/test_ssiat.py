"""Tests for SSIAT's semantic shift and loss."""

import torch
import torch.nn.functional as F
from helpers import create_learner
from model_helpers import get_first_test_batch
from torch.testing import assert_close

from models import ssiat


def test_semantic_shift_weights_samples_by_distance_to_mean():
    features_before = torch.tensor([[0.0, 0.0], [100.0, 0.0]])
    features_after = features_before + torch.tensor([[1.0, 0.0], [0.0, 1.0]])
    means = torch.tensor([[0.0, 0.0], [50.0, 0.0]])
    shifts = ssiat.estimate_semantic_shift(means, features_before, features_after, 4.0)
    assert_close(shifts, torch.tensor([[1.0, 0.0], [0.5, 0.5]]), atol=1e-4, rtol=0)


def test_loss_applies_cosface_margin(image_dataset):
    learner, data = create_learner("ssiat", image_dataset, margin=0.3, init_cls=6)
    learner.incremental_train(data)
    batch = get_first_test_batch(learner)
    logits = 20 * learner._network(batch.images)["logits"]
    logits[torch.arange(len(logits)), batch.labels] -= 6
    assert_close(learner.loss(batch), F.cross_entropy(logits, batch.labels))

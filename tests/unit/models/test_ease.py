"""Tests for EASE's prototype complement and subspace weights."""

import torch
import torch.nn.functional as F
from helpers import create_learner, train_tasks
from model_helpers import get_first_test_batch
from torch.testing import assert_close


def test_missing_prototypes_are_similarity_weighted_sums_of_later_classes(image_dataset):
    learner, data = create_learner("ease", image_dataset, init_lr=0.05)
    train_tasks(learner, data)
    prototypes = learner._network.prototypes
    for label, subspace in [(0, 1), (1, 2), (3, 2)]:
        task = label // 2
        later_prototypes = prototypes[2 * subspace :]
        cosines = F.cosine_similarity(prototypes[label, task][None], later_prototypes[:, task])
        expected = cosines.softmax(0) @ later_prototypes[:, subspace]
        assert_close(prototypes[label, subspace], expected)
    batch = get_first_test_batch(learner)
    features = learner._network(batch.images)["features"].unflatten(1, (3, -1))
    cosines = F.cosine_similarity(features, prototypes[2], dim=2)
    assert_close(learner.logits(batch)[:, 2], cosines @ torch.tensor([0.05, 1, 0.05]))

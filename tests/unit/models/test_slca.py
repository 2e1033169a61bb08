"""Tests for SLCA's classifier alignment."""

import torch
from helpers import create_learner, train_tasks
from torch.testing import assert_close


def test_alignment_samples_features_from_class_gaussians(image_dataset):
    learner, _ = create_learner("slca", image_dataset)
    means = torch.tensor([[1.0, 2.0], [-3.0, 0.0]])
    axes = torch.tensor([[[1.0, 1.0]], [[0, 2.0]]])
    batches = list(learner._sample_batches(means, axes, 4000, torch.Generator().manual_seed(0)))
    features = torch.cat([batch.images for batch in batches])
    labels = torch.cat([batch.labels for batch in batches])
    assert [len(batch.labels.unique()) for batch in batches] == [2, 2]
    for label in (0, 1):
        rows = features[labels == label]
        assert_close(rows.mean(0), means[label], atol=0.1, rtol=0)
        assert_close(rows.T.cov(), axes[label].T @ axes[label], atol=0.05, rtol=0.1)


def test_alignment_improves_accuracy_across_tasks(image_dataset):
    baseline = train_tasks(*create_learner("slca", image_dataset, ca_epochs=0))["top1"]
    aligned = train_tasks(*create_learner("slca", image_dataset, ca_epochs=30))["top1"]
    assert aligned >= max(baseline + 5, 90)

"""Tests for SimpleCIL's classifier."""

import torch
import torch.nn.functional as F
from helpers import create_learner, train_tasks
from model_helpers import extract_training_features


def test_logits_are_cosines_to_class_means(image_dataset):
    learner, data = create_learner("simplecil", image_dataset)
    train_tasks(learner, data)
    features, labels = extract_training_features(learner)
    means = torch.stack([features[labels == label].mean(0) for label in range(6)])
    expected = F.cosine_similarity(features[:, None], means, dim=-1)
    torch.testing.assert_close(learner._network.fc(features), expected)

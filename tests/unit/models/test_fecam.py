"""Tests for FeCAM's Mahalanobis distances."""

import torch
import torch.nn.functional as F

from backbone.statistics import ClassStatistics
from models import fecam


def test_distances_match_pseudo_inverse_of_shrunk_correlation():
    torch.manual_seed(0)
    labels = torch.arange(3).repeat(6)
    train = 4 * torch.randn(18, 12, dtype=torch.float64) + 1
    test = 4 * torch.randn(5, 12, dtype=torch.float64) + 1
    statistics = ClassStatistics(12, 3, train.device, rank=None, shared=False, dtype=torch.float64)
    statistics.add(train, labels)
    actual = fecam.compute_distances(test, statistics.means, statistics.unbiased_axes, 10.0)
    for label in range(3):
        rows = train[labels == label]
        metric = torch.linalg.pinv((rows.T.cov() + 10 * torch.eye(12)).corrcoef(), rtol=1e-10)
        offsets = F.normalize(test) - F.normalize(rows.mean(0), dim=0)
        torch.testing.assert_close(actual[:, label], (offsets @ metric * offsets).sum(1))

"""Tests for `GaussianHead` against scikit-learn and SciPy."""

import numpy as np
import torch
from model_helpers import create_blobs, create_statistics
from scipy.stats import multivariate_normal
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from backbone.gaussian_head import GaussianHead


def test_rank_zero_head_from_incremental_statistics_equals_lda():
    x, y = create_blobs()
    statistics = create_statistics(x[y < 3], y[y < 3])
    statistics.add(x[y == 3], y[y == 3])
    head = GaussianHead(5, rank=0)
    head.solve(statistics, 1e-7, 0.1)
    lda = LinearDiscriminantAnalysis(solver="lsqr").fit(x.numpy(), y.numpy())
    np.testing.assert_allclose(head(x).softmax(1), lda.predict_proba(x.numpy()), atol=1e-3)


def compute_shrunk_means(groups, covariance, precision):
    """Return the class means under the equations of docs/iprompt-plus.md."""
    counts = np.array(list(map(len, groups)))
    means = np.stack([group.mean(0) for group in groups])
    offsets = means - means.mean(0)
    distance = np.trace(precision @ covariance)
    noise = distance * counts.sum() / (counts.sum() - len(counts) - distance) / counts
    signal = np.average((offsets @ precision * offsets).sum(1) - noise, weights=counts)
    weights = signal / (signal + noise)
    return means.mean(0) + (weights / weights.max())[:, None] * offsets


def test_logits_are_log_densities_of_shared_plus_class_covariance():
    x, y = (tensor[28:] for tensor in create_blobs())  # class 0 has 2 samples, and so rank 1
    shrinkage = 0.2
    class_weight = 0.5
    head = GaussianHead(5, rank=3)
    head.solve(create_statistics(x, y, rank=3), shrinkage, class_weight)
    groups = [x[y == label].double().numpy() for label in range(4)]
    class_covariances = [np.cov(group.T, bias=True) for group in groups]
    shared = np.average(class_covariances, axis=0, weights=list(map(len, groups)))
    regularized = shared + shrinkage * shared.diagonal().mean() * np.eye(5)
    means = compute_shrunk_means(groups, shared, np.linalg.inv(regularized))
    log_densities = []
    for mean, covariance in zip(means, class_covariances, strict=True):
        values, vectors = np.linalg.eigh(covariance)
        low_rank = vectors[:, -3:] * values[-3:] @ vectors[:, -3:].T
        distribution = multivariate_normal(mean, regularized + class_weight * low_rank)
        log_densities.append(distribution.logpdf(x))
    expected = torch.tensor(np.stack(log_densities, 1)).log_softmax(1).float()
    torch.testing.assert_close(head(x).log_softmax(1), expected, atol=1e-3, rtol=0)

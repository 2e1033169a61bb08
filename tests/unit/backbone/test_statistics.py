"""Tests for `ClassStatistics` against direct computations and scikit-learn."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from model_helpers import assert_statistics_close, create_blobs, create_statistics
from sklearn.linear_model import Ridge
from torch.testing import assert_close

from backbone.statistics import ClassStatistics


def test_incremental_add_and_merge_equal_single_add():
    x, y = create_blobs()
    is_first_part = torch.arange(len(y)) % 3 * (y > 0) == 1  # excludes class 0
    added = create_statistics(x[is_first_part], y[is_first_part], rank=5)
    added.add(x[~is_first_part], y[~is_first_part])
    merged = create_statistics(x[is_first_part], y[is_first_part], rank=5)
    merged.merge(create_statistics(x[~is_first_part], y[~is_first_part], rank=5))
    for statistics in (added, merged):
        assert_statistics_close(statistics, create_statistics(x, y, rank=5))


def test_samples_have_class_means_and_shared_covariance():
    statistics = create_statistics(*create_blobs())
    labels = torch.arange(4).repeat(20_000)
    sampled = create_statistics(statistics.sample(labels), labels)
    assert_close(sampled.means, statistics.means, atol=0.1, rtol=0)
    assert_close(
        sampled.compute_covariance(), statistics.compute_covariance(), atol=0.15, rtol=0.02
    )


def test_buffers_stay_on_cpu_for_mps_device():
    statistics = ClassStatistics(5, 4, torch.device("mps"), 2, dtype=torch.float64)
    statistics.add(*create_blobs())
    assert {buffer.device.type for buffer in statistics.buffers()} == {"cpu"}


@pytest.mark.parametrize(("width", "row_count"), [(400, 36), (100, 100), (20, 20)])
@pytest.mark.parametrize("use_merge", [False, True])
def test_low_rank_and_dense_scatter_give_exact_solutions(width, row_count, use_merge):
    x, y = create_blobs(samples_per_class=10, width=width)
    x = x.double()
    linear = torch.randn(width, width).double() / width**0.5
    statistics = create_statistics(x[::2], y[::2])
    statistics.move(linear, linear[0])
    x = x @ linear + linear[0]
    if use_merge:
        statistics.merge(create_statistics(x[1::2], y[1::2]))
    else:
        statistics.add(x[1::2], y[1::2])
    centered = x - x.view(4, 10, -1).mean(1)[y]
    assert len(statistics.scatter_factor) == pytest.approx(row_count, abs=4)
    assert_close(statistics.scatter, centered.T @ centered)
    assert_close(statistics.compute_precision(0.2), statistics.compute_covariance(0.2).inverse())
    expected = Ridge(3.0, fit_intercept=False).fit(x.numpy(), F.one_hot(y).numpy()).coef_
    np.testing.assert_allclose(statistics.ridge(3.0).T, expected, atol=1e-8)


def test_low_rank_factor_stores_eigenvectors_instead_of_samples():
    x, y = create_blobs(samples_per_class=5, width=400)
    statistics = create_statistics(x.double(), y)
    eigenvectors = torch.linalg.eigh(statistics.scatter).eigenvectors[:, -16:]
    cosines = F.normalize(statistics.scatter_factor[-16:]) @ eigenvectors
    assert_close(cosines.abs(), torch.eye(16).double())


def test_one_sample_per_class_gives_empty_scatter_factor():
    x, y = create_blobs(samples_per_class=1, width=400)
    statistics = create_statistics(x, y)
    assert statistics.scatter_factor.shape == (0, 400)
    assert torch.equal((x @ statistics.ridge(1.0)).argmax(1), y)
    assert_close(statistics.compute_precision(0.2), 1e6 * torch.eye(400))


@pytest.mark.parametrize("counts", [(1, 3), (5, 40)])
def test_full_rank_axes_give_sample_covariance_of_each_class(counts):
    torch.manual_seed(0)
    labels = torch.repeat_interleave(torch.tensor(counts))
    features = torch.randn(len(labels), 8)
    statistics = ClassStatistics(8, 2, features.device, rank=None, shared=False)
    for indices in torch.randperm(len(labels)).chunk(2):
        statistics.add(features[indices], labels[indices])
    assert statistics.axes.shape == (2, min(max(counts) - 1, 8), 8)
    for label, axes in enumerate(statistics.unbiased_axes):
        rows = features[labels == label]
        assert_close(axes.T @ axes, rows.T.cov(correction=int(len(rows) > 1)), atol=1e-4, rtol=0)

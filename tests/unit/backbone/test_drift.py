"""Tests for the estimates of feature drift."""

import pytest
import torch
from model_helpers import assert_statistics_close, create_blobs, create_statistics

from backbone.drift import estimate_drift_error, fit_drift_map


def test_affine_map_fitted_on_new_classes_updates_old_statistics():
    x, y = create_blobs()
    drifted = (x @ (torch.eye(5) + 0.3 * torch.randn(5, 5)) + torch.randn(5)).double()
    x = x.double()
    is_old = y < 2
    statistics = create_statistics(x[is_old], y[is_old], rank=5)
    statistics.move(*fit_drift_map(x[~is_old], drifted[~is_old], prior=1e-3))
    assert_statistics_close(statistics, create_statistics(drifted[is_old], y[is_old], rank=5))


def test_drift_error_measures_only_class_dependent_drift():
    torch.manual_seed(0)
    x = torch.randn(60, 5).double()
    labels = torch.arange(2).repeat(30)
    assert estimate_drift_error(x, x + 3, labels, prior=1e9) == pytest.approx(0, abs=1e-9)
    assert estimate_drift_error(x, x + 3 * labels[:, None], labels, prior=1e9) == pytest.approx(
        5 * 9
    )

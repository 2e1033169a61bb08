"""Estimates the feature drift caused by training a task, from that task's images.

Shapes: N images, F features.
"""

import torch
from torch import Tensor

from backbone.heads import compute_class_means

FOLD_COUNT = 10


def fit_drift_map(before: Tensor, after: Tensor, prior: float) -> tuple[Tensor, Tensor]:
    """Return the `linear` and `shift` of the ridge regression from `before` [N, F] to `after`.

    `prior` is the weight, in samples, of the prior that the map is a pure translation.
    """
    x, weights, shift = _fit_dual_ridge(before, after - before, prior)
    return torch.eye(before.shape[1]).to(before) + x.T @ weights, shift


def estimate_drift_error(before: Tensor, after: Tensor, labels: Tensor, prior: float) -> Tensor:
    """Return the drift map's mean squared error on class means, cross-validated over classes."""
    drifts = after - before
    folds = labels.unique(return_inverse=True)[1] % FOLD_COUNT
    errors = []
    for is_held_out in (folds == fold for fold in folds.unique()):
        x, weights, shift = _fit_dual_ridge(before[~is_held_out], drifts[~is_held_out], prior)
        residuals = drifts[is_held_out] - before[is_held_out] @ x.T @ weights - shift
        errors.append(compute_class_means(residuals, labels[is_held_out]))
    return torch.cat(errors).square().sum(1).mean()


def _fit_dual_ridge(before: Tensor, drifts: Tensor, prior: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return `x`, `weights` and `shift` such that a feature f drifts by f @ x.T @ weights + shift.

    The regression is solved in its dual form, because N is less than F.
    """
    x = before - before.mean(0)
    gram = x @ x.T
    gram.diagonal().add_((prior * x.square().mean()).clamp(min=1e-12))
    weights = torch.linalg.solve(gram, drifts - drifts.mean(0))
    return x, weights, drifts.mean(0) - before.mean(0) @ x.T @ weights

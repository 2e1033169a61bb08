"""Corrections for classes of different sizes. With equal sizes they change nothing.

The mean of a small class is noisy, so a plain head rarely predicts it. Shrinking the mean towards
the mean of all classes, as an empirical Bayes estimate does, removes that bias.

Shapes: F features, C classes, R principal axes of a class.
"""

import torch
from torch import Tensor

from backbone.statistics import ClassStatistics, compute_principal_axes, solve_ridge

MIN_SIGNAL_FRACTION = 1e-3
"""A lower bound of the distance between class means, relative to that within a class."""
MIN_RIDGE_SHRINKAGE = 0.2


def is_imbalanced(statistics: ClassStatistics) -> bool:
    """Return whether the non-empty classes of `statistics` differ in size."""
    return len(statistics.counts[statistics.counts > 0].unique()) > 1


def shrink_means(statistics: ClassStatistics, shrinkage: float) -> Tensor:
    """Return the means [C, F], each moved towards their average by its fraction of sampling noise.

    The weight of a mean is relative to that of the largest class, whose mean does not move.
    Distances use the shared covariance with `shrinkage`.
    """
    if not is_imbalanced(statistics):
        return statistics.means
    counts = statistics.counts
    center = statistics.means[counts > 0].mean(0)
    offsets = statistics.means - center
    sample_distance, offset_distances = statistics.compute_distances(offsets, shrinkage)
    # The covariance overfits its samples, so a new sample is farther away by this factor.
    degrees_of_freedom = (counts.sum() - counts.count_nonzero()).clamp(min=1)
    residual_fraction = (1 - sample_distance / degrees_of_freedom).clamp(min=0.2)
    sample_distance *= counts.sum() / degrees_of_freedom / residual_fraction
    noise = sample_distance / counts.clamp(min=1)
    signal = counts @ (offset_distances - noise) / counts.sum()
    signal = signal.clamp(min=MIN_SIGNAL_FRACTION * float(sample_distance) + 1e-12)
    weights = signal / (signal + noise)
    return center + (weights / weights.max())[:, None] * offsets


def solve_balanced_ridge(statistics: ClassStatistics) -> Tensor:
    """Return the ridge weights [F, C] for the shrunk means, with all classes weighted equally.

    The penalty follows from the numbers of features and samples, because a task with few samples
    cannot validate one.
    """
    counts = statistics.counts
    sample_count = float(counts.sum())
    shrinkage = max(MIN_RIDGE_SHRINKAGE, statistics.means.shape[1] / sample_count)
    equal_counts = (counts > 0).to(counts) * sample_count / counts.count_nonzero()
    penalty = sample_count * float(statistics.compute_shrinkage_variance(shrinkage))
    means = shrink_means(statistics, shrinkage)
    return solve_ridge(equal_counts, means, statistics.scatter_factor, penalty)


def blend_class_axes(statistics: ClassStatistics) -> Tensor:
    """Return axes [C, R, F] of each class's covariance, blended with the pooled covariance.

    A class's own covariance is weighted by its size relative to the largest class. `statistics`
    must keep all axes.
    """
    counts = statistics.counts
    own_axes = statistics.unbiased_axes
    _, rank, feature_count = own_axes.shape
    degrees_of_freedom = (counts - 1).clamp(min=0)
    pooled_rows = own_axes * (degrees_of_freedom / degrees_of_freedom.sum()).sqrt()[:, None, None]
    pooled_axes = compute_principal_axes(pooled_rows.flatten(0, 1), feature_count)
    blended_axes = [
        compute_principal_axes(torch.cat([axes * w.sqrt(), pooled_axes * (1 - w).sqrt()]), rank)
        for axes, w in zip(own_axes, counts / counts.max(), strict=True)
    ]
    return torch.stack(blended_axes)

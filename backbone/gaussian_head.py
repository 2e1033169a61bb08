"""A classifier solved from class statistics.

Shapes: F features, C classes, R directions kept of each class's own covariance.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from backbone.imbalance import shrink_means
from backbone.statistics import ClassStatistics


class GaussianHead(nn.Module):
    """A Gaussian per class, whose covariance is the shared one plus the class's principal axes.

    The log-density is weight x + bias + |curvature x - offset|² / 2.
    """

    weight: Tensor
    bias: Tensor
    curvature: Tensor
    offset: Tensor

    def __init__(self, feature_count: int, rank: int) -> None:
        """Create a head without classes. `solve` adds those of the statistics."""
        super().__init__()
        self.register_buffer("weight", torch.zeros(0, feature_count))
        self.register_buffer("bias", torch.zeros(0))
        self.register_buffer("curvature", torch.zeros(0, rank, feature_count))
        self.register_buffer("offset", torch.zeros(0, rank))

    def solve(
        self,
        statistics: ClassStatistics,
        shrinkage: float,
        class_weight: float,
        drift_variances: Tensor | None = None,
    ) -> None:
        """Compute the buffers from `statistics`.

        `shrinkage` is a multiple of the mean variance, and `class_weight` scales each class's own
        covariance. `drift_variances` [C] are the variances that drift has added to the class means,
        relative to one sample's. The bias cancels the distance that they are expected to add.
        """
        precision = statistics.compute_precision(shrinkage)
        correction: Tensor | float = 0.0
        if drift_variances is not None:
            sample_distance = (precision * statistics.compute_covariance()).sum()
            correction = 0.5 * sample_distance * drift_variances
        global_mean = statistics.counts @ statistics.means / statistics.counts.sum()
        means = shrink_means(statistics, shrinkage)  # centered below, which keeps the logits small
        # Woodbury's identity inverts shared + axesᵀ axes through one [R, R] matrix for each class.
        axes = class_weight**0.5 * statistics.axes
        scaled_axes = axes @ precision
        weight = (means - global_mean) @ precision
        capacitance = torch.eye(axes.shape[1]).to(axes) + scaled_axes @ axes.mT
        cholesky_factor = torch.linalg.cholesky(capacitance)
        curvature = torch.linalg.solve_triangular(cholesky_factor, scaled_axes, upper=False)
        half_log_det = cholesky_factor.diagonal(dim1=1, dim2=2).log().sum(1)
        bias = correction - 0.5 * (weight * (means + global_mean)).sum(1) - half_log_det
        self.weight = weight.to(self.weight)
        self.bias = bias.to(self.bias)
        self.curvature = curvature.to(self.curvature).contiguous()
        self.offset = torch.einsum("crf,cf->cr", curvature, means).to(self.offset)

    def forward(self, features: Tensor) -> Tensor:
        logits = F.linear(features, self.weight, self.bias)
        if not self.offset.numel():
            return logits
        projections = torch.einsum("bf,crf->bcr", features, self.curvature) - self.offset
        return logits + 0.5 * projections.square().sum(-1)

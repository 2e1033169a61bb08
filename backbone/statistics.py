"""Class counts, means and covariances, for heads with a closed-form solution.

Shapes: N images, F features, C classes, R directions kept of each class's own covariance.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from backbone.task_rows import pad_to
from utils.system import limits


class ClassStatistics(nn.Module):
    """Running counts, means and covariances of classes.

    Store it on the learner, so that it can stay on the CPU while the network is on a GPU.
    """

    counts: Tensor
    means: Tensor
    scatter_factor: Tensor
    """The scatter [F, F] or, with few samples, its principal axes [K, F] with K at most F / 4."""
    axes: Tensor
    """[C, R, F] principal axes, each scaled by the class's standard deviation along it."""

    def __init__(
        self,
        features: int,
        classes: int,
        device: torch.device,
        rank: int | None = 0,
        shared: bool = True,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        """Allocate `classes` rows, to which `add` and `merge` append any that they need.

        A `rank` of None keeps all axes. Without `shared`, no common covariance is kept.
        """
        super().__init__()
        if shared:
            limits.check_limit(
                features, limits.MAX_FEATURES, "the covariance would have {} features"
            )
        self.shared = shared
        self.all_axes = rank is None
        # Apple's GPUs have no float64, and lack some solvers.
        zero = torch.zeros((), dtype=dtype, device="cpu" if device.type == "mps" else device)
        self.register_buffer("counts", zero.new_zeros(classes))
        self.register_buffer("means", zero.new_zeros(classes, features))
        self.register_buffer("scatter_factor", zero.new_zeros(0, features))
        self.register_buffer("axes", zero.new_zeros(classes, rank or 0, features))

    @property
    def is_compact(self) -> bool:
        """Whether `scatter_factor` holds the principal axes instead of the full scatter matrix."""
        return len(self.scatter_factor) < self.scatter_factor.shape[1]

    @property
    def scatter(self) -> Tensor:
        """The within-class scatter matrix [F, F], summed over all samples."""
        return (
            self.scatter_factor.T @ self.scatter_factor if self.is_compact else self.scatter_factor
        )

    @property
    def unbiased_axes(self) -> Tensor:
        """The axes of each class's unbiased covariance, which divides by count - 1."""
        counts = self.counts[: len(self.axes), None, None]
        return self.axes * (counts / (counts - 1).clamp(min=1)).sqrt()

    def cast_features(self, features: Tensor) -> Tensor:
        """Return `features` with the device and dtype of the statistics."""
        return features.to(self.means.device).to(self.means.dtype)

    def grow_to(self, class_count: int) -> None:
        """Append empty classes until there are at least `class_count`."""
        self.counts = pad_to(self.counts, [class_count])
        self.means = pad_to(self.means, [class_count])
        self.axes = pad_to(self.axes, [class_count])

    def add(self, features: Tensor, labels: Tensor) -> None:
        """Add `features` [N, F] of new or known classes."""
        features = self.cast_features(features)
        labels = labels.to(features.device)
        classes, counts = labels.unique(return_counts=True)
        groups = features[labels.argsort(stable=True)].split(counts.tolist())
        means = torch.stack([group.mean(0) for group in groups])
        deviations = [group - mean for group, mean in zip(groups, means, strict=True)]
        correction_rows = self._merge_classes(classes, counts.to(means.dtype), means, deviations)
        self._update_scatter(torch.cat([*deviations, correction_rows]))

    def merge(self, other: "ClassStatistics") -> None:
        """Add the samples that `other` summarizes."""
        (classes,) = other.counts.nonzero(as_tuple=True)
        deviations = other.axes[classes] * other.counts[classes, None, None].sqrt()
        rows = self._merge_classes(
            classes, other.counts[classes], other.means[classes], deviations.unbind()
        )
        if self.shared and not other.is_compact:
            self.scatter_factor = self.scatter + other.scatter
        self._update_scatter(torch.cat([rows, other.scatter_factor]) if other.is_compact else rows)

    def move(self, linear: Tensor, shift: Tensor) -> None:
        """Update the statistics for features that change from x to x @ `linear` + `shift`."""
        self.means.copy_((self.means @ linear + shift) * (self.counts[:, None] > 0))
        self.axes.copy_(self.axes @ linear)
        self.scatter_factor = (
            self.scatter_factor if self.is_compact else linear.T @ self.scatter_factor
        ) @ linear

    def compute_shrinkage_variance(self, shrinkage: float) -> Tensor:
        """Return what `shrinkage` adds to the covariance's diagonal: that many mean variances."""
        factor = self.scatter_factor
        scatter_diagonal = factor.square().sum(0) if self.is_compact else factor.diagonal()
        return (shrinkage * (scatter_diagonal / self.counts.sum()).mean()).clamp(min=1e-6)

    def compute_covariance(self, shrinkage: float = 0.0) -> Tensor:
        """Return the shared covariance, plus `shrinkage` * mean variance on its diagonal."""
        covariance = self.scatter / self.counts.sum()
        covariance.diagonal().add_(self.compute_shrinkage_variance(shrinkage))
        return covariance

    def compute_precision(self, shrinkage: float) -> Tensor:
        """Return the inverse of `compute_covariance`, by Woodbury's identity if `is_compact`."""
        if not self.is_compact:
            return torch.linalg.inv(self.compute_covariance(shrinkage))
        rows = self.scatter_factor / self.counts.sum().sqrt()
        shrinkage_variance = self.compute_shrinkage_variance(shrinkage)
        inner = rows @ rows.T + shrinkage_variance * torch.eye(len(rows)).to(rows)
        inverse = -rows.T @ torch.linalg.solve(inner, rows)
        inverse.diagonal().add_(1)
        return inverse.div_(shrinkage_variance)

    def compute_distances(self, offsets: Tensor, shrinkage: float) -> tuple[Tensor, Tensor]:
        """Return squared Mahalanobis distances under `compute_covariance(shrinkage)`.

        The first is the samples' mean distance from their class means, and the second that of each
        row of `offsets` [N, F]. If `is_compact`, no [F, F] matrix is created.
        """
        variance = self.compute_shrinkage_variance(shrinkage)
        factor = self.scatter_factor
        gram = (factor @ factor.T if self.is_compact else factor) / self.counts.sum()
        gram.diagonal().add_(variance)
        inverse = torch.linalg.inv(gram)
        sample_distance = len(inverse) - variance * inverse.trace()
        if not self.is_compact:
            return sample_distance, (offsets @ inverse * offsets).sum(1)
        projections = offsets @ factor.T / self.counts.sum().sqrt()
        explained = (projections @ inverse * projections).sum(1)
        return sample_distance, (offsets.square().sum(1) - explained) / variance

    def sample(self, labels: Tensor, shrinkage: float = 1e-3) -> Tensor:
        """Draw features [N, F] from the Gaussians of `labels`, with the shared covariance."""
        means = self.means[labels.to(self.means.device)]
        noise = (
            torch.randn_like(means) @ torch.linalg.cholesky(self.compute_covariance(shrinkage)).T
        )
        return (means + noise).float().to(labels.device)

    def ridge(self, penalty: float) -> Tensor:
        """Return the weights [F, C] of a ridge regression onto one-hot labels.

        A `penalty` below the rounding error of the Gram matrix is increased.
        """
        return solve_ridge(self.counts, self.means, self.scatter_factor, penalty)

    def _merge_classes(
        self, classes: Tensor, counts: Tensor, means: Tensor, deviations: Sequence[Tensor]
    ) -> Tensor:
        """Merge the `counts`, `means` and `deviations` of new samples into those of `classes`.

        A class's scatter is dᵀ d for its `deviations` d. Return the rows that the differences
        between the old and the new means add to the shared scatter.
        """
        self.grow_to(int(classes.max()) + 1 if len(classes) else 0)
        old_counts = self.counts[classes]
        total_counts = self.counts[classes] + counts
        mean_differences = means - self.means[classes]
        correction_rows = mean_differences * (old_counts * counts / total_counts).sqrt()[:, None]
        self.means[classes] += mean_differences * (counts / total_counts)[:, None]
        self.counts[classes] = total_counts
        if self.all_axes:  # n samples span n - 1 axes
            rank = min(int(self.counts.max()) - 1, means.shape[1])
            self.axes = pad_to(self.axes, [len(self.counts), rank])
        for i, label in enumerate(classes.tolist() if self.axes.shape[1] else []):
            rows = torch.cat(
                [self.axes[label] * old_counts[i].sqrt(), deviations[i], correction_rows[i, None]]
            )
            axes = compute_principal_axes(rows, self.axes.shape[1])
            self.axes[label] = axes / total_counts[i].sqrt()
        return correction_rows[old_counts > 0]

    def _update_scatter(self, rows: Tensor) -> None:
        """Add `rows.T @ rows` to the shared scatter."""
        if not self.shared:
            return
        if len(self.scatter_factor) + len(rows) > rows.shape[1] // 4:
            self.scatter_factor = self.scatter.addmm_(rows.T, rows)
            return
        # Rotated onto their principal axes, the rows reveal only what the scatter does.
        rows = torch.cat([self.scatter_factor, rows])
        eigenvalues, eigenvectors = torch.linalg.eigh(rows @ rows.T)
        self.scatter_factor = (
            eigenvectors[:, eigenvalues > torch.finfo(rows.dtype).eps * eigenvalues[-1:]].T @ rows
        )


def solve_ridge(counts: Tensor, means: Tensor, scatter_factor: Tensor, penalty: float) -> Tensor:
    """Return the ridge weights [F, C] for these members of a `ClassStatistics`."""
    if len(scatter_factor) == scatter_factor.shape[1]:
        sums = counts[:, None] * means
        return _solve_regularized(scatter_factor.addmm(means.T, sums), sums.T, penalty)
    # Solve the dual form, on rows with the same Gram matrix and class sums as the samples.
    sqrt_counts = counts.sqrt().diag()
    rows = torch.cat([scatter_factor, sqrt_counts @ means])
    targets = torch.cat([sqrt_counts.new_zeros(len(scatter_factor), len(counts)), sqrt_counts])
    return rows.T @ _solve_regularized(rows @ rows.T, targets, penalty)


def _solve_regularized(gram: Tensor, targets: Tensor, penalty: float) -> Tensor:
    """Solve (`gram` + `penalty` I) x = `targets`, modifying `gram` in place.

    A `penalty` below the rounding error of `gram` is increased.
    """
    min_penalty = 100 * torch.finfo(gram.dtype).eps * gram.trace().item()
    gram.diagonal().add_(max(penalty, min_penalty))
    return torch.cholesky_solve(targets, torch.linalg.cholesky(gram))


def compute_principal_axes(rows: Tensor, count: int) -> Tensor:
    """Return the top `count` right singular vectors of `rows`, scaled by their singular values."""
    if len(rows) <= rows.shape[1]:
        return torch.linalg.eigh(rows @ rows.T).eigenvectors[:, -count:].flip(1).T @ rows
    eigenvalues, eigenvectors = torch.linalg.eigh(rows.T @ rows)
    axes = (eigenvectors * eigenvalues.clamp(min=0).sqrt()).flip(1).T[:count]
    return torch.cat([axes, axes.new_zeros(count - len(axes), axes.shape[1])])

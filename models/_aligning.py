"""The base of methods that retrain the head on features sampled from per-class Gaussians."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from backbone.network import HeadNetwork
from backbone.statistics import ClassStatistics
from utils.engine.learner import GradientLearner
from utils.engine.loader import Batch
from utils.engine.settings.schedule import list_cosine_rates


class AligningLearner(GradientLearner):
    """Keeps each class's mean and covariance, and aligns the network's head `fc` with them."""

    extendable = True
    jitter: ClassVar[float] = 1e-4
    """The variance added to the diagonal of each covariance."""
    _network: HeadNetwork[Any]

    def __init__(self, args: Mapping[str, Any]) -> None:
        super().__init__(args)
        width = self._network.backbone.width
        self.statistics = ClassStatistics(width, 0, self._device, rank=None, shared=False)

    def train_task(self) -> None:
        """Train on the new classes. Extra images of known classes only update the statistics."""
        data, labels = self.task_images()
        is_new = labels >= self.new_classes.start
        if is_new.any():
            self.fit(self.loss, self.task_loader((data[is_new], labels[is_new])))

    def compute_alignment_loss(self, batch: Batch) -> Tensor:
        """Return the cross-entropy over all seen classes. `batch.images` holds features."""
        logits = self.logit_scale * self._network.fc(batch.images)
        return F.cross_entropy(logits[:, : self._total_classes], batch.labels)

    def get_scaled_class_means(self) -> Tensor:
        """Return the class means, scaled down by up to 10% with their task's age, as in SLCA."""
        scales = 0.9 + 0.1 * (self.get_class_to_task() + 1) / (self._cur_task + 1)
        return self.statistics.cast_features(scales)[:, None] * self.statistics.means[: len(scales)]

    def get_class_to_task(self) -> Tensor:
        """Return the task index of each seen class."""
        task_sizes = torch.tensor(self.get_task_sizes())
        return torch.repeat_interleave(task_sizes).to(self._device)

    def align_head(
        self, means: Tensor, epoch_count: int, learning_rate: float, samples_per_class: int = 256
    ) -> None:
        """Retrain the head on features sampled around `means`, except in the first task.

        Each epoch samples `samples_per_class` features per class, which is also the batch size.
        """
        axes = self.statistics.unbiased_axes[: len(means)]
        generator = torch.Generator(means.device).manual_seed(int(self._rng.integers(2**63)))
        learning_rates = list_cosine_rates(learning_rate, epoch_count if self._cur_task else 0)
        batches = (
            self._sample_batches(means, axes, samples_per_class, generator) for _ in learning_rates
        )
        self.fit_replicated(
            self.compute_alignment_loss,
            zip(learning_rates, batches, strict=True),
            self._network.fc,
            self.settings.weight_decay,
        )

    def _sample_batches(
        self, means: Tensor, axes: Tensor, samples_per_class: int, generator: torch.Generator
    ) -> Iterator[Batch]:
        """Return one epoch of shuffled batches from the Gaussians with `means` and `axes`."""

        def sample_noise(width: int) -> Tensor:
            return torch.randn(
                len(means), samples_per_class, width, generator=generator, device=means.device
            )

        features = sample_noise(means.shape[1]).mul_(self.jitter**0.5).add_(means[:, None])
        features.baddbmm_(sample_noise(axes.shape[1]), axes)
        features = features.flatten(0, 1).to(self._device)
        order = torch.randperm(len(features), generator=generator, device=means.device)
        return (
            Batch(features[indices], indices // samples_per_class)
            for indices in order.to(self._device).split(samples_per_class)
        )

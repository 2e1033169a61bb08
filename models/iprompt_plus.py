"""I-Prompt+, which is this project's extension and not the paper's method.

Each task trains new rows of I-Prompt's pools, with an anchor penalty on the change to earlier
images' tokens. The classifier is solved from class statistics that are compensated for feature
drift, and its bias corrects for the uncertainty of each mean. docs/iprompt-plus.md has the
equations.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from backbone.drift import estimate_drift_error, fit_drift_map
from backbone.heads import compute_class_means
from backbone.statistics import ClassStatistics
from backbone.task_rows import get_extended_pool_size, get_task_capacity, pad_to
from backbone.vit_iprompt_plus import IPromptPlusNet
from backbone.vit_weights import load_vit
from models.iprompt import PoolSettings
from utils.engine.learner import GradientLearner
from utils.engine.loader import Batch, LabeledImages
from utils.engine.settings import Layers, Schedule
from utils.engine.training.inference import run_inference_with_mean

TARGET_SAMPLE_COUNT = 4000
"""The target number of training samples per task, subject to the limits on the epochs."""
Fraction = Annotated[float, Field(gt=0, le=1)]


class Settings(PoolSettings):
    size: PositiveInt = 1000
    rows: PositiveInt = 10
    """The number of pool rows per task, if `size` allows it."""
    prompt_layers: Layers | None = None  # type: ignore[assignment]
    batch_size: PositiveInt = 32
    init_lr: PositiveFloat = 0.007
    tuned_epoch: NonNegativeInt = 10
    """The maximum number of epochs. With 0, the head is solved on the frozen ViT."""
    min_epochs: PositiveInt = 2
    token_shares: tuple[Fraction, Fraction] = Field(default=(0.75, 0.7), strict=False)
    """The fraction of image tokens that training keeps, in a small and in a large task."""
    anchor: NonNegativeFloat = 0.2
    large_factors: tuple[Fraction, Fraction] = Field(default=(3 / 7, 0.1), strict=False)
    """The factors on `init_lr` and `anchor` in a large task, which has more steps and samples."""
    feature_depths: PositiveInt = 3
    unit_features: bool = True
    drift_images: PositiveInt = 500
    drift_prior: PositiveFloat = 300.0
    """The weight, in samples, of the prior that new prompts only translate the features."""
    doubt: NonNegativeFloat = 0.5
    shrinkage: PositiveFloat = 0.2
    """The value added to the covariance's diagonal, as a multiple of the mean variance."""
    class_rank: NonNegativeInt = 16
    class_share: NonNegativeFloat = 0.03

    @property
    def pool_row_count(self) -> int:
        """The number of rows in each pool during the last task."""
        return min(max(self.size, self.nb_tasks), self.rows * self.nb_tasks)

    def get_allocated_rows(self, task_index: int) -> int:
        """Return the number of pool rows that exist during task `task_index`."""
        return get_task_capacity(task_index, self.nb_tasks) * self.pool_row_count // self.nb_tasks

    def grown(self) -> dict[str, Any]:
        return {"size": get_extended_pool_size(self.pool_row_count, self.nb_tasks)}

    def get_epoch_count(self, image_count: int) -> int:
        """Return the number of epochs for a task with `image_count` images."""
        target_epochs = round(TARGET_SAMPLE_COUNT / max(1, image_count))
        return min(self.tuned_epoch, max(self.min_epochs, target_epochs))

    def is_large_task(self, image_count: int) -> bool:
        """Return whether `min_epochs` over `image_count` images exceed the target sample count."""
        return image_count * self.min_epochs > TARGET_SAMPLE_COUNT

    def get_token_keep_ratio(self, image_count: int) -> float:
        """Return the fraction of image tokens to keep in a task with `image_count` images."""
        return self.token_shares[self.is_large_task(image_count)]

    def scale_for_task(self, image_count: int) -> Self:
        """Return a copy with `init_lr`, `anchor` and `tuned_epoch` set for `image_count` images."""
        learning_rate_factor, anchor_factor = (
            self.large_factors if self.is_large_task(image_count) else (1, 1)
        )
        overrides = {
            "init_lr": learning_rate_factor * self.init_lr,
            "anchor": anchor_factor * self.anchor,
            "tuned_epoch": self.get_epoch_count(image_count),
        }
        return self.model_copy(update=overrides)


class Learner(GradientLearner):
    title = "I-Prompt+"
    has_static_step = True
    masks_logits = False  # a task of one class needs no gradient step
    extendable = takes_known_classes = True
    logit_scale = 0.15
    settings: Settings
    _network: IPromptPlusNet

    def __init__(self, args: Mapping[str, Any]) -> None:
        super().__init__(args)
        _, rank, feature_count = self._network.gaussian.curvature.shape
        self.statistics = ClassStatistics(feature_count, 0, self._device, rank)
        self.mean_drift_variances = torch.zeros_like(self.statistics.counts)
        """The variance that drift has added to each class mean, relative to one sample's."""

    @classmethod
    def build_network(cls, settings: Settings) -> IPromptPlusNet:
        vit = load_vit(settings)
        layers = settings.prompt_layers or range(len(vit.blocks))
        size = settings.get_allocated_rows(0)
        return IPromptPlusNet(
            vit,
            settings.nb_classes,
            layers,
            size,
            settings.length,
            settings.feature_depths,
            settings.unit_features,
            settings.class_rank,
        )

    def grow(self) -> None:
        self._network.grow_pools(self.settings.get_allocated_rows(self._cur_task))

    def train_task(self) -> None:
        data, labels = self.task_images()
        sample_indices = self.sample_drift_indices(labels)
        before, moments = self.extract_features_and_key_moments(
            (data[sample_indices], labels[sample_indices])
        )
        should_train = len(set(labels)) > 1 and self.settings.tuned_epoch > 0
        if should_train:
            self.train_prompts(before, labels[sample_indices], labels)
        self._network.moments += len(labels) * moments
        features, feature_labels = self.task_features()
        if should_train and self._known_classes:
            self.compensate_drift(before, features[sample_indices], feature_labels[sample_indices])
        self.solve_head(features, feature_labels)

    def sample_drift_indices(self, labels: np.ndarray[Any, Any]) -> list[int]:
        """Return the indices of a class-balanced sample of about `drift_images` of `labels`."""
        classes = np.unique(labels)
        samples_per_class = max(2, self.settings.drift_images // len(classes))
        class_indices = (
            self._rng.permutation(np.flatnonzero(labels == label)) for label in classes
        )
        return np.concatenate([indices[:samples_per_class] for indices in class_indices]).tolist()

    def extract_features_and_key_moments(self, images: LabeledImages) -> tuple[Tensor, Tensor]:
        """Return the features of `images`, and the keys' second moment in each prompted block."""
        extract = self._network.extract_features_and_key_moments
        return run_inference_with_mean(
            lambda batch: extract(batch.images), self.create_eval_loader(images)
        )

    def train_prompts(self, sample_features: Tensor, sample_labels: Any, labels: Any) -> None:
        """Train the task's pool rows, with the head initialized to the sample's class means."""
        settings = self.settings
        network = self._network
        sample_labels = torch.from_numpy(sample_labels).to(self._device)
        cls_features = sample_features[:, : network.backbone.width]
        means = F.normalize(compute_class_means(cls_features, sample_labels))
        head_rows = network.fc.weight().index_put((sample_labels.unique(),), means)
        network.fc.weight.open(slice(None), head_rows)
        counts = np.bincount(labels, minlength=settings.nb_classes)
        network.task_counts.copy_(torch.from_numpy(counts))
        network.token_share = settings.get_token_keep_ratio(len(labels))
        network.anchor = settings.scale_for_task(len(labels)).anchor
        network.init_task_rows(self.get_task_row_slice(settings.pool_row_count))
        # Random crops help only with many epochs. The other images get the test transform.
        augmented_fraction = np.clip((settings.get_epoch_count(len(labels)) - 3) / 12, 0, 0.5)
        # The loss corrects for the class sizes, so the loader must not balance them.
        self.fit(self.loss, self.task_loader(augmented=augmented_fraction, balance=False))

    def loss(self, batch: Batch) -> Tensor:
        network = self._network
        counts = self._network.task_counts
        scale = (5 * counts.count_nonzero().sqrt()).clamp(max=16)
        logits = scale * network(batch.images)["logits"] + counts.log()
        rows = self.get_task_row_slice(self.settings.pool_row_count)
        penalty = network.compute_anchor_penalty(rows) / counts.sum()
        return F.cross_entropy(logits, batch.labels) + network.anchor * penalty

    def compensate_drift(self, before: Tensor, after: Tensor, labels: Tensor) -> None:
        """Map the statistics by the drift from `before` to `after`, and accumulate its error."""
        settings = self.settings
        statistics = self.statistics
        before = statistics.cast_features(before)
        after = statistics.cast_features(after)
        statistics.move(*fit_drift_map(before, after, settings.drift_prior))
        error = estimate_drift_error(before, after, labels.to(before.device), settings.drift_prior)
        self.mean_drift_variances = pad_to(self.mean_drift_variances, statistics.counts.shape)
        self.mean_drift_variances[statistics.counts > 0] += (
            settings.doubt * error / statistics.compute_covariance().trace()
        )

    def solve_head(self, features: Tensor, labels: Tensor) -> None:
        """Add `features` and `labels` to the statistics, and solve the Gaussian head from them."""
        settings = self.settings
        statistics = self.statistics
        statistics.grow_to(self._total_classes)
        self.mean_drift_variances = pad_to(self.mean_drift_variances, statistics.counts.shape)
        previous_counts = statistics.counts.clone()
        statistics.add(features, labels)
        counts = statistics.counts.clamp(min=1)
        self.mean_drift_variances *= (previous_counts / counts) ** 2
        # With few samples in many dimensions, the head would be overconfident.
        shrinkage = max(settings.shrinkage, features.shape[1] / statistics.counts.sum().item())
        self._network.gaussian.solve(
            statistics, shrinkage, settings.class_share, self.mean_drift_variances
        )

    def learning_rates(self) -> dict[Any, float]:
        network = self._network
        learning_rate = self.settings.scale_for_task(int(network.task_counts.sum())).init_lr
        key_rates = {pool.keys: 0.4 * learning_rate for pool in network.pools.values()}
        return {network.fc: learning_rate / 7} | key_rates

    def schedule(self, task: int, image_count: int) -> Schedule:
        settings = self.settings.scale_for_task(image_count)
        return replace(settings.schedule(task), smooth=settings.scheduler == "cosine")

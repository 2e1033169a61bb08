"""FeCAM (Goswami et al., NeurIPS 2023): the nearest class mean by Mahalanobis distance.

Shapes: B images, F features, C classes, R axes of a class's covariance.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat
from torch import Tensor

from backbone.adapter import create_adapters
from backbone.heads import ScaledCosineHead
from backbone.imbalance import blend_class_axes, is_imbalanced
from backbone.statistics import ClassStatistics
from backbone.vit_classifier import Classifier
from backbone.vit_weights import load_vit
from models import aper_adapter
from models._first_task import FirstTaskLearner
from utils.engine.loader import Batch


class Settings(aper_adapter.Settings):
    alpha: PositiveFloat = 100.0
    """The shrinkage added to the diagonal of each covariance."""


def compute_distances(features: Tensor, means: Tensor, axes: Tensor, alpha: float) -> Tensor:
    """Return the squared Mahalanobis distances [B, C] of `features` to `means`, both normalized.

    For a difference x, the distance is xᵀ pinv(corrcoef(S)) x, where S = axesᵀ axes + alpha I. With
    H the centering matrix and L the row norms of S H, corrcoef(S) is L⁻¹ S H S L⁻¹. The distance is
    therefore |H S⁻¹ L x|², after projecting the null vector L S⁻¹ 1 out of x. The axes are
    orthogonal, so S⁻¹ needs no solver and no [F, F] matrix.
    """
    eigenvalues = axes.square().sum(2, keepdim=True)

    def apply_inverse(x: Tensor) -> Tensor:
        return (x - (x @ axes.mT / (alpha + eigenvalues.mT)) @ axes) / alpha

    row_square_sums = alpha**2 + (2 * alpha + eigenvalues).mT @ axes.square()
    row_sums = alpha + axes.sum(2, keepdim=True).mT @ axes
    row_norms = (row_square_sums - row_sums.square() / axes.shape[2]).sqrt()  # [C, 1, F]
    null_vector = F.normalize(row_norms * apply_inverse(torch.ones_like(row_norms)), dim=2)
    x = F.normalize(features) - F.normalize(means)[:, None]  # [C, B, F]
    whitened = apply_inverse(row_norms * (x - x @ null_vector.mT * null_vector))
    return (whitened - whitened.mean(2, keepdim=True)).square().sum(2).T


class Learner(FirstTaskLearner):
    title = "FeCAM"
    has_static_step = True
    logit_scale = 15.0
    settings: Settings

    def __init__(self, args: Mapping[str, Any]) -> None:
        super().__init__(args)
        width = self._network.backbone.width
        self.statistics = ClassStatistics(width, 0, self._device, rank=None, shared=False)
        self.blended_axes: Tensor | None = None
        """Replaces the classes' own axes under `balance`, if the classes differ in size."""

    @classmethod
    def build_network(cls, settings: Settings) -> Classifier[ScaledCosineHead]:
        vit = load_vit(settings)
        tuners = create_adapters(vit, settings.ffn_num)
        return Classifier(vit, ScaledCosineHead(vit.width, settings.nb_classes), tuners)

    def update_classifier(self, features: Tensor, labels: Tensor) -> None:
        self.statistics.grow_to(self._total_classes)
        self.statistics.add(features, labels)
        should_blend = self.settings.resolved_balance and is_imbalanced(self.statistics)
        self.blended_axes = blend_class_axes(self.statistics) if should_blend else None

    def logits(self, batch: Batch) -> Tensor:
        statistics = self.statistics
        class_count = self._total_classes
        features = statistics.cast_features(self.frozen_features(batch))
        axes = statistics.unbiased_axes if self.blended_axes is None else self.blended_axes
        gaussians = statistics.means[:class_count], axes[:class_count]
        return -compute_distances(features, *gaussians, self.settings.alpha).to(self._device)

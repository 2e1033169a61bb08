"""RanPAC: first-task adaptation, then a ridge head on random features for all tasks."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor

from backbone.adapter import create_adapters
from backbone.imbalance import is_imbalanced, solve_balanced_ridge
from backbone.ridge import select_ridge_penalty
from backbone.statistics import ClassStatistics
from backbone.tuners import Tuners
from backbone.vit_aper import PromptTokens
from backbone.vit_ranpac import RanPACNet
from backbone.vit_weights import load_vit
from models import aper_adapter
from models._first_task import FirstTaskLearner
from utils.engine.loader import Batch

VPT_LENGTH = 5
"""Number of prompt tokens in each block if `tuner` is "vpt"."""


class Settings(aper_adapter.Settings):
    tuner: Literal["adapter", "vpt"] = "adapter"
    """The modules that the first task trains. The authors use deep VPT on Stanford Cars."""
    use_RP: bool = True
    """Whether to apply the random projection. If false, the ridge head uses the ViT's features."""
    M: PositiveInt = 10000
    """Number of random features."""


class Learner(FirstTaskLearner):
    title = "RanPAC"
    has_static_step = True
    logit_scale = 15.0
    toy_settings = {"M": 200}
    settings: Settings
    _network: RanPACNet

    def __init__(self, args: Mapping[str, Any]) -> None:
        super().__init__(args)
        feature_count = len(self._network.ridge)
        self.statistics = ClassStatistics(feature_count, 0, self._device, dtype=torch.float64)

    @classmethod
    def build_network(cls, settings: Settings) -> RanPACNet:
        vit = load_vit(settings)
        if settings.tuner == "vpt":
            tuners = Tuners({i: PromptTokens(vit, VPT_LENGTH) for i in range(len(vit.blocks))})
        else:
            tuners = create_adapters(vit, settings.ffn_num)
        return RanPACNet(vit, settings.nb_classes, tuners, settings.M if settings.use_RP else None)

    def update_classifier(self, features: Tensor, labels: Tensor) -> None:
        network = self._network
        statistics = self.statistics
        h = statistics.cast_features(network.project_features(features))
        statistics.grow_to(self._total_classes)
        statistics.add(h, labels)
        if self.settings.resolved_balance and is_imbalanced(statistics):
            weight = solve_balanced_ridge(statistics)
        else:
            y = statistics.cast_features(F.one_hot(labels, self._total_classes))
            weight = statistics.ridge(select_ridge_penalty(h, y))
        network.ridge = weight.float().to(self._device).contiguous()

    def logits(self, batch: Batch) -> Tensor:
        return self._network.compute_ridge_logits(self.frozen_features(batch))

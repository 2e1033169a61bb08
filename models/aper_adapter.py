"""APER: adapt to the first task, then classify by the class means of tuned and frozen features."""

from collections.abc import Mapping
from typing import Any

from pydantic import PositiveInt
from torch import Tensor

from backbone.adapter import create_adapters
from backbone.statistics import ClassStatistics
from backbone.vit_aper import APERNet
from backbone.vit_weights import load_vit
from models._first_task import FirstTaskLearner, FirstTaskSettings
from utils.engine.loader import Batch


class Settings(FirstTaskSettings):
    ffn_num: PositiveInt = 64
    """The bottleneck width of an adapter."""


class APER(FirstTaskLearner):
    """The base of the APER variants, which differ only in the parameters that they tune."""

    logit_scale = 25.0
    _network: APERNet

    def __init__(self, args: Mapping[str, Any]) -> None:
        super().__init__(args)
        class_count, feature_count = self._network.prototypes.weight.weight.shape
        self.statistics = ClassStatistics(feature_count, class_count, self._device, shared=False)

    def update_classifier(self, features: Tensor, labels: Tensor) -> None:
        self.statistics.add(features, labels)
        self._network.prototypes.weight.open(slice(None), self.statistics.means)

    def logits(self, batch: Batch) -> Tensor:
        return self._network.prototypes(self.frozen_features(batch))


class Learner(APER):
    title = "APER (adapter)"
    has_static_step = True
    settings: Settings

    @classmethod
    def build_network(cls, settings: Settings) -> APERNet:
        vit = load_vit(settings)
        return APERNet(vit, settings.nb_classes, create_adapters(vit, settings.ffn_num))

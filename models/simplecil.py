"""SimpleCIL (Zhou et al., IJCV 2024): no training; the head's rows are the frozen class means."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from backbone.heads import CosineHead
from backbone.statistics import ClassStatistics
from backbone.vit_classifier import Classifier
from backbone.vit_weights import load_vit
from utils.engine.learner import BaseLearner
from utils.engine.loader import Batch
from utils.engine.settings import LearnerSettings


class Learner(BaseLearner):
    title = "SimpleCIL"
    extendable = takes_known_classes = learns_domains = keeps_features = True
    logit_scale = 25.0
    _network: Classifier[CosineHead]

    def __init__(self, args: Mapping[str, Any]) -> None:
        super().__init__(args)
        width = self._network.backbone.width
        class_count = self.settings.nb_classes
        self.statistics = ClassStatistics(width, class_count, self._device, shared=False)

    @classmethod
    def build_network(cls, settings: LearnerSettings) -> Classifier[CosineHead]:
        vit = load_vit(settings)
        return Classifier(vit, CosineHead(vit.width, settings.nb_classes).requires_grad_(False))

    def train_task(self) -> None:
        self.statistics.add(*self.task_features())
        self._network.fc.weight.open(slice(None), self.statistics.means)

    def logits(self, batch: Batch) -> Tensor:
        return self._network.fc(self.frozen_features(batch))

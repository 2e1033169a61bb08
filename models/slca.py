"""SLCA (Zhang et al., ICCV 2023): fine-tuning at a low learning rate, then head alignment."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch.nn.functional as F
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor

from backbone.heads import LinearHead
from backbone.vit_classifier import Classifier
from models._aligning import AligningLearner
from models.finetune import FullFinetuneMixin
from utils.engine.loader import Batch
from utils.engine.settings import SteppedSettings


class Settings(SteppedSettings):
    lrate: PositiveFloat = 0.01
    bcb_lrscale: PositiveFloat = 0.01
    """The ViT's learning rate as a fraction of the head's."""
    ca_epochs: NonNegativeInt = 3
    ca_with_logit_norm: NonNegativeFloat = 0.1
    """The temperature of logit normalization during alignment. 0 disables it."""


class Learner(FullFinetuneMixin, AligningLearner):
    title = "SLCA"
    has_static_step = True
    head_init_std = 0.02
    takes_known_classes = True
    settings: Settings
    _network: Classifier[LinearHead]

    def __init__(self, args: Mapping[str, Any]) -> None:
        super().__init__(args)
        self.unaligned = deepcopy(self._network.fc)
        """The head from which each task starts. The aligned head is used only for evaluation."""

    def begin_task(self) -> None:
        self._network.fc.load_state_dict(self.unaligned.state_dict())
        self._network.fc.open(self.new_classes)

    def learning_rates(self) -> dict[Any, float]:
        return {self._network.backbone: self.settings.bcb_lrscale * self.settings.lrate}

    def end_task(self) -> None:
        self.unaligned.load_state_dict(self._network.fc.state_dict())
        self.statistics.add(*self.task_features())
        self.members = F.one_hot(self.get_class_to_task().unique(return_inverse=True)[1]).float()
        self.align_head(self.get_scaled_class_means(), self.settings.ca_epochs, self.settings.lrate)

    def compute_alignment_loss(self, batch: Batch) -> Tensor:
        """Return the cross-entropy of the logits divided by the mean of their per-task norms."""
        temperature = self.settings.ca_with_logit_norm
        if not temperature:
            return super().compute_alignment_loss(batch)
        logits = self._network.fc(batch.images)[:, : self._total_classes]
        mean_norms = (logits.square() @ self.members + 1e-14).sqrt().mean(1, keepdim=True)
        return F.cross_entropy(logits / (temperature * mean_norms), batch.labels)

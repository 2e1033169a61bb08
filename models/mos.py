"""MOS: each task's adapters are merged with the earlier tasks' mean, and the head is aligned."""

from copy import deepcopy
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from backbone.adapter import create_adapters
from backbone.heads import compute_class_means
from backbone.vit_mos import MOSNet
from backbone.vit_weights import load_vit
from models._aligning import AligningLearner
from utils.engine.loader import Batch
from utils.engine.ranks import all_gather_with_grad
from utils.engine.settings import TrainSettings

TEMPERATURE = 0.8


class Settings(TrainSettings):
    ffn_num: PositiveInt = 16
    adapter_momentum: float = Field(default=0.1, ge=0, le=1)
    """The interpolation weight of the earlier adapters' mean after each step."""
    reg: NonNegativeFloat = 0.1
    """The weight of the loss that separates features from each other and from old class means."""
    crct_epochs: NonNegativeInt = 30
    ca_lr: PositiveFloat = 0.005
    ensemble: bool = True
    """Whether to add the probabilities of the first prediction to those of the last."""


class Learner(AligningLearner):
    title = "MOS"
    has_static_step = True
    head_init_std = 0.02
    learns_domains = False
    settings: Settings
    _network: MOSNet

    @classmethod
    def build_network(cls, settings: Settings) -> MOSNet:
        vit = load_vit(settings)
        return MOSNet(
            vit, create_adapters(vit, settings.ffn_num), settings.nb_classes, settings.ensemble
        )

    def grow(self) -> None:
        if self._cur_task:
            task_adapters = self._network.adapters.requires_grad_(False)
            task_adapters.append(deepcopy(task_adapters[-1]).requires_grad_())

    def begin_task(self) -> None:
        self._network.class_to_task[self.new_classes] = self._cur_task
        self._network.fc.open(self.new_classes)
        earlier_parameters = (tuners.parameters() for tuners in self._network.adapters[:-1])
        self.centre = [
            torch.stack(values).mean(0) for values in zip(*earlier_parameters, strict=True)
        ]

    def learning_rates(self) -> dict[Any, float]:
        return {self._network.fc: 0.1 * self.settings.init_lr}

    def loss(self, batch: Batch) -> Tensor:
        outputs = self._network(batch.images)
        old_means = self.statistics.means[: self._known_classes].to(self._device)
        rows = torch.cat([old_means, all_gather_with_grad(outputs["features"], batch.size)])
        targets = torch.arange(len(rows), device=rows.device)
        orthogonality_loss = F.cross_entropy(rows @ rows.T / TEMPERATURE, targets)
        cross_entropy = self.masked_cross_entropy(outputs["logits"], batch.labels)
        return cross_entropy + self.settings.reg * orthogonality_loss

    def after_step(self) -> None:
        if self.centre:
            interpolate = get_ema_multi_avg_fn(1 - self.settings.adapter_momentum)
            interpolate([*self._network.adapters[-1].parameters()], self.centre, None)

    def end_task(self) -> None:
        settings = self.settings
        network = self._network
        self.centre = []
        features, labels = self.task_features()
        self.statistics.add(features, labels)
        if self._cur_task:
            first_adapters = network.adapters[0]
            features, _ = self.task_features(
                None, lambda batch: network.backbone(batch.images, first_adapters)
            )
        network.prototypes.weight.open(self.new_classes, compute_class_means(features, labels))
        means = self.statistics.means[: self._total_classes]
        self.align_head(
            means, settings.crct_epochs, settings.ca_lr, samples_per_class=5 * settings.batch_size
        )

    def logits(self, batch: Batch) -> Tensor:
        return self._network.compute_scores(batch.images, self._total_classes, batch.memo)

"""DER: each task freezes the ViT and trains a copy of it, on new images and exemplars."""

import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor

from backbone.task_rows import pad_to
from backbone.vit_branches import BranchedNet
from backbone.vit_weights import load_vit
from models import finetune
from utils.engine.learner import MemorySettings, RehearsalLearner
from utils.engine.loader import Batch


class Settings(finetune.Settings, MemorySettings):
    alpha_aux: NonNegativeFloat = 1.0
    """The weight of the new branch's auxiliary loss."""


class Learner(RehearsalLearner):
    title = "DER"
    has_static_step = True
    settings: Settings  # type: ignore[assignment]
    _network: BranchedNet

    @classmethod
    def build_network(cls, settings: Settings) -> BranchedNet:
        return BranchedNet(load_vit(settings, frozen=False), settings.nb_classes)

    def grow(self) -> None:
        if self._cur_task:
            self._network.add_branch()
            self.compile_if_enabled(self._network.earlier[-1])
            shape = self.settings.nb_classes, (self._cur_task + 1) * self._network.backbone.width
            self._network.fc.weight.grow_to(*shape)
            self.sums["class_means"] = pad_to(self.sums["class_means"], shape)

    def begin_task(self) -> None:
        for parameter in self._network.auxiliary.parameters():
            parameter.data.zero_()

    def loss(self, batch: Batch) -> Tensor:
        known_count = self._known_classes
        total_count = self._total_classes
        outputs = self._network(batch.images)
        auxiliary_labels = (batch.labels - known_count + 1).clamp(min=0)
        auxiliary_logits = outputs["auxiliary"][:, : total_count - known_count + 1]
        auxiliary_loss = F.cross_entropy(auxiliary_logits, auxiliary_labels)
        weight = self.settings.alpha_aux if known_count else 0.0
        cross_entropy = F.cross_entropy(outputs["logits"][:, :total_count], batch.labels)
        return cross_entropy + weight * auxiliary_loss

    def logits(self, batch: Batch) -> Tensor:
        return self._network(batch.images, batch.memo)["logits"]

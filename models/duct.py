"""DUCT (Zhou et al., CVPR 2025), in PILOT's class-incremental form.

Each task fine-tunes the pretrained ViT, and adds the scaled parameter difference to the merged ViT.
The new head rows are then retrained on the merged ViT, and the old rows are interpolated with rows
transported from the new classes.
"""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from backbone.heads import ScaledCosineHead, compute_class_means
from backbone.transport import compute_transport_plan
from backbone.vit_classifier import Classifier
from backbone.vit_weights import load_vit
from utils.engine.learner import GradientLearner
from utils.engine.settings import LrateSettings, Schedule
from utils.engine.training.inference import run_inference


class Settings(LrateSettings):
    epochs: PositiveInt = 10
    lrate: PositiveFloat = 0.1
    bcb_lr_scale: PositiveFloat = 0.01
    """The ViT's learning rate as a fraction of the head's."""
    merge_scalar: NonNegativeFloat = 0.25
    epc_re: NonNegativeInt = 5
    """The number of epochs for retraining the head."""
    head_merge_ratio: float = Field(default=0.25, ge=0, le=1)
    ot_reg: PositiveFloat = 0.02

    def create_warmup_schedule(self, epoch_count: int) -> Schedule:
        """Return a constant schedule whose first five epochs use a third of `lrate`."""
        learning_rates = [self.lrate / (3 if epoch < 5 else 1) for epoch in range(epoch_count)]
        return Schedule(self.optimizer, self.weight_decay, learning_rates)

    def schedule(self, task: int) -> Schedule:
        return self.create_warmup_schedule(self.epochs)


class Learner(GradientLearner):
    title = "DUCT"
    has_static_step = True
    learns_domains = False
    extendable = True
    settings: Settings
    _network: Classifier[ScaledCosineHead]

    def __init__(self, args: Mapping[str, Any]) -> None:
        super().__init__(args)
        self.means = torch.zeros_like(self._network.fc.weight.weight)
        """The mean feature of each class under the pretrained ViT."""

    @classmethod
    def build_network(cls, settings: Settings) -> Classifier[ScaledCosineHead]:
        vit = load_vit(settings, frozen=False)
        return Classifier(vit, ScaledCosineHead(vit.width, settings.nb_classes))

    def learning_rates(self) -> dict[Any, float]:
        peak_learning_rate = max(self.settings.schedule(self._cur_task).rates)
        return {self._network.backbone: self.settings.bcb_lr_scale * peak_learning_rate}

    def train_task(self) -> None:
        settings = self.settings
        vit = self._network.backbone
        fc = self._network.fc
        new_classes = self.new_classes
        merged = {name: weight.clone() for name, weight in vit.state_dict().items()}
        pretrained = load_vit(settings, frozen=False).to(self._device).state_dict()
        vit.load_state_dict(pretrained)
        self.means[new_classes] = compute_class_means(*self.task_features())
        fc.weight.open(new_classes, F.normalize(self.means[new_classes]))
        loader = self.task_loader()
        self.fit(self.loss, loader)

        merge_weight = settings.merge_scalar * self.compute_task_similarity()
        for name, weight in vit.state_dict().items():
            weight.copy_(merged[name] + merge_weight * (weight - pretrained[name]))
        head_schedule = settings.create_warmup_schedule(settings.epc_re)
        self.fit(self.compute_head_loss, loader, head_schedule, fc)

    def compute_task_similarity(self) -> Tensor:
        """Return the mean cosine between the pretrained and the tuned means of the new classes."""
        loader = self.task_loader(shuffle=False)
        features = run_inference(lambda batch: self._network.backbone(batch.images), loader)
        labels = torch.from_numpy(loader.labels).to(self._device)
        tuned_means = compute_class_means(features, labels)
        return F.cosine_similarity(tuned_means, self.means[self.new_classes]).mean()

    @torch.no_grad()
    def end_task(self) -> None:
        settings = self.settings
        rows = self._network.fc.weight.weight
        new_classes = self.new_classes
        for bounds in pairwise(accumulate(self.get_task_sizes()[:-1], initial=0)):
            old_classes = slice(*bounds)
            costs = torch.cdist(self.means[new_classes], self.means[old_classes])
            plan = compute_transport_plan(costs, settings.ot_reg)
            transported_rows = plan.T @ F.normalize(rows[new_classes])
            rows[old_classes] = F.normalize(rows[old_classes]).lerp(
                transported_rows, settings.head_merge_ratio
            )

"""FOSTER (Wang et al., ECCV 2022): boost the old network with a second, then compress the two."""

from copy import deepcopy
from functools import partial
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from backbone.heads import LinearHead
from backbone.vit_classifier import Classifier
from backbone.vit_foster import BoostedNet
from models.finetune import FullFinetuneMixin
from utils.engine.learner import RehearsalLearner, RehearsalSettings
from utils.engine.learner.rehearsal import compute_distillation_loss
from utils.engine.loader import Batch
from utils.engine.settings import OptimizerName, Schedule
from utils.engine.settings.schedule import list_cosine_rates


class Settings(RehearsalSettings):
    optimizer: OptimizerName = "sgd"
    init_epochs: PositiveInt = 20
    init_weight_decay: NonNegativeFloat = 5e-4
    boosting_epochs: PositiveInt = 20
    compression_epochs: PositiveInt = 20
    lr: PositiveFloat = 0.001
    weight_decay: NonNegativeFloat = 5e-4
    beta1: float = Field(default=0.96, ge=0, lt=1)
    """The effective-number parameter of the class weights in boosting. 0 gives equal weights."""
    beta2: float = Field(default=0.97, ge=0, lt=1)
    """The effective-number parameter of the class weights in compression."""
    lambda_okd: NonNegativeFloat = 1.0
    oofc: Literal["ft", "az"] = "ft"
    """Whether the new classes' weights on the old features are trained ("ft") or zero ("az")."""
    is_teacher_wa: bool = False
    is_student_wa: bool = False
    wa_value: PositiveFloat = 1.0
    keep_teacher: bool = True
    """Evaluate with the boosted network, as PILOT does, instead of the compressed one."""

    def schedule(self, task: int) -> Schedule:
        if task:
            return Schedule(
                self.optimizer, self.weight_decay, list_cosine_rates(self.lr, self.boosting_epochs)
            )
        learning_rates = list_cosine_rates(self.init_lr, self.init_epochs)
        return Schedule(self.optimizer, self.init_weight_decay, learning_rates)


def compute_class_weights(counts: Tensor, known_count: int, beta: float) -> Tensor:
    """Return weights inverse to each class's effective number of samples, with a mean of 1.

    `counts` is averaged over the first `known_count` classes and over the rest, because with its
    own count a very small class would dominate the predictions.
    """
    group_counts = torch.cat(
        [group.mean().expand_as(group) for group in counts.float().tensor_split([known_count])]
    )
    weights = (1 - beta) / (1 - beta**group_counts)
    return weights / weights.mean()


@torch.no_grad()
def align_weights(weight: Tensor, new_classes: slice, value: float) -> None:
    """Scale the rows `new_classes` of `weight` in place to the mean norm of the old rows.

    The factor is multiplied by `value` to the power of the ratio of old to new classes.
    """
    ratio = weight[: new_classes.start].norm(dim=1).mean() / weight[new_classes].norm(dim=1).mean()
    exponent = new_classes.start / (new_classes.stop - new_classes.start)
    weight[new_classes] *= ratio * value**exponent


class Learner(FullFinetuneMixin, RehearsalLearner):
    title = "FOSTER"
    has_static_step = True
    settings: Settings
    _network: Classifier[LinearHead]
    teacher: BoostedNet | None = None

    def grow(self) -> None:
        """Create the teacher's modules, whose values come from training or from a checkpoint."""
        if self._cur_task and self.settings.keep_teacher and not self.teacher:
            self.teacher = self.create_boosted_network().freeze()

    def create_boosted_network(self) -> BoostedNet:
        """Return a frozen copy of the network combined with a trainable copy of its ViT."""
        masked_classes = self.new_classes if self.settings.oofc == "az" else slice(0, 0)
        return BoostedNet(
            self.create_frozen_copy(), deepcopy(self._network.backbone), masked_classes
        )

    def train_task(self) -> None:
        settings = self.settings
        new_classes = self.new_classes
        loader = self.task_loader()
        if self._cur_task == 0:
            return self.fit(self.loss, loader)
        counts = torch.from_numpy(np.bincount(loader.labels)).to(self._device)
        boosted = self.create_boosted_network()
        self.compile_if_enabled(boosted)
        weights = compute_class_weights(counts, new_classes.start, settings.beta1)
        loss = partial(self.compute_boosting_loss, boosted, weights)
        self.fit(loss, loader, network=boosted)
        if settings.is_teacher_wa:
            align_weights(boosted.weight, new_classes, settings.wa_value)
        boosted.freeze()
        self.teacher = boosted if settings.keep_teacher else None

        weights = compute_class_weights(counts, new_classes.start, settings.beta2)
        loss = partial(self.compute_compression_loss, boosted, weights)
        learning_rates = list_cosine_rates(settings.lr, settings.compression_epochs)
        self.fit(loss, loader, Schedule(settings.optimizer, 0.0, learning_rates))
        if settings.is_student_wa:
            align_weights(self._network.fc.weight.weight, new_classes, settings.wa_value)

    def logits(self, batch: Batch) -> Tensor:
        return (self.teacher or self._network)(batch.images)["logits"]

    def compute_eval_scores(self, batch: Batch) -> dict[str, Tensor]:
        scores, outputs = self.compute_scores_and_outputs(batch)
        return scores | {"Compressed": outputs["logits"]} if self.settings.keep_teacher else scores

    def compute_boosting_loss(self, boosted: BoostedNet, weights: Tensor, batch: Batch) -> Tensor:
        """Return the sum of the logit alignment, feature enhancement and distillation losses."""
        settings = self.settings
        known_count = self._known_classes
        total_count = self._total_classes
        outputs = boosted(batch.images)
        alignment = F.cross_entropy(outputs["logits"][:, :total_count] / weights, batch.labels)
        enhancement = F.cross_entropy(outputs["auxiliary"][:, :total_count], batch.labels)
        distillation = compute_distillation_loss(
            outputs["logits"][:, :known_count], outputs["old_logits"][:, :known_count], settings.T
        )
        return alignment + enhancement + settings.lambda_okd * distillation

    def compute_compression_loss(
        self, boosted: BoostedNet, weights: Tensor, batch: Batch
    ) -> Tensor:
        """Return the loss of distilling `boosted` into the network, with class `weights`."""
        teacher_logits, student_logits = (
            network(batch.images)["logits"][:, : self._total_classes]
            for network in (boosted, self._network)
        )
        return compute_distillation_loss(student_logits, teacher_logits, self.settings.T, weights)

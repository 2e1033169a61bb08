"""DGR (He, CVPR 2024): rehearsal with the head's gradient reweighted per class.

Shapes: B images, C seen classes, D the width.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, create_model
from torch import Tensor

from backbone.heads import LinearHead
from backbone.vit_classifier import Classifier
from models.finetune import FullFinetuneMixin
from utils.engine.learner import RehearsalLearner, RehearsalSettings
from utils.engine.learner.rehearsal import compute_distillation_loss
from utils.engine.loader import Batch
from utils.engine.settings import OptimizerName, Schedule
from utils.engine.settings.schedule import list_cosine_rates

EPSILON = 1e-12


class Settings(RehearsalSettings):
    optimizer: OptimizerName = "sgd"
    init_epoch: PositiveInt = 20
    init_weight_decay: NonNegativeFloat = 5e-4
    epochs: PositiveInt = 20
    lrate: PositiveFloat = 0.001
    weight_decay: NonNegativeFloat = 5e-4
    gammar_r: NonNegativeFloat = 1.0
    """The rate at which the new classes' gradients are damped as the old-class fraction grows."""

    def schedule(self, task: int) -> Schedule:
        if task:
            return Schedule(
                self.optimizer, self.weight_decay, list_cosine_rates(self.lrate, self.epochs)
            )
        learning_rates = list_cosine_rates(self.init_lr, self.init_epoch)
        return Schedule(self.optimizer, self.init_weight_decay, learning_rates)


def compute_class_weights(totals: Tensor, known_count: int, damping: float) -> Tensor:
    """Return [C] weights inverse to `totals`, the accumulated gradient norm of each class.

    They are normalized separately for the first `known_count` classes and for the rest.
    """
    old = totals[:known_count]
    new = totals[known_count:]
    if not known_count:
        return new.min() / new
    ratio = new.mean() / old.mean()
    damped = ratio * np.exp(-damping * known_count / len(totals))
    return torch.cat([old.min() / old * ratio.clamp(max=1), new.min() / new * damped.clamp(max=1)])


class Learner(FullFinetuneMixin, RehearsalLearner):
    title = "DGR"
    has_static_step = True
    settings: Settings
    _network: Classifier[LinearHead]

    @classmethod
    @cache
    def get_settings_class(cls) -> Any:
        """Add the distillation weight "lambda", which as a Python keyword cannot be declared."""
        fields: dict[str, Any] = {"lambda": (NonNegativeFloat, 1.0)}
        return create_model("Settings", __base__=super().get_settings_class(), **fields)

    def begin_task(self) -> None:
        self._old_network = self.create_teacher()
        counts = torch.from_numpy(np.bincount(self.task_images()[1])).float().to(self._device)
        if self.settings.resolved_balance:  # the loader balances the new classes
            counts[self.new_classes] = counts[self.new_classes].mean()
        self.log_prior = counts.log()
        self.totals = torch.full_like(counts, EPSILON)

    def loss(self, batch: Batch) -> Tensor:
        """Return a loss whose gradient is unchanged for the ViT and reweighted for the head."""
        settings = self.settings
        known_count = self._known_classes
        total_count = self._total_classes
        fc = self._network.fc
        rows = torch.cat([fc.weight(), fc.bias()[:, None]], 1)[:total_count]
        features = F.pad(self._network.backbone(batch.images), (0, 1), value=1)
        logits = features @ rows.detach().T
        loss = F.cross_entropy(logits + self.log_prior, batch.labels)

        def compute_head_gradient(errors: Tensor) -> Tensor:
            return batch.all_reduce_mean(errors.T @ features / len(features)).detach()

        one_hot = batch.labels[:, None] == torch.arange(total_count, device=logits.device)
        head_gradient = compute_head_gradient(
            (logits + self.log_prior).softmax(1) - one_hot.float()
        )
        self.totals += head_gradient[:, :-1].norm(dim=1)
        head_gradient *= compute_class_weights(self.totals, known_count, settings.gammar_r)[:, None]
        if self._old_network is not None:
            old_logits = logits[:, :known_count]
            teacher_logits = self._old_network(batch.images)["logits"][:, :known_count]
            weight = getattr(settings, "lambda") * known_count / (total_count - known_count)
            loss = loss + weight * compute_distillation_loss(old_logits, teacher_logits, settings.T)
            distillation_gradient = compute_head_gradient(
                (old_logits / settings.T).softmax(1) - (teacher_logits / settings.T).softmax(1)
            )
            # At a task's first step the teacher equals the network, so this is rounding error.
            if batch.epoch or batch.step:
                head_gradient[:known_count] += (
                    distillation_gradient
                    * head_gradient[:, :-1].norm()
                    / (distillation_gradient[:, :-1].norm() + EPSILON)
                )
        return loss + ((rows - rows.detach()) * head_gradient).sum()

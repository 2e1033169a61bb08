"""Coil (Zhou et al., ACM MM 2021): rehearsal, with optimal transport of the head's rows.

Shapes: C classes, D the width.
"""

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from backbone.heads import ScaledCosineHead, compute_class_means
from backbone.transport import compute_transport_plan
from backbone.vit_classifier import Classifier
from backbone.vit_weights import load_vit
from utils.engine.learner import RehearsalLearner, RehearsalSettings
from utils.engine.learner.rehearsal import compute_distillation_loss
from utils.engine.loader import Batch
from utils.engine.settings import SteppedSettings

STEPS_PER_PLAN = 30
"""The number of training steps between updates of the transport plan."""


class Settings(SteppedSettings, RehearsalSettings):
    sinkhorn: PositiveFloat = 0.464
    """The entropic regularization of the transport plan."""
    norm_term: PositiveFloat = 3.0
    """The order p of the norm that measures distances between class means."""
    reg_term: NonNegativeFloat = 0.001
    """The weight of distilling the old classes into rows transported from the new classes."""


class Learner(RehearsalLearner):
    title = "Coil"
    settings: Settings
    _network: Classifier[ScaledCosineHead]

    @classmethod
    def build_network(cls, settings: Settings) -> Classifier[ScaledCosineHead]:
        vit = load_vit(settings, frozen=False)
        return Classifier(vit, ScaledCosineHead(vit.width, settings.nb_classes))

    def begin_task(self) -> None:
        fc = self._network.fc
        old_classes = slice(0, self._known_classes)
        new_classes = self.new_classes
        self._old_network = self.create_teacher()
        if not self._cur_task:
            return fc.init_random_rows(new_classes)
        features, labels = self.task_features()
        self.means = compute_class_means(F.normalize(features), labels)
        """[C, D] running class means, updated with the features of each training step."""
        rows = self.transport_rows(old_classes, new_classes)
        old_norms = fc.weight.weight[old_classes].detach().norm(dim=1)
        fc.weight.open(new_classes, rows * old_norms.mean() / rows.norm(dim=1).mean())
        fc.weight.commit_rows()  # the old rows are trainable too
        self.transported_weights = F.normalize(rows)

    @torch.no_grad()
    def transport_rows(self, source: slice, target: slice) -> Tensor:
        """Return head rows for the `target` classes, transported from the `source` classes."""
        means = F.normalize(self.means)
        settings = self.settings
        costs = torch.cdist(means[source], means[target], settings.norm_term)
        plan = compute_transport_plan(costs, settings.sinkhorn)
        return plan.T @ F.normalize(self._network.fc.weight()[source])

    def loss(self, batch: Batch) -> Tensor:
        settings = self.settings
        known_count = self._known_classes
        outputs = self._network(batch.images)
        logits = outputs["logits"][:, : self._total_classes]
        features = F.normalize(outputs["features"])
        cross_entropy = F.cross_entropy(logits, batch.labels)
        if self._old_network is None:
            return cross_entropy
        teacher_logits = self._old_network(batch.images)["logits"][:, :known_count]
        old_fraction = known_count / len(logits.T)
        distillation = compute_distillation_loss(
            logits[:, :known_count], teacher_logits, settings.T
        )
        loss = old_fraction * distillation + (1 - old_fraction) * cross_entropy
        self.update_class_means(features.detach(), batch)
        if batch.epoch == 0:
            return loss + 0.001 * compute_distillation_loss(
                logits[:, known_count:], features @ self.transported_weights.T, settings.T
            )
        if batch.step % STEPS_PER_PLAN == 0:
            self.transported_weights = F.normalize(
                self.transport_rows(self.new_classes, slice(0, known_count))
            )
        weight = settings.reg_term * (batch.epoch / settings.epochs) ** 2
        return loss + weight * compute_distillation_loss(
            features @ self.transported_weights.T, teacher_logits, settings.T
        )

    def update_class_means(self, features: Tensor, batch: Batch) -> None:
        """Update the class means with `features`, as a moving average over about 20 samples."""
        is_member = batch.labels == torch.arange(len(self.means), device=features.device)[:, None]
        sums = batch.size * batch.all_reduce_mean(is_member.float() @ features / len(features))
        counts = batch.size * batch.all_reduce_mean(is_member.float().mean(1, keepdim=True))
        self.means = (20 * self.means + sums) / (20 + counts)

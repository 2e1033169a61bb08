"""iCaRL (Rebuffi et al., CVPR 2017): exemplar rehearsal, and distillation of the last network."""

import torch.nn.functional as F
from torch import Tensor

from backbone.heads import LinearHead
from backbone.vit_classifier import Classifier
from models import finetune
from utils.engine.learner import RehearsalLearner, RehearsalSettings
from utils.engine.learner.rehearsal import compute_distillation_loss
from utils.engine.loader import Batch


class Settings(finetune.Settings, RehearsalSettings):
    pass


class Learner(finetune.FullFinetuneMixin, RehearsalLearner):
    title = "iCaRL"
    has_static_step = True
    settings: Settings
    _network: Classifier[LinearHead]

    def begin_task(self) -> None:
        self._old_network = self.create_teacher()

    def loss(self, batch: Batch) -> Tensor:
        known_count = self._known_classes
        logits = self._network(batch.images)["logits"]
        cross_entropy = F.cross_entropy(logits[:, : self._total_classes], batch.labels)
        if self._old_network is None:
            return cross_entropy
        teacher_logits = self._old_network(batch.images)["logits"]
        distillation = compute_distillation_loss(
            logits[:, :known_count], teacher_logits[:, :known_count], self.settings.T
        )
        return self.combine_losses(cross_entropy, distillation)

    def combine_losses(self, cross_entropy: Tensor, distillation: Tensor) -> Tensor:
        """Return the training loss from its two terms."""
        return cross_entropy + distillation

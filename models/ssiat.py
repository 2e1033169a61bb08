"""SSIAT (Tan et al., CVPR 2024): one set of adapters is trained on every task.

Old class means are shifted by the drift of the new images' features, and the head is then aligned.
"""

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from backbone.adapter import create_adapters
from backbone.heads import CosineHead
from backbone.task_rows import commit_all_rows
from backbone.vit_classifier import Classifier
from backbone.vit_weights import load_vit
from models._aligning import AligningLearner
from utils.engine.loader import Batch
from utils.engine.settings import Schedule, ScheduleSettings


class Settings(ScheduleSettings):
    init_epochs: PositiveInt = 20
    later_epochs: PositiveInt = 10
    ca_epochs: NonNegativeInt = 5
    ffn_num: PositiveInt = 64
    margin: NonNegativeFloat = 0.0
    """The margin subtracted from the target class's cosine in training."""
    drift_sigma: PositiveFloat = 4.0

    def schedule(self, task: int) -> Schedule:
        return self.create_schedule(self.init_lr, self.later_epochs if task else self.init_epochs)


def estimate_semantic_shift(means: Tensor, before: Tensor, after: Tensor, sigma: float) -> Tensor:
    """Return the drift `after - before`, averaged with a Gaussian kernel around each of `means`."""
    weights = (-torch.cdist(means, before).square() / (2 * sigma**2)).exp() + 1e-5
    return F.normalize(weights, p=1) @ (after - before)


class Learner(AligningLearner):
    title = "SSIAT"
    has_static_step = True
    takes_known_classes = True
    logit_scale = 20.0
    jitter = 1e-3
    settings: Settings
    _network: Classifier[CosineHead]

    @classmethod
    def build_network(cls, settings: Settings) -> Classifier[CosineHead]:
        vit = load_vit(settings)
        tuners = create_adapters(vit, settings.ffn_num)
        return Classifier(vit, CosineHead(vit.width, settings.nb_classes), tuners)

    def begin_task(self) -> None:
        rows = self._network.fc.weight
        unseen_classes = slice(self._known_classes, self._total_classes)
        rows.open(unseen_classes, 0.02 * torch.randn(rows.weight[unseen_classes].shape))
        rows.open(self.new_classes)

    def loss(self, batch: Batch) -> Tensor:
        cosines = self._network(batch.images)["logits"]
        one_hot = batch.labels[:, None] == torch.arange(cosines.shape[1], device=cosines.device)
        logits = self.logit_scale * (cosines - self.settings.margin * one_hot)
        return self.masked_cross_entropy(logits, batch.labels)

    def train_task(self) -> None:
        settings = self.settings
        statistics = self.statistics
        old_means = statistics.means[: self._known_classes]
        before = self.task_features()[0] if len(old_means) else None
        super().train_task()
        after, labels = self.task_features()
        if before is not None:
            old_means += estimate_semantic_shift(
                old_means, before.to(old_means), after.to(old_means), settings.drift_sigma
            )
        statistics.add(after, labels)
        commit_all_rows(self._network)
        self.align_head(self.get_scaled_class_means(), settings.ca_epochs, settings.init_lr)

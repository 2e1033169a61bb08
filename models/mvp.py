"""MVP, an online method: its losses separate the keys and upweight the ignored samples."""

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from backbone.vit_mvp import MVPNet
from backbone.vit_weights import load_vit
from models import dualprompt
from utils.engine.learner import QueryLearner
from utils.engine.loader import Batch
from utils.engine.ranks import batch_mean


class Settings(dualprompt.PromptSettings):
    length: PositiveInt = 20
    alpha: float = Field(default=0.5, ge=0, le=1)
    """The weight of the focal term in the loss."""
    gamma: NonNegativeFloat = 2.0
    margin: PositiveFloat = 0.5


def compute_key_loss(keys: Tensor, distances: Tensor, selection: Tensor, counts: Tensor) -> Tensor:
    """Return the contrastive loss that pulls selected `keys` to their queries and apart.

    A key's distances are divided by 1 + its selection count, so frequent keys change less.
    """
    temperatures = selection @ (1 + counts)  # [B]
    key_distances = selection @ (1 - F.normalize(keys) @ F.normalize(keys).T)  # [B, M]
    key_term = batch_mean((key_distances / temperatures[:, None]).exp().mean(1))
    query_term = batch_mean(((selection * distances).sum(1) / temperatures).exp())
    return -(key_term / (key_term + query_term) + 1e-6).log()


@torch.no_grad()
def compute_ignore_scores(features: Tensor, logits: Tensor, mask: Tensor, labels: Tensor) -> Tensor:
    """Return 1 - cos(sample gradient, batch gradient), both for the head row of each label."""
    one_hot = labels[:, None] == torch.arange(logits.shape[1], device=labels.device)
    errors = (logits.softmax(1) - one_hot.float()) * mask  # [B, C]
    batch_gradients = batch_mean(errors[:, :, None] * features[:, None])[labels]
    # Only the direction matters. A sample's own error is negative, even if it rounds to 0.
    return 1 - F.cosine_similarity(-features, batch_gradients)


class Learner(QueryLearner):
    title = "MVP"
    has_static_step = True
    runs_online = True
    settings: Settings
    _network: MVPNet

    @classmethod
    def build_network(cls, settings: Settings) -> MVPNet:
        vit = load_vit(settings)
        return MVPNet(vit, settings.nb_classes, settings.size, *settings.get_prefix_specs(vit))

    def begin_task(self) -> None:
        self._network.fc.open(self.new_classes)

    def loss(self, batch: Batch) -> Tensor:
        settings = self.settings
        network = self._network
        classes = self.new_classes
        outputs = network(batch.images)
        labels = batch.labels - classes.start
        features = outputs["features"]
        mask = outputs["mask"]
        # Adaptive feature scaling: shrinking a feature far from its class's row raises its loss.
        class_rows = network.fc.weight()[batch.labels]
        class_distances = 1 - F.cosine_similarity(class_rows, features).detach()
        scaled_logits = network.fc(features / (class_distances + settings.margin)[:, None]) * mask
        logits = self.mask_logits(scaled_logits, batch.labels)
        unscaled_logits = self.mask_logits(outputs["logits"], batch.labels)
        # The gradient-similarity focal loss.
        ignore_scores = compute_ignore_scores(features, unscaled_logits, mask[:, classes], labels)
        focal_weights = ignore_scores.clamp(min=0) ** settings.gamma
        sample_weights = 1 - settings.alpha + settings.alpha * focal_weights
        losses = sample_weights * F.cross_entropy(logits, labels, reduction="none")
        contrastive_loss = compute_key_loss(
            network.keys, outputs["distances"], outputs["selection"], network.counts
        )
        network.counts += (batch.size * batch_mean(outputs["selection"])).round()
        return losses.mean() + contrastive_loss

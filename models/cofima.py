"""CoFiMA (Marouf et al., ECCV 2024): SLCA, with the ViT averaged with the previous task's.

The average of each parameter is weighted by its Fisher information in the two tasks.
"""

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from models import slca
from utils.engine.training.compilation import force_eager_for_partial_batch

FISHER_RANGE = (1e-30, 1e-4)
"""The lower bound gives a parameter with no gradient in either task the unweighted average."""
LOSS_SCALE = 256.0
"""Prevents gradient underflow in fp16."""


class Settings(slca.Settings):
    fisher_weighting: bool = True
    wt_lambda: float = Field(default=0.4, ge=0, le=1)
    """The weight of the new parameters in the average."""


def merge_weights(
    old: Tensor, new: Tensor, old_fisher: Tensor, fisher: Tensor, ratio: float
) -> Tensor:
    """Return the Fisher-weighted average of `old` and `new`, with the prior `ratio` for `new`."""
    return old.lerp(new, ratio * fisher / (ratio * fisher + (1 - ratio) * old_fisher))


class Learner(slca.Learner):
    title = "CoFiMA"
    has_static_step = True
    settings: Settings

    def train_task(self) -> None:
        weights = dict(self._network.backbone.named_parameters())
        old_weights = {name: weight.detach().clone() for name, weight in weights.items()}
        super().train_task()
        fisher = dict(zip(weights, self.estimate_fisher(list(weights.values())), strict=True))
        for name, old_fisher in self.sums.items():
            new = weights[name].detach()
            ratio = self.settings.wt_lambda
            new.copy_(merge_weights(old_weights[name], new, old_fisher, fisher[name], ratio))
        self.sums = fisher

    def estimate_fisher(self, weights: list[torch.nn.Parameter]) -> list[Tensor]:
        """Return the mean squared batch gradient of each of `weights`, over the seen classes."""
        if not self.settings.fisher_weighting:
            return [weight.new_ones(()) for weight in weights]
        sums = [torch.zeros_like(weight) for weight in weights]
        loader = self.task_loader()
        for batch in loader:
            with force_eager_for_partial_batch(batch):
                logits = self._network(batch.images)["logits"][:, : self._total_classes]
                loss = LOSS_SCALE * F.cross_entropy(logits, batch.labels)
                gradients = torch.autograd.grad(loss, weights)
            for total, gradient in zip(sums, map(batch.all_reduce_mean, gradients), strict=True):
                total.addcmul_(gradient, gradient, value=1 / LOSS_SCALE**2 / len(loader))
        return [total.nan_to_num_(torch.inf).clamp_(*FISHER_RANGE) for total in sums]

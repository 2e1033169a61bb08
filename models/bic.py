"""BiC (Wu et al., CVPR 2019): iCaRL's training, then a scale and a shift for the new logits.

New classes have more samples than old ones, so their logits are biased upwards. The correction is
fitted on a validation split of every class, which is held out from the task's training.
"""

import logging

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from models import icarl

log = logging.getLogger("iprompt.detail")


def sample_validation_mask(
    labels: NDArray[np.int64], count: int, rng: np.random.Generator
) -> NDArray[np.bool_]:
    """Return a mask of up to `count` random samples per class. One per class stays unselected."""
    is_validation = np.zeros(len(labels), dtype=bool)
    for label in np.unique(labels):
        is_validation[rng.permutation(np.flatnonzero(labels == label))[1 : count + 1]] = True
    return is_validation


def fit_correction(logits: Tensor, labels: Tensor, known_count: int) -> tuple[float, float]:
    """Return the scale and shift of `logits[:, known_count:]` that minimize the cross-entropy.

    A standard normal prior around (1, 0) keeps them finite if the samples are separable.
    """
    logits = logits.cpu().double()
    labels = labels.cpu()
    delta = logits.new_zeros(2, requires_grad=True)
    optimizer = torch.optim.LBFGS([delta], max_iter=100, line_search_fn="strong_wolfe")

    def compute_objective() -> Tensor:
        optimizer.zero_grad()
        new_logits = (1 + delta[0]) * logits[:, known_count:] + delta[1]
        corrected_logits = torch.cat([logits[:, :known_count], new_logits], 1)
        loss = F.cross_entropy(corrected_logits, labels, reduction="sum")
        loss = loss + delta.square().sum() / 2
        loss.backward()
        return loss

    optimizer.step(compute_objective)
    return 1 + delta[0].item(), delta[1].item()


class Learner(icarl.Learner):
    title = "BiC"
    has_static_step = True

    def combine_losses(self, cross_entropy: Tensor, distillation: Tensor) -> Tensor:
        old_fraction = self._known_classes / self._total_classes
        return old_fraction * distillation + (1 - old_fraction) * cross_entropy

    def train_task(self) -> None:
        known_count = self._known_classes
        fc = self._network.fc
        data, labels = self.task_images()
        validation_count = (
            max(1, self.settings.get_exemplars_per_class(known_count) // 10) if known_count else 0
        )
        is_validation = sample_validation_mask(labels, validation_count, self._rng)
        self.fit(self.loss, self.task_loader((data[~is_validation], labels[~is_validation])))
        validation_labels = labels[is_validation]
        if not (
            (validation_labels < known_count).any() and (validation_labels >= known_count).any()
        ):
            return  # the correction needs validation samples of both old and new classes
        features, targets = self.task_features((data[is_validation], validation_labels))
        logits = fc(features).detach()[:, : self._total_classes]
        alpha, beta = fit_correction(logits, targets, known_count)
        log.info("Bias correction: alpha %.3f, beta %.3f", alpha, beta)
        fc.apply_bias_correction(self.new_classes, alpha, beta)

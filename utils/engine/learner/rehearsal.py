"""The base class of rehearsal methods: an exemplar memory, a teacher, and distillation."""

import logging
from collections.abc import Mapping, Sequence
from copy import deepcopy
from os.path import getsize
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from utils.engine.learner.base import MAIN_SCORE, NME_SCORE
from utils.engine.learner.gradient import GradientLearner
from utils.engine.loader import Batch, LabeledImages
from utils.engine.settings import GradientSettings
from utils.system.errors import UserError

log = logging.getLogger("iprompt.detail")


class MemorySettings(GradientSettings):
    """The size of the exemplar memory."""

    fixed_memory: bool = True
    """Store `memory_per_class` images of each class. Otherwise all classes share `memory_size`."""
    memory_per_class: PositiveInt = 20
    memory_size: PositiveInt = 2000

    def get_exemplars_per_class(self, class_count: int) -> int:
        """Return the number of exemplars of each class when there are `class_count` classes."""
        return self.memory_per_class if self.fixed_memory else self.memory_size // class_count


class RehearsalSettings(MemorySettings):
    """The settings of a method with exemplars and distillation."""

    T: PositiveFloat = 2.0
    """The distillation temperature."""


def select_exemplars(features: Tensor, count: int) -> list[int]:
    """Return the indices of up to `count` rows of `features` [N, D], selected by herding.

    Each step adds the row that minimizes the distance between the exemplar mean and the class mean.
    """
    indices: list[int] = []
    class_mean = features.mean(0)
    exemplar_sum = torch.zeros_like(features[0])
    for size in range(1, min(count, len(features)) + 1):
        distances = (class_mean - (exemplar_sum + features) / size).square().sum(1)
        distances[indices] = torch.inf
        indices.append(int(distances.argmin()))
        exemplar_sum += features[indices[-1]]
    return indices


def compute_distillation_loss(
    student: Tensor, teacher: Tensor, temperature: float, weights: Tensor | None = None
) -> Tensor:
    """Return the cross-entropy between two logit matrices at `temperature`.

    `weights` [C] multiply the teacher's probabilities before they are normalized.
    """
    target_logits = teacher / temperature + (0 if weights is None else weights.log())
    return F.cross_entropy(student / temperature, target_logits.softmax(1))


class RehearsalLearner(GradientLearner):
    """Trains each task on its own images and on exemplars of the earlier classes.

    An exemplar is stored as an index into its class's training images, so a checkpoint holds no
    image.
    """

    masks_logits = False
    learns_domains = False

    settings: RehearsalSettings

    def __init__(self, args: Mapping[str, Any]) -> None:
        super().__init__(args)
        class_count = self.settings.nb_classes
        shape = class_count, self.settings.get_exemplars_per_class(1)
        self.sums["exemplars"] = torch.full(shape, -1, dtype=torch.int32)
        width = self._network.backbone.width
        self.sums["class_means"] = torch.zeros(class_count, width, device=self._device)

    @classmethod
    def validate_scenario(cls, settings: RehearsalSettings, task_sizes: Sequence[int]) -> None:
        super().validate_scenario(settings, task_sizes)
        class_count = sum(task_sizes)
        if not settings.get_exemplars_per_class(class_count):
            raise UserError(
                f'"memory_size" should be at least one image for each of {class_count} classes'
            )

    def get_exemplars(self) -> list[LabeledImages]:
        """Return the exemplars of each known class."""
        exemplars = []
        for label, indices in enumerate(self.sums["exemplars"][: self._known_classes].numpy()):
            data, labels = self.get_class_samples(slice(label, label + 1))
            exemplars.append((data[indices[indices >= 0]], labels[indices[indices >= 0]]))
        return exemplars

    def count_exemplar_bytes(self) -> int:
        """Return the size of the exemplars' pixel arrays or files."""
        return sum(
            data.nbytes if data.ndim == 4 else sum(map(getsize, data))
            for data, _ in self.get_exemplars()
        )

    def task_images(self) -> LabeledImages:
        """Return the exemplars, followed by all images of the current task."""
        data, labels = zip(*self.get_exemplars(), super().task_images(), strict=True)
        return np.concatenate(data), np.concatenate(labels)

    def end_task(self) -> None:
        """Truncate the old exemplar lists, select the new ones, and update all class means."""
        exemplars = self.sums["exemplars"]
        exemplar_count = self.settings.get_exemplars_per_class(self._total_classes)
        exemplars[:, exemplar_count:] = -1
        features, labels = self.task_features()
        for label, rows in enumerate(F.normalize(features).cpu().split(labels.bincount().tolist())):
            if label >= self._known_classes:
                indices = select_exemplars(rows, exemplar_count)
                exemplars[label, : len(indices)] = torch.tensor(indices)
                rows = rows[indices]
            self.sums["class_means"][label] = F.normalize(rows.mean(0), dim=0)
        log.info("Exemplar size: %d", (exemplars >= 0).sum())

    def compute_eval_scores(self, batch: Batch) -> dict[str, Tensor]:
        return self.compute_scores_and_outputs(batch)[0]

    def compute_scores_and_outputs(
        self, batch: Batch
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return the main and nearest-mean scores, and the network's outputs for `batch`.

        The outputs are reused if `logits` has run the network on `batch.images`.
        """
        outputs: dict[str, Tensor] = {}

        def record_outputs(_: object, inputs: tuple[Any, ...], result: dict[str, Tensor]) -> None:
            if inputs and inputs[0] is batch.images:
                outputs.update(result)

        with self._network.register_forward_hook(record_outputs):
            logits = self.logits(batch)
        outputs = outputs or self._network(batch.images)
        nme_scores = outputs["features"] @ self.sums["class_means"].T
        return {MAIN_SCORE: logits, NME_SCORE: nme_scores}, outputs

    def create_teacher(self) -> Any:
        """Return a frozen copy of the network for `begin_task`, or None in the first task."""
        return self.compile_if_enabled(self.create_frozen_copy()) if self._cur_task else None

    def create_frozen_copy(self) -> Any:
        """Return a frozen copy of the network, with the ViT's weights in the compute dtype."""
        network = deepcopy(self._network).requires_grad_(False).eval()
        network.backbone.freeze()
        return network

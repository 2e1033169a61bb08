"""EASE (Zhou et al., CVPR 2024): adapters per task, and a class prototype in each task's subspace.

Shapes: B images, D the width, C classes, T tasks.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from backbone.feature_cache import get_or_compute
from backbone.heads import ScaledCosineHead
from backbone.network import HeadNetwork
from backbone.task_rows import pad_to
from backbone.tuners import Tuners
from backbone.vit import ViT


class EASENet(HeadNetwork[ScaledCosineHead]):
    prototypes: Tensor
    """[C, T, D] prototypes of each class in each task's subspace."""
    class_to_task: Tensor
    """The task index of each class."""

    def __init__(self, vit: ViT, first_adapters: Tuners, class_count: int, alpha: float) -> None:
        super().__init__()
        self.backbone = vit
        self.alpha = alpha
        self.adapters = nn.ModuleList([first_adapters])
        self.fc = ScaledCosineHead(vit.width, class_count)  # used only to train the adapters
        self.register_buffer("prototypes", torch.zeros(0, 0, vit.width))
        self.register_buffer("class_to_task", torch.zeros(0, dtype=torch.int64))

    def add_classes(self, classes: slice) -> None:
        """Append zero prototypes for `classes`, which belong to the newest adapters' task."""
        self.prototypes = pad_to(self.prototypes, [classes.stop, len(self.adapters)])
        self.class_to_task = pad_to(self.class_to_task, [classes.stop])
        self.class_to_task[classes] = len(self.adapters) - 1

    def synthesize_old_prototypes(self, class_count: int) -> None:
        """Synthesize the prototypes of old classes in the subspaces of later tasks.

        Each is an average of later classes' prototypes, weighted by the softmax of their cosine
        similarity to the old class in its own subspace. `class_count` is the number of seen
        classes.
        """
        prototypes = self.prototypes[:class_count]
        class_to_task = self.class_to_task[:class_count]
        similarities = prototypes.new_empty(class_count, class_count)
        for subspace in range(len(self.adapters)):
            unit_prototypes = F.normalize(prototypes[:, subspace])
            similarities[class_to_task == subspace] = (
                unit_prototypes[class_to_task == subspace] @ unit_prototypes.T
            )
        for subspace in range(1, len(self.adapters)):
            old_count = int((class_to_task < subspace).sum())
            weights = similarities[:old_count, old_count:].softmax(1)
            prototypes[:old_count, subspace] = weights @ prototypes[old_count:, subspace]

    def forward(self, images: Tensor, cache: dict[str, Tensor] | None = None) -> dict[str, Tensor]:
        if self.training:
            features = self.backbone(images, self.adapters[-1])
            return {"logits": self.fc(features), "features": features}
        subspace_features = [
            get_or_compute(cache, f"task {task}", partial(self.backbone, images, tuners))
            for task, tuners in enumerate(self.adapters)
        ]
        features = torch.stack(subspace_features, 1)
        task_count = len(subspace_features)
        is_own_task = self.class_to_task[:, None] == torch.arange(task_count, device=images.device)
        weights = torch.where(is_own_task, 1.0, self.alpha / max(1, task_count - 1))[..., None]
        rows = weights * F.normalize(self.prototypes[:, :task_count], dim=2)
        logits = F.normalize(features, dim=2).flatten(1) @ rows.flatten(1).T
        return {"logits": logits, "features": features.flatten(1)}

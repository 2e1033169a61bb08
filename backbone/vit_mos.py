"""MOS (Sun et al., AAAI 2025): adapters per task, retrieved by each image's predicted class.

Shapes: B images, D the width, C classes.
"""

from functools import partial

import torch
from torch import Tensor, nn

from backbone.feature_cache import get_or_compute
from backbone.heads import CosineHead, LinearHead
from backbone.network import HeadNetwork
from backbone.tuners import Tuners
from backbone.vit import ViT

RETRIEVAL_STEPS = 4


class MOSNet(HeadNetwork[LinearHead]):
    class_to_task: Tensor
    """The task index of each class."""

    def __init__(self, vit: ViT, first_adapters: Tuners, class_count: int, ensemble: bool) -> None:
        super().__init__()
        self.backbone = vit
        self.adapters = nn.ModuleList([first_adapters])
        self.ensemble = ensemble
        self.fc = LinearHead(vit.width, class_count)
        self.prototypes = CosineHead(vit.width, class_count).requires_grad_(False)
        """Class means under the first task's adapters."""
        self.register_buffer("class_to_task", torch.zeros(class_count, dtype=torch.int64))

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Return the logits and features of `images` under the newest adapters."""
        features = self.backbone(images, self.adapters[-1])
        return {"logits": self.fc(features), "features": features}

    def compute_scores(self, images: Tensor, class_count: int, cache: dict[str, Tensor]) -> Tensor:
        """Return scores [B, class_count]. Each prediction selects the adapters for the next."""

        def extract_features(task: int) -> Tensor:
            compute = partial(self.backbone, images, self.adapters[task])
            return get_or_compute(cache, f"task {task}", compute)

        first_logits = logits = self.prototypes(extract_features(0))[:, :class_count]
        for _ in range(RETRIEVAL_STEPS):
            predicted_tasks = self.class_to_task[logits.argmax(1)]
            features = extract_features(0)
            # An exported graph cannot skip the adapters that no image in the batch selects.
            is_exporting = torch.compiler.is_exporting()
            tasks = range(len(self.adapters)) if is_exporting else predicted_tasks.unique().tolist()
            for task in tasks:
                is_selected = predicted_tasks[:, None] == task
                features = torch.where(is_selected, extract_features(task), features)
            logits = self.fc(features)[:, :class_count]
        if not self.ensemble:
            return logits
        log_probabilities = [
            logits.log_softmax(1),
            (len(self.adapters) * first_logits).log_softmax(1),
        ]
        return torch.stack(log_probabilities).logsumexp(0)

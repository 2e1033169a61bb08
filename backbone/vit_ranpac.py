"""RanPAC (McDonnell et al., NeurIPS 2023): adapters, random features and a ridge head.

Shapes: B images, D the width, M random features, C classes.
"""

import torch
from torch import Tensor, nn

from backbone.heads import CosineHead
from backbone.network import HeadNetwork
from backbone.tuners import Tuners
from backbone.vit import ViT


class RanPACNet(HeadNetwork[CosineHead]):
    projection: Tensor
    ridge: Tensor

    def __init__(
        self, vit: ViT, class_count: int, tuners: Tuners, random_feature_count: int | None
    ) -> None:
        super().__init__()
        self.backbone = vit
        self.projects = random_feature_count is not None
        self.adapters = tuners
        self.fc = CosineHead(vit.width, class_count)  # used only to train the adapters
        self.scale = nn.Parameter(torch.ones(()))
        feature_count = random_feature_count or vit.width
        self.register_buffer(
            "projection", torch.randn(vit.width, feature_count if self.projects else 0)
        )
        self.register_buffer("ridge", torch.zeros(feature_count, 0))

    def project_features(self, features: Tensor) -> Tensor:
        """Return H = ReLU(`features` W) of shape [B, M], or `features` without a projection."""
        return (features @ self.projection).relu() if self.projects else features

    def compute_ridge_logits(self, features: Tensor) -> Tensor:
        """Return the ridge head's logits [B, C] for `features` [B, D]."""
        return self.project_features(features) @ self.ridge

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        features = self.backbone(images, self.adapters)
        logits = (
            self.scale * self.fc(features) if self.training else self.compute_ridge_logits(features)
        )
        return {"logits": logits, "features": features}

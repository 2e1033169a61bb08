"""FOSTER's boosted network (Wang et al., ECCV 2022): the frozen old ViT and a trainable one.

Shapes: B images, D the width, C classes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from backbone.heads import LinearHead
from backbone.vit import ViT
from backbone.vit_classifier import Classifier


class BoostedNet(nn.Module):
    """Starts with the old network's logits, and is trained to fit their residual."""

    open: Tensor
    """The mask [C, 2D] on `weight`, which is zero for the entries that are disabled."""

    def __init__(self, old: Classifier[LinearHead], vit: ViT, masked_classes: slice) -> None:
        """Combine `old` and `vit`. The rows `masked_classes` do not use the old ViT's features."""
        super().__init__()
        self.old = old
        self.backbone = vit
        old_weight = old.fc.weight()
        self.weight = nn.Parameter(F.pad(old_weight, (0, vit.width)))  # [C, 2D]
        self.bias = nn.Parameter(old.fc.bias())
        self.auxiliary = LinearHead(vit.width, len(old_weight)).to(old_weight.device)
        self.register_buffer("open", torch.ones_like(self.weight))
        self.open[masked_classes, : vit.width] = 0

    def freeze(self) -> "BoostedNet":
        """Freeze all parameters, enter evaluation mode and return the network."""
        self.requires_grad_(False).eval().backbone.freeze()
        return self

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        old_outputs = self.old(images)
        new_features = self.backbone(images)
        features = torch.cat([old_outputs["features"], new_features], dim=1)
        return {
            "logits": F.linear(features, self.weight * self.open, self.bias),
            "auxiliary": self.auxiliary(new_features),
            "old_logits": old_outputs["logits"],
        }

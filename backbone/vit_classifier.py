"""A ViT with optional tuners, and a head on its CLS feature."""

from torch import Tensor, nn

from backbone.network import HeadNetwork
from backbone.tuners import Tuners
from backbone.vit import ViT


class Classifier[Head: nn.Module](HeadNetwork[Head]):
    """Applies `head` to the CLS feature of `vit`, with `tuners` if they are given."""

    def __init__(self, vit: ViT, head: Head, tuners: Tuners | None = None) -> None:
        super().__init__()
        self.backbone = vit
        self.fc = head
        self.tuners = tuners

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        features = self.backbone(images, self.tuners)
        return {"logits": self.fc(features), "features": features}

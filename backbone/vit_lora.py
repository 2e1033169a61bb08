"""LoRA on two of q, k and v in every block, with rows for each task, under one linear head.

Shapes: B images, D the width, K blocks, M rows for all tasks together.
"""

from torch import Tensor

from backbone.heads import LinearHead
from backbone.network import HeadNetwork
from backbone.task_rows import TaskRows
from backbone.tuners import LoRA, Tuner
from backbone.vit import ViT


class LoRANet(HeadNetwork[LinearHead]):
    def __init__(self, vit: ViT, class_count: int, row_count: int, targets: str) -> None:
        super().__init__()
        self.backbone = vit
        self.targets = targets
        self.fc = LinearHead(vit.width, class_count)
        self.down = TaskRows(row_count, len(vit.blocks), 2, vit.width)
        self.up = TaskRows(row_count, len(vit.blocks), 2, vit.width)

    def grow_factors(self, row_count: int) -> None:
        """Append zero rows to both factors until they have `row_count`."""
        self.down.grow_to(row_count)
        self.up.grow_to(row_count)

    def get_factors(self) -> tuple[Tensor, Tensor]:
        """Return the down and up factors, both [M, K, 2, D]."""
        return self.down(), self.up()

    def create_tuners(self, tuner_class: type[LoRA] = LoRA) -> dict[int, Tuner]:
        """Return a `tuner_class` instance for each block, valid for one forward pass."""
        downs, ups = (factor.transpose(0, 1).contiguous().unbind() for factor in self.get_factors())
        return {i: tuner_class(down, ups[i], self.targets) for i, down in enumerate(downs)}

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        features = self.backbone(images, self.create_tuners())
        return {"logits": self.fc(features), "features": features}

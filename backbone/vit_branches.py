"""Networks that gain a branch with each task, and classify the features of all branches.

Shapes: B images, N tokens, D the width, C classes, T tasks.
"""

from copy import deepcopy
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from backbone.block import ALL, CLS, run_block
from backbone.feature_cache import get_or_compute
from backbone.heads import LinearHead
from backbone.network import HeadNetwork
from backbone.vit import ViT


class BranchedNet(HeadNetwork[LinearHead]):
    """DER (Yan et al., CVPR 2021): each branch is a full ViT, and `backbone` is the newest."""

    def __init__(self, vit: ViT, class_count: int) -> None:
        super().__init__()
        self.backbone = vit
        self.earlier = nn.ModuleList()
        self.fc = LinearHead(vit.width, class_count)
        self.auxiliary = LinearHead(vit.width, class_count + 1)
        """Classifies the new classes, with all old classes merged into row 0."""

    def add_branch(self) -> None:
        """Append a frozen copy of the newest branch, which itself remains trainable."""
        self.earlier.append(self.backbone.create_frozen_copy())

    def extract_branch_features(
        self, images: Tensor, cache: dict[str, Tensor] | None
    ) -> list[Tensor]:
        """Return the features [B, D] of each branch, caching the frozen branches' in `cache`.

        The newest branch's are not cached, because freezing it may change its dtype.
        """
        vits = enumerate(self.earlier)
        earlier_features = [
            get_or_compute(cache, f"task {i}", partial(vit, images)) for i, vit in vits
        ]
        return [*earlier_features, self.backbone(images)]

    def forward(self, images: Tensor, cache: dict[str, Tensor] | None = None) -> dict[str, Tensor]:
        branch_features = self.extract_branch_features(images, cache)
        features = torch.cat(branch_features, 1)
        logits = F.linear(features, self.fc.weight()[:, : features.shape[1]], self.fc.bias())
        return {
            "logits": logits,
            "features": features,
            "auxiliary": self.auxiliary(branch_features[-1]),
        }


class FrozenBranch(nn.Module):
    """A frozen copy of a ViT's last block and final norm."""

    def __init__(self, vit: ViT) -> None:
        super().__init__()
        self.block = deepcopy(vit.blocks[-1]).to(vit.dtype)
        self.norm = deepcopy(vit.norm)
        self.requires_grad_(False)
        self.dtype = vit.dtype

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(run_block(self.block, x.to(self.dtype), keep=CLS)[:, 0].float())


class SharedTrunkNet(BranchedNet):
    """MEMO (Zhou et al., ICLR 2023): a branch is the last block. Only task 0 trains the trunk."""

    def add_branch(self) -> None:
        vit = self.backbone
        self.earlier.append(FrozenBranch(vit))
        for module in (vit.stem, *vit.blocks[:-1]):
            module.requires_grad_(False).to(vit.dtype)

    def extract_branch_features(
        self, images: Tensor, cache: dict[str, Tensor] | None
    ) -> list[Tensor]:
        vit = self.backbone
        last_index = len(self.backbone.blocks) - 1
        trunk = vit.walk(vit.embed(images), keep=ALL, depth=last_index)
        return [
            *(branch(trunk) for branch in self.earlier),
            vit.apply_final_norm(vit.walk(trunk, start=last_index)[:, 0]),
        ]

"""The base of L2P, DualPrompt and CODA-Prompt, whose unprompted first pass selects the prompts."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from backbone.heads import LinearHead
from backbone.network import HeadNetwork
from backbone.vit import ViT


class QueryNet(HeadNetwork[LinearHead], ABC):
    def __init__(self, vit: ViT, class_count: int) -> None:
        super().__init__()
        self.backbone = vit
        self.fc = LinearHead(vit.width, class_count)

    @abstractmethod
    def forward_with_prompts(self, x: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
        """Return features [B, D] and a loss term for tokens `x` [B, N, D] and `query` [B, D]."""

    def forward(self, images: Tensor, query: Tensor | None = None) -> dict[str, Tensor]:
        """Classify `images`. A `query` from an earlier call on them skips the first pass."""
        x = self.backbone.embed(images)
        if query is None:
            with torch.no_grad():
                query = self.backbone.encode(x)[:, 0]
        features, penalty = self.forward_with_prompts(x, query)
        return {
            "logits": self.fc(features),
            "features": features,
            "query": query,
            "penalty": penalty,
        }


def sample_uniform(*shape: int) -> Tensor:
    """Return a tensor of `shape` drawn from U(-1, 1), as L2P and DualPrompt initialize theirs."""
    return torch.empty(shape).uniform_(-1, 1)

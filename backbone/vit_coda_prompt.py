"""CODA-Prompt (Smith et al., CVPR 2023): prefixes as weighted sums of prompt components.

Shapes: B images, D the width, M components, L tokens in each of the key and value prefixes.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from backbone.query_net import QueryNet
from backbone.task_rows import TaskRows
from backbone.vit import ViT


class ComponentPool(nn.Module):
    """One block's pool. The rows of later tasks are zero, so they do not affect the prefix."""

    def __init__(self, size: int, length: int, width: int) -> None:
        super().__init__()
        self.prompts = TaskRows(size, 2, length // 2, width)
        self.keys = TaskRows(size, width)
        self.attention = TaskRows(size, width)

    def forward(self, query: Tensor) -> Tensor:
        """Return the prefix [B, 2, L, D]: the prompts weighted by cos(query * attention, key)."""
        attention = self.attention()
        # Computing the cosine by two matrix products avoids a [B, M, D] tensor.
        dot_products = query @ (attention * F.normalize(self.keys())).T
        norms = (query.square() @ attention.square().T).clamp(min=1e-24).sqrt()
        return torch.einsum("bm,m...->b...", dot_products / norms, self.prompts())

    def compute_orthogonality_penalty(self) -> Tensor:
        """Return the orthogonality penalty of the initialized rows."""
        is_initialized = self.keys().ne(0).any(1).float()
        pools = (rows().flatten(1) for rows in (self.prompts, self.keys, self.attention))
        return (
            torch.stack([(x @ x.T - is_initialized.diag()).square().sum() for x in pools]).sum()
            / is_initialized.sum() ** 2
        )


class CodaPromptNet(QueryNet):
    def __init__(
        self, vit: ViT, class_count: int, layers: Sequence[int], size: int, length: int, mu: float
    ) -> None:
        super().__init__(vit, class_count)
        self.layers = layers
        self.size = size
        self.mu = mu
        self.pools: Sequence[ComponentPool] = nn.ModuleList(
            ComponentPool(size, length, vit.width) for _ in layers
        )  # type: ignore[assignment]

    def init_task_rows(self, rows: slice, classes: slice) -> None:
        """Initialize `rows` of each pool, and make only them and the head's `classes` trainable."""
        for pool in self.pools:
            for parameter in (pool.prompts, pool.keys, pool.attention):
                parameter.init_orthonormal_rows(rows)
        self.fc.open(classes)

    def forward_with_prompts(self, x: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
        prefixes = {layer: pool(query) for layer, pool in zip(self.layers, self.pools, strict=True)}
        penalty = query.new_zeros(())
        if self.training and self.mu:
            penalties = [pool.compute_orthogonality_penalty() for pool in self.pools]
            penalty = self.mu * torch.stack(penalties).sum()
        return self.backbone.encode(x, prefixes)[:, 0], penalty

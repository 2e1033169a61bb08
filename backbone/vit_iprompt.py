"""I-Prompt (Han, Na and Hwang, arXiv 2403.11537). Equation numbers are the paper's.

Shapes: B images, N tokens, P of them image tokens, D the width, M rows in a pool.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from backbone.block import ALL, CLS
from backbone.heads import LinearHead
from backbone.network import Network
from backbone.task_rows import TaskRows
from backbone.tuners import QKV, Tuner, Tuners
from backbone.vit import ViT


class PromptPool(Tuner):
    """One block's keys and prompts. Eq. 5: earlier tasks' rows are frozen, later ones zero."""

    def __init__(self, vit: ViT, size: int, length: int) -> None:
        super().__init__()
        self.num_prefix_tokens = vit.num_prefix_tokens
        self.keys = TaskRows(size, vit.width)
        self.prompts = TaskRows(size, 2, length // 2, vit.width)  # for k and for v

    def init_task_rows(self, rows: slice) -> None:
        """Initialize `rows` of the keys and prompts, and make only them trainable."""
        self.keys.init_orthonormal_rows(rows)
        self.prompts.init_orthonormal_rows(rows)

    def compute_cosines(self, k: Tensor) -> Tensor:
        """Return the cosines [B, P, M] of the image tokens' `k` to the pool's keys (Eq. 4)."""
        keys = F.normalize(self.keys()).to(k.dtype)
        return F.normalize(k[:, self.num_prefix_tokens :], dim=-1) @ keys.T

    def apply_prompts(self, cosines: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Return `k` and `v` with each image token's own prompt added (Fig. 2)."""
        weights = F.pad(cosines, (0, 0, self.num_prefix_tokens, 0))  # [B, N, M]; CLS gets no prompt
        p_k, p_v = self.prompts().sum(2).to(k.dtype).unbind(1)  # each [M, D]
        return k + weights @ p_k, v + weights @ p_v  # Eq. 4's sum

    def qkv(self, h: Tensor, q: Tensor, k: Tensor, v: Tensor) -> QKV:
        return q, *self.apply_prompts(self.compute_cosines(k), k, v)


class SimilarityRecorder(Tuner):
    """Wraps `pool` for one forward pass, and records its cosines."""

    def __init__(self, pool: PromptPool) -> None:
        super().__init__()
        self.pool = pool

    def qkv(self, h: Tensor, q: Tensor, k: Tensor, v: Tensor) -> QKV:
        self.cosines = self.pool.compute_cosines(k)
        return q, *self.pool.apply_prompts(self.cosines, k, v)


class PromptedViT(Network):
    """The frozen ViT with a pool at each of `layers`."""

    pool_class = PromptPool

    def __init__(self, vit: ViT, layers: Sequence[int], size: int, length: int) -> None:
        super().__init__()
        vit.validate_layers("prompt_layers", layers)
        self.backbone = vit
        self.size = size
        self.pools: Any = Tuners({i: self.pool_class(vit, size, length) for i in layers})

    def init_pool_rows(self, rows: slice) -> None:
        """Initialize `rows` of every pool, and make only them trainable."""
        for pool in self.pools.values():
            pool.init_task_rows(rows)

    def compute_tokens(self, images: Tensor, keep: slice) -> tuple[Tensor, Tensor]:
        """Return the last block's tokens `keep`, and the last prompted block's cosines."""
        recorders = {i: SimilarityRecorder(pool) for i, pool in self.pools.to_block_dict().items()}
        x = self.backbone.walk(self.backbone.embed(images), recorders, keep)
        return x, recorders[max(recorders)].cosines


class IPromptNet(PromptedViT):
    def __init__(
        self,
        vit: ViT,
        class_count: int,
        layers: Sequence[int],
        size: int,
        length: int,
        token_importance: bool = True,
        sum_before_norm: bool = True,
    ) -> None:
        super().__init__(vit, layers, size, length)
        self.sum_before_norm = sum_before_norm
        self.importance = TaskRows(size) if token_importance else None  # W_s
        self.fc = LinearHead(vit.width, class_count)

    def init_task_rows(self, rows: slice, classes: slice) -> None:
        """Make only `rows` of each pool and `classes` of the head trainable, for a new task."""
        self.init_pool_rows(rows)
        if self.importance is not None:
            self.importance.open(rows)
        self.fc.open(classes)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        vit = self.backbone
        x, cosines = self.compute_tokens(images, CLS if self.importance is None else ALL)
        if self.importance is None:
            features = vit.apply_final_norm(x[:, 0])
            return {"logits": self.fc(features), "features": features}

        # Eq. 9: CLS plus the image tokens, weighted by S = softmax(W_s cosines).
        w_s = self.importance()
        s = (cosines.to(w_s.dtype) @ w_s).softmax(-1)  # [B, P]
        tokens = x.to(s.dtype) if self.sum_before_norm else vit.apply_final_norm(x)
        pooled = tokens[:, 0] + torch.einsum("bp,bpd->bd", s, tokens[:, vit.num_prefix_tokens :])
        features = vit.apply_final_norm(pooled) if self.sum_before_norm else pooled
        return {
            "logits": self.fc(features),
            "features": features,
            "cosines": cosines,
            "importance": s,
        }

"""I-Prompt+'s network: I-Prompt's pools, a cosine training head and a Gaussian evaluation head.

Shapes: B images, N tokens, D the width, K prompted blocks, M rows in a pool.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from backbone.block import ALL
from backbone.gaussian_head import GaussianHead
from backbone.heads import CosineHead
from backbone.tuners import QKV, Tuner
from backbone.vit import ViT
from backbone.vit_iprompt import PromptedViT, PromptPool


class KeyMomentRecorder(Tuner):
    """Wraps `pool` for one forward pass, and records the second moment of the normalized keys."""

    def __init__(self, pool: PromptPool) -> None:
        super().__init__()
        self.pool = pool

    def qkv(self, h: Tensor, q: Tensor, k: Tensor, v: Tensor) -> QKV:
        unit_keys = F.normalize(k[:, self.pool.num_prefix_tokens :].flatten(0, 1).float())
        self.moment = unit_keys.T @ unit_keys / len(unit_keys)
        return self.pool.qkv(h, q, k, v)


class IPromptPlusNet(PromptedViT):
    moments: Tensor
    """[K, D, D] second moments of each block's keys, summed over the images of earlier tasks."""
    task_counts: Tensor
    """The number of images of each class in the current task."""
    anchor = 0.0
    """The weight of the anchor penalty in the current task's loss."""

    def __init__(
        self,
        vit: ViT,
        class_count: int,
        layers: Sequence[int],
        size: int,
        length: int,
        depth_count: int,
        unit_parts: bool,
        rank: int,
    ) -> None:
        super().__init__(vit, layers, size, length)
        self.depths = sorted(
            {round(len(vit.blocks) * i / depth_count) for i in range(depth_count + 1)}
        )
        self.unit_parts = unit_parts
        self.token_share = 1.0
        self.fc = CosineHead(vit.width, class_count)
        self.gaussian = GaussianHead(len(self.depths) * vit.width, rank)
        self.register_buffer("moments", torch.zeros(len(layers), vit.width, vit.width))
        self.register_buffer("task_counts", torch.ones(class_count), persistent=False)

    def init_task_rows(self, rows: slice) -> None:
        """Make `rows` trainable. The new prompts are zero, so they change no feature yet."""
        for pool in self.pools.values():
            pool.keys.init_orthonormal_rows(rows)
            pool.prompts.open(rows)

    def grow_pools(self, row_count: int) -> None:
        """Append zero rows to each pool until it has `row_count`."""
        for pool in self.pools.values():
            pool.keys.grow_to(row_count)
            pool.prompts.grow_to(row_count)

    def compute_anchor_penalty(self, rows: slice) -> Tensor:
        """Return the squared norm of what `rows` add to k and v, summed over earlier images."""
        pools = self.pools.values()
        keys = F.normalize(torch.stack([pool.keys.weight[rows] for pool in pools]), dim=-1)
        prompts = torch.stack([pool.prompts.weight[rows] for pool in pools]).sum(3).flatten(2)
        return ((keys @ self.moments @ keys.mT) * (prompts @ prompts.mT)).sum()

    def extract_features(self, images: Tensor, tuners: dict[int, Tuner]) -> Tensor:
        """Return the concatenation of CLS and the mean image token at each depth."""
        vit = self.backbone
        parts = []
        x = vit.embed(images)
        for start, depth in pairwise(self.depths):
            x = vit.walk(x, tuners, ALL, depth, start)
            normalized = (
                vit.apply_final_norm(x)
                if depth == len(vit.blocks)
                else F.layer_norm(x, x.shape[-1:])
            )
            parts.append(normalized[:, vit.num_prefix_tokens :].mean(1, dtype=torch.float32))
        parts = [normalized[:, 0], *parts]
        return torch.cat([F.normalize(part) for part in parts] if self.unit_parts else parts, 1)

    def extract_features_and_key_moments(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features of `images`, and the second moments [K, D, D] of their keys."""
        recorders = {i: KeyMomentRecorder(pool) for i, pool in self.pools.to_block_dict().items()}
        features = self.extract_features(images, {**recorders})
        return features, torch.stack([recorder.moment for recorder in recorders.values()])

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        if not self.training:
            features = self.extract_features(images, self.pools.to_block_dict())
            return {"logits": self.gaussian(features), "features": features}
        vit = self.backbone
        x = drop_patch_tokens(vit.embed(images), vit.num_prefix_tokens, self.token_share)
        features = vit.apply_final_norm(vit.walk(x, self.pools)[:, 0])
        return {"logits": self.fc(features), "features": features}


def drop_patch_tokens(x: Tensor, num_prefix_tokens: int, keep_ratio: float) -> Tensor:
    """Return the prefix tokens of `x` and a random `keep_ratio` of each image's patch tokens."""
    if keep_ratio == 1:
        return x
    patches = x[:, num_prefix_tokens:]
    scores = torch.rand(patches.shape[:2], device=x.device)
    kept_indices = scores.topk(max(1, int(keep_ratio * scores.shape[1]))).indices
    return torch.cat(
        [x[:, :num_prefix_tokens], patches.take_along_dim(kept_indices[..., None], 1)], 1
    )

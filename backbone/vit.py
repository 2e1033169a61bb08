"""timm's ViT with tuner support, shared by all methods and independent of them.

Shapes: B images, N tokens, D the width.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from backbone.block import ALL, CLS, IDENTITY_TUNER, Block, run_block
from backbone.pretrained import mark_pretrained
from backbone.tuners import Prefix, Tuner, Tuners
from utils.system.errors import UserError

BlockTuners = Tuners | Mapping[int, Tuner] | None
"""Tuners by block index."""


class ViT(nn.Module):
    """A ViT that computes in `dtype` and returns fp32 features.

    Frozen weights are stored in `dtype`. Trainable weights are stored in fp32 and cast on use.
    """

    def __init__(
        self, model: Any, name: str, dtype: torch.dtype = torch.float32, frozen: bool = True
    ) -> None:
        super().__init__()
        self.name = name
        self.dtype = dtype
        self.frozen = False
        self.width: int = model.embed_dim
        self.img_size: int = model.patch_embed.img_size[0]
        self.grid: tuple[int, int] = tuple(model.patch_embed.grid_size)
        self.num_prefix_tokens: int = model.num_prefix_tokens
        """The number of tokens before the image tokens: CLS and any registers."""
        self.mean = tuple(model.pretrained_cfg["mean"])
        self.std = tuple(model.pretrained_cfg["std"])
        token_count = self.num_prefix_tokens + model.patch_embed.num_patches
        self.flops: int = 2 * token_count * sum(p.numel() for p in model.blocks.parameters())

        self.blocks: Sequence[Block] = nn.ModuleList(map(Block, model.blocks))  # type: ignore
        self.norm = model.fc_norm if isinstance(model.norm, nn.Identity) else model.norm
        model.blocks = model.norm = model.fc_norm = model.attn_pool = None
        self.stem = model
        if frozen:
            self.freeze()
            mark_pretrained(self)

    def freeze(self) -> None:
        """Cast the stem and the blocks to `dtype`, disable gradients and enter evaluation mode."""
        for module in (self.stem, *self.blocks):
            module.to(self.dtype)
        self.requires_grad_(False).eval()
        self.frozen = True

    def create_frozen_copy(self) -> "ViT":
        """Return a frozen deep copy."""
        copy = deepcopy(self)
        copy.freeze()
        return copy

    @property
    def cls_position(self) -> Tensor | float:
        """The position embedding of CLS, or 0 if this ViT has none for it."""
        return 0.0 if self.stem.no_embed_class else self.stem.pos_embed[0, 0]

    def embed(self, images: Tensor, tune: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
        """Return the first block's input [B, N, D]. `tune` runs before the position embedding."""
        stem = self.stem
        with self._create_autocast_context(images):
            patches = tune(stem.patch_embed(images.to(self.dtype)))
            return stem.norm_pre(stem._pos_embed(patches))  # noqa: SLF001

    def walk(
        self,
        x: Tensor,
        tuners: BlockTuners = None,
        keep: slice = CLS,
        depth: int | None = None,
        start: int = 0,
    ) -> Tensor:
        """Return the tokens `keep` after the blocks from `start` up to but excluding `depth`.

        All blocks run by default. The final norm is not applied.
        """
        tuners = tuners.to_block_dict() if isinstance(tuners, Tuners) else tuners or {}
        last_index = (depth or len(self.blocks)) - 1
        with self._create_autocast_context(x):
            for i in range(start, last_index + 1):
                tuner = tuners.get(i, IDENTITY_TUNER)
                x = run_block(self.blocks[i], x, tuner, keep if i == last_index else ALL)
        return x

    def encode(
        self, x: Tensor, prefixes: Mapping[int, Tensor] | None = None, keep: slice = CLS
    ) -> Tensor:
        """Return the tokens `keep` after the final norm, with `prefixes` keyed by block index."""
        tuners = {i: Prefix(prefix) for i, prefix in (prefixes or {}).items()}
        return self.apply_final_norm(self.walk(x, tuners, keep))

    def apply_final_norm(self, x: Tensor) -> Tensor:
        """Return `x` after the final norm, in the norm's dtype."""
        return self.norm(x.to(self.norm.weight.dtype))

    def forward(self, images: Tensor, tuners: BlockTuners = None) -> Tensor:
        """Return the CLS feature [B, D] of `images`, with `tuners` applied."""
        return self.apply_final_norm(self.walk(self.embed(images), tuners)[:, 0])

    def validate_layers(self, key: str, layers: Sequence[int]) -> None:
        """Raise `UserError` if `layers`, the value of setting `key`, has an invalid index."""
        if layers and max(layers) >= len(self.blocks):
            raise UserError(
                f'"{key}" contains block index {max(layers)}, '
                f"but the last index is {len(self.blocks) - 1}"
            )

    def _create_autocast_context(self, x: Tensor) -> AbstractContextManager[object]:
        """Return the autocast context for the device of `x`, if the weights need casting."""
        if self.frozen or self.dtype == torch.float32:
            return nullcontext()
        return torch.autocast(x.device.type, self.dtype, cache_enabled=False)

"""timm's transformer block, with the same parameter names and a tuner hook at each site.

Shapes: B images, N tokens, D the width.
"""

from typing import Any

import torch
from torch import Tensor, nn

from backbone.flop_counter import get_flop_counter
from backbone.onednn_linear import replace_linear_layers
from backbone.tuners import Tuner

CLS = slice(0, 1)
ALL = slice(None)
IDENTITY_TUNER = Tuner()


class Attention(nn.Module):
    """Multi-head self-attention that reuses the layers of timm's module `attn`."""

    def __init__(self, attn: Any) -> None:
        super().__init__()
        self.heads = attn.num_heads
        self.qkv = attn.qkv
        self.proj = attn.proj
        # Few ViTs use these, and timm 0.6 lacks them.
        self.q_norm, self.k_norm, self.norm = (
            getattr(attn, name, nn.Identity()) for name in ("q_norm", "k_norm", "norm")
        )

    def forward(self, h: Tensor, tuner: Tuner, keep: slice) -> Tensor:
        q, k, v = tuner.qkv(h, *self.qkv(h).chunk(3, dim=-1))
        q, k, v = (
            t.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for t in (_slice_tokens(q, keep), k, v)
        )
        heads = tuner.attend(self.q_norm(q), self.k_norm(k), v)
        mixed = self.norm(heads.transpose(1, 2).flatten(2))
        return tuner.projection(mixed, self.proj(mixed))


class Block(nn.Module):
    """One transformer block, which is also the unit of `torch.compile`."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.norm1 = block.norm1
        self.attn = Attention(block.attn)
        self.ls1 = block.ls1
        self.norm2 = block.norm2
        self.mlp = block.mlp
        self.ls2 = block.ls2
        self.weights = sum(p.numel() for p in self.parameters() if p.ndim == 2)
        replace_linear_layers(self)

    def forward(self, x: Tensor, tuner: Tuner = IDENTITY_TUNER, keep: slice = ALL) -> Tensor:
        """Return the output tokens in the slice `keep`, which attend to all tokens of `x`."""
        x = tuner.tokens(x)
        kept_tokens = _slice_tokens(x, keep)
        x = kept_tokens + self.ls1(self.attn(tuner.attention_norm(self.norm1(x)), tuner, keep))
        h = tuner.mlp_norm(self.norm2(x))
        return x + tuner.mlp(x, self.ls2(tuner.feed_forward(self.mlp, h)))


def run_block(block: Block, x: Tensor, tuner: Tuner = IDENTITY_TUNER, keep: slice = ALL) -> Tensor:
    """Return the output of `block`, and add its forward and backward FLOPs to any counter."""
    out = block(x, tuner, keep)
    if not torch.compiler.is_compiling() and (counter := get_flop_counter()):
        image_count, kept_count, width = out.shape
        token_count = max(x.shape[1], out.shape[1])
        linear_macs = 3 * width**2 * token_count + (block.weights - 3 * width**2) * kept_count
        attention_macs = 2 * kept_count * token_count * width
        is_trainable = block.norm1.weight.requires_grad
        backward_macs = out.requires_grad * (linear_macs * (1 + is_trainable) + 2 * attention_macs)
        counter.flops += 2 * image_count * (linear_macs + attention_macs + backward_macs)
    return out


def _slice_tokens(x: Tensor, keep: slice) -> Tensor:
    """Return the tokens of `x` in the slice `keep`."""
    return x if keep == ALL else x[:, keep]  # even a full slice copies its gradient

"""Tuners change what a block of the frozen ViT computes, at named sites.

Shapes: B images, N tokens, D the width, L prefix tokens.
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

QKV = tuple[Tensor, Tensor, Tensor]


class Tuner(nn.Module):
    """Each method is a site, in the order of a block's forward pass. Override the ones you need.

    Tensors are [B, N, D], with the heads concatenated, and have the run's dtype.
    """

    def tokens(self, x: Tensor) -> Tensor:
        """Return the block's input for the tokens `x`. Tokens may be added or dropped."""
        return x

    def attention_norm(self, h: Tensor) -> Tensor:
        """Return the attention's input for `h`, the output of the first norm."""
        return h

    def qkv(self, h: Tensor, q: Tensor, k: Tensor, v: Tensor) -> QKV:
        """Return `q`, `k` and `v`, which were projected from `h`. `k` and `v` may gain tokens."""
        return q, k, v

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Return scaled dot-product attention. Only here, tensors are [B, heads, N, D / heads]."""
        if q.is_cpu and q.dtype == torch.bfloat16:  # torch's fused kernel takes 4 times as long
            return ((q * q.shape[-1] ** -0.5) @ k.contiguous().mT).softmax(-1) @ v
        return F.scaled_dot_product_attention(q, k, v)

    def projection(self, mixed: Tensor, out: Tensor) -> Tensor:
        """Return the attention's output. `out` is the projection of the heads' outputs `mixed`."""
        return out

    def mlp_norm(self, h: Tensor) -> Tensor:
        """Return the MLP's input for `h`, the output of the second norm."""
        return h

    def feed_forward(self, mlp: nn.Module, h: Tensor) -> Tensor:
        """Return the output of timm's `mlp` for `h`. Override it to act between its layers."""
        return mlp(h)

    def mlp(self, x: Tensor, out: Tensor) -> Tensor:
        """Return the residual that is added to the tokens `x`. `out` is the MLP's output."""
        return out


class Tuners(nn.ModuleDict):
    """A set of tuners, keyed by block index. One ViT can be used with any number of sets."""

    def __init__(self, tuners: Mapping[int, Tuner]) -> None:
        super().__init__({str(block): tuner for block, tuner in tuners.items()})

    def to_block_dict(self) -> dict[int, Tuner]:
        """Return the tuners in a dict with integer block indices as keys."""
        return {int(block): tuner for block, tuner in self.items()}  # type: ignore[misc]


class Prefix(Tuner):
    """Prefix tuning: `prefix` [B or 1, 2, L, D] is prepended to the projected keys and values."""

    def __init__(self, prefix: Tensor) -> None:
        super().__init__()
        self.prefix = prefix

    def qkv(self, h: Tensor, q: Tensor, k: Tensor, v: Tensor) -> QKV:
        return q, *prepend_prefix(self.prefix, k, v)


class LoRA(Tuner):
    """Adds h downᵀ up to the two `targets`, such as "qv". Both factors are [rank, 2, D]."""

    def __init__(self, down: Tensor, up: Tensor, targets: str) -> None:
        super().__init__()
        self.down = down
        self.up = up
        self.targets = targets

    def qkv(self, h: Tensor, q: Tensor, k: Tensor, v: Tensor) -> QKV:
        projections = {"q": q, "k": k, "v": v}
        for name, down, up in zip(
            self.targets, self.down.unbind(1), self.up.unbind(1), strict=True
        ):
            projections[name] = projections[name] + linear(linear(h, down), up.T)
        return projections["q"], projections["k"], projections["v"]


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Apply a linear map in the dtype of `x`, casting the fp32 `weight` and `bias` to it."""
    return F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))


def prepend_prefix(prefix: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Return `k` and `v` [B, N, D] with the two halves of `prefix` [B or 1, 2, L, D] prepended."""
    k_prefix, v_prefix = prefix.to(k.dtype).expand(k.shape[0], -1, -1, -1).unbind(1)
    return torch.cat([k_prefix, k], dim=1), torch.cat([v_prefix, v], dim=1)

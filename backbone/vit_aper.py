"""APER (Zhou et al., IJCV 2024): the features of a tuned and a pretrained ViT, and its tuners.

Shapes: B images, N tokens, D the width, L prompt tokens.
"""

from typing import Any

import torch
from torch import Tensor, nn

from backbone.heads import CosineHead, ScaledCosineHead
from backbone.network import HeadNetwork
from backbone.tuners import QKV, Tuner, Tuners
from backbone.vit import ViT


class APERNet(HeadNetwork[ScaledCosineHead]):
    """Trains through `fc`, and evaluates by the `prototypes` of the concatenated features."""

    def __init__(
        self, vit: ViT, class_count: int, tuners: Tuners | None, pretrained: ViT | None = None
    ) -> None:
        """Pass a frozen ViT as `pretrained` if the weights of `vit` are trainable."""
        super().__init__()
        self.backbone = vit
        self.tuners = tuners
        self.pretrained = pretrained
        self.fc = ScaledCosineHead(vit.width, class_count)
        self.prototypes = CosineHead(2 * vit.width, class_count).requires_grad_(False)

    def extract_tuned_features(self, images: Tensor) -> Tensor:
        """Return the CLS feature [B, D] of `images` under the tuned ViT."""
        return self.backbone(images, self.tuners)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        features = self.extract_tuned_features(images)
        if self.training:
            return {"logits": self.fc(features), "features": features}
        features = torch.cat([(self.pretrained or self.backbone)(images), features], 1)
        return {"logits": self.prototypes(features), "features": features}


class PromptTokens(Tuner):
    """VPT: appends [L, D] prompt tokens, which replace those of an earlier block."""

    def __init__(self, vit: ViT, length: int) -> None:
        super().__init__()
        self.own = vit.num_prefix_tokens + vit.grid[0] * vit.grid[1]
        self.prompt = nn.Parameter(torch.zeros(length, vit.width))

    def tokens(self, x: Tensor) -> Tensor:
        return torch.cat([x[:, : self.own], self.prompt.to(x.dtype).expand(x.shape[0], -1, -1)], 1)


class ScaleShift(nn.Module):
    """A trainable scale and shift per channel."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(1 + 0.02 * torch.randn(width))
        self.shift = nn.Parameter(0.02 * torch.randn(width))

    def forward(self, x: Tensor) -> Tensor:
        # Subtract 1 before the cast: bf16 would round away the trained part of a scale near 1.
        return torch.addcmul(x, x, (self.scale - 1).to(x.dtype)).add_(self.shift.to(x.dtype))


class SSF(Tuner):
    """A scale and a shift after each of a block's norms and linear layers."""

    def __init__(self, width: int, hidden_width: int) -> None:
        super().__init__()
        self.norm1, self.q, self.k, self.v, self.proj, self.norm2, self.fc1, self.fc2 = map(
            ScaleShift, [*[width] * 6, hidden_width, width]
        )

    def attention_norm(self, h: Tensor) -> Tensor:
        return self.norm1(h)

    def qkv(self, h: Tensor, q: Tensor, k: Tensor, v: Tensor) -> QKV:
        return self.q(q), self.k(k), self.v(v)

    def projection(self, mixed: Tensor, out: Tensor) -> Tensor:
        return self.proj(out)

    def mlp_norm(self, h: Tensor) -> Tensor:
        return self.norm2(h)

    def feed_forward(self, mlp: Any, h: Tensor) -> Tensor:
        return self.fc2(mlp.fc2(mlp.norm(mlp.act(self.fc1(mlp.fc1(h))))))


class SSFNet(APERNet):
    """APER with SSF, which is also applied after the patch embedding and the final norm."""

    def __init__(self, vit: ViT, class_count: int) -> None:
        tuners = {
            i: SSF(vit.width, block.mlp.fc1.out_features) for i, block in enumerate(vit.blocks)
        }
        super().__init__(vit, class_count, Tuners(tuners))
        self.patches = ScaleShift(vit.width)
        self.norm = ScaleShift(vit.width)

    def extract_tuned_features(self, images: Tensor) -> Tensor:
        vit = self.backbone
        x = vit.walk(vit.embed(images, self.patches), self.tuners)
        return self.norm(vit.apply_final_norm(x[:, 0]))

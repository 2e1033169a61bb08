"""The bottleneck adapter, which several methods add in parallel to each block's MLP."""

import torch.nn.functional as F
from torch import Tensor, nn

from backbone.tuners import Tuner, Tuners, linear
from backbone.vit import ViT


class Adapter(Tuner):
    """AdaptFormer's bottleneck, in parallel to a block's MLP. Its initial output is zero."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.down = nn.Linear(width, hidden)
        self.up = nn.Linear(hidden, width)
        for parameter in (self.down.bias, self.up.weight, self.up.bias):
            nn.init.zeros_(parameter)

    def mlp(self, x: Tensor, out: Tensor) -> Tensor:
        hidden = F.dropout(linear(x, self.down.weight, self.down.bias).relu(), 0.1, self.training)
        return out + 0.1 * linear(hidden, self.up.weight, self.up.bias)


def create_adapters(vit: ViT, hidden_width: int) -> Tuners:
    """Return an `Adapter` of width `hidden_width` for each block of `vit`."""
    return Tuners({i: Adapter(vit.width, hidden_width) for i in range(len(vit.blocks))})

"""The optimizer and the per-epoch learning rates of one training stage."""

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    """An optimizer's name, its weight decay, and one learning rate for each epoch."""

    optimizer: str
    weight_decay: float
    rates: Sequence[float]
    smooth: bool = False
    """Interpolate at each step towards the next epoch's rate, or towards 0 in the last epoch."""

    def get_learning_rate(self, epoch: int, epoch_fraction: float) -> float:
        """Return the learning rate after `epoch_fraction` of the steps of `epoch`."""
        rate, next_rate = [*self.rates[epoch : epoch + 2], 0.0][:2]
        return rate + (next_rate - rate) * epoch_fraction * self.smooth


def get_cosine_rate(epoch: int, base_rate: float, epoch_count: int, min_rate: float = 0.0) -> float:
    """Return the rate of `epoch` under cosine annealing from `base_rate` to `min_rate`."""
    return min_rate + (base_rate - min_rate) * (1 + math.cos(math.pi * epoch / epoch_count)) / 2


def get_coda_cosine_rate(epoch: int, base_rate: float, epoch_count: int) -> float:
    """Return the rate of `epoch` under CODA-Prompt's quarter cosine, which starts an epoch late."""
    angle = 99 * math.pi * max(epoch - 1, 0) / (200 * max(epoch_count - 1, 1))
    return base_rate * math.cos(angle)


def get_step_rate(epoch: int, base_rate: float, milestones: Sequence[int], decay: float) -> float:
    """Return `base_rate`, multiplied by `decay` for each of the `milestones` up to `epoch`."""
    return base_rate * decay ** sum(epoch >= milestone for milestone in milestones)


def list_cosine_rates(base_rate: float, epoch_count: int) -> list[float]:
    """Return `get_cosine_rate` for each epoch."""
    return [get_cosine_rate(epoch, base_rate, epoch_count) for epoch in range(epoch_count)]


def list_step_rates(
    base_rate: float, epoch_count: int, milestones: Sequence[int], decay: float
) -> list[float]:
    """Return `get_step_rate` for each epoch."""
    return [get_step_rate(epoch, base_rate, milestones, decay) for epoch in range(epoch_count)]

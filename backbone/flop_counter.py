"""Counts the FLOPs of the ViT's blocks as they run, without synchronizing the device."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from torch import nn


@dataclass
class FlopCounter:
    flops: float = 0.0


_active_counter: ContextVar[FlopCounter | None] = ContextVar("flop_counter", default=None)


def get_flop_counter() -> FlopCounter | None:
    """Return the counter of the innermost `count_flops` context, or None outside of one."""
    return _active_counter.get()


@contextmanager
def count_flops() -> Iterator[FlopCounter]:
    """Yield a new active counter. On exit, add its total to the enclosing counter."""
    outer_counter = _active_counter.get()
    counter = FlopCounter()
    token = _active_counter.set(counter)
    try:
        yield counter
    finally:
        _active_counter.reset(token)
        if outer_counter:
            outer_counter.flops += counter.flops


def count_parameters(module: nn.Module, trainable: bool = False) -> int:
    """Return the number of parameter values in `module`, or only of the `trainable` ones."""
    return sum(p.numel() for p in module.parameters() if p.requires_grad or not trainable)

"""Collective operations among the processes of one run. They also work in a single process."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from utils.system.errors import UserError


def get_world_size() -> int:
    """Return the number of processes in the run."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def get_rank() -> int:
    """Return the index of this process in the run."""
    return dist.get_rank() if get_world_size() > 1 else 0


def all_gather_object[T](value: T) -> list[T]:
    """Return the `value` of every process, ordered by rank."""
    values: list[Any] = [value] * get_world_size()
    if get_world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def run_on_rank_zero[T](function: Callable[[], T]) -> T:
    """Call `function` on rank 0, and return its result or raise its error in every process."""
    if get_world_size() == 1:
        return function()
    result_and_error: list[Any] = [None, None]
    try:
        result_and_error[0] = None if get_rank() else function()
    except (UserError, OSError) as error:
        result_and_error[1] = error
    dist.broadcast_object_list(result_and_error)
    if result_and_error[1]:
        raise result_and_error[1]
    return result_and_error[0]


def batch_mean(x: Tensor) -> Tensor:
    """Return the mean of `x` [B, ...] over the global batch, of which `x` is this rank's shard.

    A loss needs it wherever one image's term depends on the other images.
    """
    local_mean = x.mean(0)
    if get_world_size() == 1:
        return local_mean
    total = x.detach().sum(0)
    sample_count = x.new_full((), len(x))
    dist.all_reduce(total)
    dist.all_reduce(sample_count)
    return total / sample_count + (local_mean - local_mean.detach())


def all_gather_with_grad(x: Tensor, global_batch_size: int) -> Tensor:
    """Return the rows `x` of all processes, for a loss on pairs of images.

    Every process computes the full loss but differentiates only its own rows, so their gradient is
    scaled by `global_batch_size / len(x)` to compensate for the averaging of gradients.
    """
    if len(x) == global_batch_size:
        return x
    shards = [shard.to(x.device) for shard in all_gather_object(x.detach().cpu())]
    shards[get_rank()] = x.detach() + global_batch_size / len(x) * (x - x.detach())
    return torch.cat(shards)

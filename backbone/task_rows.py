"""Parameters whose rows belong to tasks, and the sizes of prompt pools."""

import logging
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

log = logging.getLogger("iprompt")

MIN_TASK_CAPACITY = 16


class TaskRows(nn.Module):
    """A zero-initialized parameter in which only the current task's rows are trainable.

    Calling the module returns its value. The frozen rows are read from a copy that the optimizer
    never sees, so weight decay and momentum cannot change them. The shape is constant, so one
    compiled network serves every task.
    """

    frozen_weight: Tensor
    trainable_mask: Tensor

    def __init__(self, rows: int, *shape: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(rows, *shape))
        self.register_buffer("frozen_weight", torch.zeros(rows, *shape), persistent=False)
        mask = torch.ones(rows, *[1] * len(shape), dtype=torch.bool)
        self.register_buffer("trainable_mask", mask, persistent=False)

    def forward(self) -> Tensor:
        return torch.where(self.trainable_mask, self.weight, self.frozen_weight)

    @torch.no_grad()
    def open(self, rows: slice, start: Tensor | None = None) -> None:
        """Make only `rows` trainable, and initialize them with `start` if it is given."""
        self.commit_rows()
        if start is not None:
            self.weight[rows] = start.to(self.weight.device)
        self.frozen_weight.copy_(self.weight)
        self.trainable_mask.fill_(False)
        self.trainable_mask[rows] = True

    def init_orthonormal_rows(self, rows: slice) -> None:
        """Make only `rows` trainable, as random unit vectors orthogonal to the earlier rows.

        If the width is too small for all earlier rows, the most recent ones are used.
        """
        earlier_rows = self().detach()[: rows.start].flatten(1).cpu()
        row_count = rows.stop - rows.start
        width = earlier_rows.shape[1]
        new_rows = torch.randn(row_count, width)
        if row_count <= width:
            recent_rows = earlier_rows[max(0, len(earlier_rows) + row_count - width) :]
            new_rows = torch.linalg.qr(torch.cat([recent_rows, new_rows]).T).Q.T[-row_count:]
        self.open(rows, F.normalize(new_rows).reshape(row_count, *self.weight.shape[1:]))

    @torch.no_grad()
    def commit_rows(self) -> None:
        """Copy the frozen rows back into `weight`, and make all rows trainable."""
        self.weight.copy_(self())
        self.trainable_mask.fill_(True)

    def grow_to(self, *sizes: int) -> None:
        """Zero-pad the leading dimensions to at least `sizes`. Optimizers must be created later."""
        self.weight = pad_parameter(self.weight, sizes)
        self.frozen_weight = pad_to(self.frozen_weight, self.weight.shape)
        self.trainable_mask = pad_to(self.trainable_mask, self.weight.shape[:1], True)


def pad_to(tensor: Tensor, sizes: Sequence[int], value: float = 0) -> Tensor:
    """Return `tensor` with its leading dimensions padded with `value` to at least `sizes`."""
    shape = [*map(max, tensor.shape, sizes), *tensor.shape[len(sizes) :]]
    if shape == list(tensor.shape):
        return tensor
    padded = tensor.new_full(shape, value)
    padded[tuple(map(slice, tensor.shape))] = tensor
    return padded


def pad_parameter(parameter: nn.Parameter, sizes: Sequence[int]) -> nn.Parameter:
    """Return `parameter` if it has at least `sizes`, and otherwise a zero-padded copy."""
    padded = pad_to(parameter.detach(), sizes)
    is_unchanged = padded.shape == parameter.shape
    return parameter if is_unchanged else nn.Parameter(padded, parameter.requires_grad)


def find_task_rows(network: nn.Module) -> list[TaskRows]:
    """Return every `TaskRows` module in `network`."""
    return [module for module in network.modules() if isinstance(module, TaskRows)]


def commit_all_rows(network: nn.Module) -> None:
    """Call `commit_rows` on every `TaskRows` module in `network`."""
    for task_rows in find_task_rows(network):
        task_rows.commit_rows()


def get_task_capacity(task_index: int, task_count: int) -> int:
    """Return the number of tasks to allocate rows for during task `task_index` of `task_count`.

    The capacity doubles, so the cost follows the tasks seen so far and recompilations are rare.
    """
    return min(task_count, max(MIN_TASK_CAPACITY, 1 << task_index.bit_length()))


def get_extended_pool_size(size: int, task_count: int) -> int:
    """Return the pool size at which the rows of task `task_count` start where `size` rows end."""
    return -(-max(size, task_count) * (task_count + 1) // task_count)


def get_pool_size(requested_size: int, task_count: int) -> int:
    """Return `requested_size`, increased with a warning if it leaves a task without a row."""
    if task_count > requested_size:
        message = "%d tasks but a pool of %d: the pool grows to one row per task."
        log.warning(message, task_count, requested_size)
    return max(requested_size, task_count)

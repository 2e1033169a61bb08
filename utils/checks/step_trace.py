"""Traces the operators of a loss, to verify without a GPU that a CUDA graph can replay it."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from utils.engine.loader import Batch, BatchFunction

HOST_FUNCTIONS = {"cpu", "numpy", "tolist", "__array__", "tensor", "from_numpy"}
HOST_SYNC_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class _HostTransferGuard(TorchFunctionMode):
    """Rejects the transfers that run no operator when all tensors are on the CPU."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ in HOST_FUNCTIONS:
            raise AssertionError(f"the loss calls {func.__name__}, which copies through the host")
        return func(*args, **kwargs or {})


class OperatorTrace(TorchDispatchMode):
    """Records each operator with its scalar arguments and the origin of its tensor arguments."""

    def __init__(self, batch: Batch) -> None:
        super().__init__()
        self.calls: list[tuple[object, ...]] = []
        self._tensors = [batch.images, batch.labels]  # referenced, so that no id is reused
        self._origins = {id(batch.images): "images", id(batch.labels): "labels"}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = tree_leaves((args, kwargs))
        has_mask = any(isinstance(a, Tensor) and a.dtype == torch.bool for a in arguments)
        is_integer_indexing = op is torch.ops.aten.index.Tensor and not has_mask
        if HOST_SYNC_TAGS & set(op.tags) and not is_integer_indexing:
            raise AssertionError(f"the loss calls {op}, which synchronizes with the host")
        self.calls.append((op, *map(self._describe, arguments)))
        result = op(*args, **kwargs or {})
        for index, output in enumerate(tree_leaves(result)):
            self._tensors.append(output)
            self._origins[id(output)] = f"output {index} of call {len(self.calls)}"
        return result

    def _describe(self, argument: object) -> object:
        if not isinstance(argument, Tensor):
            return argument
        self._tensors.append(argument)
        return self._origins.get(id(argument), f"address {argument.data_ptr():#x}")


class StaticLossVerifier:
    """Wraps one stage's loss, and raises if two steps with the same batch size differ.

    The first step is exempt, because a graph is captured only after a warm-up.
    """

    def __init__(self, compute_loss: BatchFunction) -> None:
        self.comparison_count = 0
        self._compute_loss = compute_loss
        self._traces: dict[int, OperatorTrace] = {}

    def __call__(self, batch: Batch) -> Tensor:
        with _HostTransferGuard(), OperatorTrace(batch) as trace:
            loss = self._compute_loss(batch)
        if batch.epoch or batch.step:
            expected = self._traces.setdefault(batch.size, trace)
            self.comparison_count += expected is not trace
            for pair in zip([*expected.calls, None], [*trace.calls, None], strict=False):
                if pair[0] != pair[1]:
                    raise AssertionError(
                        f"step {batch.step} of epoch {batch.epoch} calls {pair[1]}, "
                        f"where an earlier step called {pair[0]}"
                    )
        return loss

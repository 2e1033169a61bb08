"""Emulates CUDA's device rules on the CPU, to find tensors that a GPU run would leave behind."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakIdKeyDictionary

from utils.engine.learner import BaseLearner, GradientLearner
from utils.engine.loader import Batch

CPU = torch.device("cpu")
GPU = torch.device("cuda", 0)
DEVICE_PROPERTIES: dict[str, Callable[[torch.device], object]] = {
    "device": lambda device: device,
    "is_cpu": lambda device: device == CPU,
    "is_cuda": lambda device: device == GPU,
}
CROSS_DEVICE_FUNCTIONS = {"to", "type_as", "copy_", "__getitem__", "__setitem__"}


class FakeGpuMode(TorchFunctionMode):
    """Computes real values on the CPU, and tracks which tensors would be on the GPU."""

    def __init__(self) -> None:
        super().__init__()
        self._gpu_tensors = WeakIdKeyDictionary()

    def mark_as_gpu(self, value: Any) -> None:
        """Mark the tensors in `value`. Of a module, only the parameters and buffers are moved."""
        for leaf in tree_leaves(value):
            if isinstance(leaf, nn.Module):
                self.mark_as_gpu([*leaf.parameters(), *leaf.buffers()])
            elif isinstance(leaf, Tensor):
                self._gpu_tensors[leaf] = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        devices = [GPU if tensor in self._gpu_tensors else CPU for tensor in tensors]
        if name in DEVICE_PROPERTIES and devices:
            return DEVICE_PROPERTIES[name](devices[0])
        if name in ("numpy", "__array__") and GPU in devices:
            raise RuntimeError("numpy() is called on a cuda tensor; call cpu() first")
        has_cpu_array = any(t.ndim and d == CPU for t, d in zip(tensors, devices, strict=True))
        if name in CROSS_DEVICE_FUNCTIONS and not (name.endswith("item__") and devices[0] == CPU):
            device = devices[-1 if name in ("to", "type_as") else 0]
        elif GPU in devices and has_cpu_array:
            raise RuntimeError(f"{name} is called with tensors on both cuda and cpu")
        else:
            device = GPU if GPU in devices else CPU
        for leaf in leaves:
            device = torch.device(leaf) if _is_device(leaf) else device
        device = {"cpu": CPU, "cuda": GPU}.get(name, device)
        args, kwargs = tree_map(
            lambda leaf: CPU if _is_device(leaf) else leaf, (args, kwargs or {})
        )
        result = args[0] if name == "cuda" else func(*args, **kwargs)
        if tensors and result is tensors[0] and device.type != devices[0].type:
            result = result.clone()
        if device.type == "cuda":
            self.mark_as_gpu(result)
        return result


def _is_device(value: object) -> bool:
    is_name = isinstance(value, str) and value.partition(":")[0] in ("cpu", "cuda")
    return is_name or isinstance(value, torch.device)


@torch.no_grad()
def run_forward_on_fake_gpu(learner: BaseLearner, batch: Batch) -> None:
    """Run the test scores and the loss of `batch`, and raise if they mix devices.

    Afterwards `learner` has the fake GPU as its device, and so cannot be used.
    """
    learner.set_context(replace(learner.get_context(), device=GPU))
    with FakeGpuMode() as mode:
        mode.mark_as_gpu([vars(learner), batch.images, batch.labels])
        learner.get_network().eval()
        learner.compute_eval_scores(batch)
        if isinstance(learner, GradientLearner):
            learner.get_network().train()
            learner.loss(replace(batch, memo={}))

"""Measures a run's peak memory, the size of its state, and its inference FLOPs."""

import ctypes
import platform
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from utils.engine.learner import BaseLearner
from utils.engine.loader import Batch

PROCESS_DIRECTORY = Path("/proc/self")
FLOP_SAMPLE_COUNT = 4


def reset_peak_memory(device: torch.device) -> None:
    """Reset the peak memory counter of `device`, to exclude earlier runs in this process."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    elif platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
        with suppress(OSError):
            (PROCESS_DIRECTORY / "clear_refs").write_text("5")


def get_peak_memory_bytes(device: torch.device) -> int | None:
    """Return the peak size of a GPU's tensors, or the peak resident set size on a Linux CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type != "cpu" or not PROCESS_DIRECTORY.exists():
        return None
    match = re.search(r"VmHWM:\s*(\d+)", (PROCESS_DIRECTORY / "status").read_text())
    return 1024 * int(match[1]) if match else None


def count_state_bytes(learner: BaseLearner) -> int:
    """Return the size of the tensors and exemplars that `learner` stores between tasks."""
    tensors = (value for key, value in learner.state().items() if not key.startswith("."))
    return sum(tensor.nbytes for tensor in tensors) + learner.count_exemplar_bytes()


class _FlopCounterMode(TorchDispatchMode):
    """Applies torch's FLOP formulas without its module hooks, which fail on a parameter's view."""

    flops = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = op(*args, **kwargs or {})
        if formula := flop_registry.get(getattr(op, "overloadpacket", None)):
            self.flops += formula(*args, **kwargs or {}, out_val=output)
        return output


@torch.no_grad()
def count_inference_flops(learner: BaseLearner) -> float:
    """Return the mean FLOPs of the matrix products for one test image, without any cache."""
    context = learner.get_context()
    test_loader = context.evaluator.get_loaders(learner.count_started_tasks())[0]
    indices = np.linspace(0, len(test_loader.labels) - 1, FLOP_SAMPLE_COUNT).astype(int)
    loader = context.loader_factory.create_loader(
        test_loader.data[indices], test_loader.labels[indices]
    )
    batches = loader.iterate_epoch()
    images = torch.cat([batch.images for batch in batches]).split(1)
    with (
        torch.compiler.set_stance("force_eager"),
        sdpa_kernel(SDPBackend.MATH),
        _FlopCounterMode() as counter,
    ):
        for image in images:
            learner.logits(Batch(image, image.new_zeros(1).long(), is_full=False))
    return counter.flops / len(images)

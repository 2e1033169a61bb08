"""Compiles the ViT's blocks once for a whole run."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from backbone.block import Block
from utils.engine.loader import Batch

log = logging.getLogger("iprompt")

MIN_COMPILE_FLOPS = 1e16
"""The training FLOPs from which compilation saves more time than it takes."""


def should_compile(device: torch.device, flops: float) -> bool:
    """Return whether to compile a run of `flops`. A resumed run must get the same answer.

    A CPU spends its time in matrix products, which compilation does not accelerate.
    """
    return device.type == "cuda" and flops >= MIN_COMPILE_FLOPS and bool(find_spec("triton"))


def compile_blocks(network: nn.Module, **options: Any) -> None:
    """Compile each `Block` of `network` in place. `options` are passed to `torch.compile`."""
    log.info("Compiling %s: its first steps are slow.", type(network).__name__)
    for module in network.modules():
        if isinstance(module, Block):
            module.compile(dynamic=False, **options)


@contextmanager
def configure_dynamo(suppress_errors: bool = True) -> Iterator[None]:
    """Apply the options that compiled blocks need while they run.

    With `suppress_errors`, a block runs eagerly if it cannot be compiled, as without a C compiler.
    """
    config = import_module("torch._dynamo.config")
    dynamo_options = config.patch(
        # All blocks share one code object, which is recompiled for each tuner and each learner.
        recompile_limit=config.accumulated_recompile_limit,
        optimize_ddp=False,  # DDP wraps the loss function, which is not compiled
        suppress_errors=suppress_errors,
    )
    # A backward pass that is compiled lazily would raise where dynamo cannot suppress the error.
    autograd_config = import_module("torch._functorch.config")
    with dynamo_options, autograd_config.patch(force_non_lazy_backward_lowering=True):
        yield


def force_eager() -> Any:
    """Return a context in which compiled blocks run eagerly."""
    return torch.compiler.set_stance("force_eager")


def force_eager_for_partial_batch(batch: Batch) -> AbstractContextManager[object]:
    """Return `force_eager()` if `batch` is partial, because a new shape would recompile."""
    return nullcontext() if batch.is_full else force_eager()

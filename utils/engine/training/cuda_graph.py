"""Replays the forward and backward passes as a CUDA graph, which removes Python's overhead."""

import gc
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from contextvars import Context
from dataclasses import replace

import torch
from torch import Tensor, nn

from backbone.flop_counter import count_flops, get_flop_counter
from utils.engine.checkpoint.rng_state import get_rng_state, set_rng_state
from utils.engine.loader import Batch, BatchFunction

log = logging.getLogger("iprompt")

WARMUP_STEPS = 2
"""Eager steps of each batch size before its capture. They select and compile all kernels."""
MAX_RELATIVE_ERROR = 0.05
"""Between a replayed and an eager step. Atomic additions in reduced precision cause about 0.01."""


def supports_capture(device: torch.device) -> bool:
    """Return whether `device` is a GPU with enough free memory for a second set of activations."""
    if device.type != "cuda":
        return False
    return torch.cuda.mem_get_info(device)[0] >= torch.cuda.max_memory_allocated(device)


def capture_graph(function: Callable[[], None]) -> Callable[[], None]:
    """Capture the kernels that `function` launches, and return a function that replays them."""
    gc.collect()  # an autograd graph of an eager step would synchronize with the default stream
    graph = torch.cuda.CUDAGraph()
    # The outer context restores the current stream even if the capture fails.
    with (
        torch.cuda.stream(torch.cuda.current_stream()),
        torch.cuda.graph(graph, capture_error_mode="thread_local"),
    ):
        function()
    return graph.replay


class CapturedBackward:
    """The graph of `run_backward` for batches with the shape of `batch`."""

    def __init__(
        self, run_backward: BatchFunction, batch: Batch, parameters: Sequence[nn.Parameter]
    ) -> None:
        self._batch = replace(batch, images=batch.images.clone(), labels=batch.labels.clone())

        def run_on_static_batch() -> None:
            with count_flops() as counter:
                self._loss = run_backward(self._batch)
            self._flops = counter.flops

        # An empty context has no FLOP counter. The capture computes nothing.
        self._replay = Context().run(capture_graph, run_on_static_batch)
        self._gradients = [(parameter, parameter.grad) for parameter in parameters]

    def __call__(self, batch: Batch) -> Tensor:
        self._batch.images.copy_(batch.images)
        self._batch.labels.copy_(batch.labels)
        self._replay()
        for parameter, gradient in self._gradients:
            parameter.grad = gradient
        if counter := get_flop_counter():
            counter.flops += self._flops
        return self._loss.clone()


class CudaGraphStep:
    """Calls `run_backward`, or replays its graph once that has matched an eager call.

    Args:
        run_backward: Returns the loss of a batch, and sets the gradients of `parameters`.
        parameters: The trainable parameters. Their gradients must be None before each call.
        list_mutable_tensors: Returns the other tensors that `run_backward` may update in place.
    """

    def __init__(
        self,
        run_backward: BatchFunction,
        parameters: Sequence[nn.Parameter],
        list_mutable_tensors: Callable[[], list[Tensor]],
    ) -> None:
        self._run_backward = run_backward
        self._parameters = parameters
        self._list_mutable_tensors = list_mutable_tensors
        self._step_counts: Counter[int] = Counter()
        self._graphs: dict[int, CapturedBackward] = {}

    def __call__(self, batch: Batch) -> Tensor:
        if batch.size in self._graphs:
            return self._graphs[batch.size](batch)
        self._step_counts[batch.size] += 1
        is_warm = self._step_counts[batch.size] == WARMUP_STEPS + 1
        if is_warm and supports_capture(batch.images.device):
            return self._run_and_capture(batch)
        return self._run_backward(batch)

    def _run_and_capture(self, batch: Batch) -> Tensor:
        """Run an eager step, and keep a graph that reproduces it from the same initial state."""
        tensors = [t for t in self._list_mutable_tensors() if t.device == batch.images.device]
        restore_initial_state = _save_state(tensors, batch.images.device)
        loss = self._run_backward(batch)
        restore_final_state = _save_state(tensors, batch.images.device)
        gradients = [parameter.grad for parameter in self._parameters]
        expected = self._collect_outputs(loss, tensors)
        if not all(output.isfinite().all() for output in expected[:2]):
            self._step_counts[batch.size] -= 1  # fp16 has overflowed, so try the next batch
            return loss
        try:
            for parameter in self._parameters:
                parameter.grad = None
            graph = CapturedBackward(self._run_backward, batch, self._parameters)
            restore_initial_state()
            _assert_close(self._collect_outputs(Context().run(graph, batch), tensors), expected)
            self._graphs[batch.size] = graph
        except RuntimeError as error:
            log.warning("Training without a CUDA graph: %s", str(error).strip().splitlines()[0])
        restore_final_state()
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient
        return loss

    def _collect_outputs(self, loss: Tensor, tensors: list[Tensor]) -> list[Tensor]:
        """Return copies of the loss, of all gradients as one vector, and of `tensors`."""
        gradients = [p.grad.flatten() for p in self._parameters if p.grad is not None]
        return [loss.clone(), torch.cat(gradients), *(tensor.clone() for tensor in tensors)]


def _save_state(tensors: list[Tensor], device: torch.device) -> Callable[[], None]:
    """Return a function that restores `tensors` and the random generators to their values now."""
    copies = [tensor.clone() for tensor in tensors]
    rng_state = get_rng_state(device)

    @torch.no_grad()
    def restore_state() -> None:
        for tensor, copy in zip(tensors, copies, strict=True):
            tensor.copy_(copy)
        set_rng_state(rng_state, device)

    return restore_state


def _assert_close(actual: list[Tensor], expected: list[Tensor]) -> None:
    for actual_value, expected_value in zip(actual, expected, strict=True):
        if actual_value.equal(expected_value):
            continue
        difference = (actual_value.float() - expected_value.float()).norm()
        relative_error = float(difference / expected_value.float().norm())
        if not relative_error <= MAX_RELATIVE_ERROR:
            raise RuntimeError(f"a replayed step has a relative error of {relative_error:.2g}")

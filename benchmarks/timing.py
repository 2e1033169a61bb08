"""Timers for the toolbox's workers and for PILOT's."""

import gc
import time
import traceback
from collections.abc import Callable, Iterable
from statistics import median
from typing import Any

import torch


class MeasurementComplete(Exception):
    """Interrupts a training loop that has taken all the steps that a measurement needs."""


class StepTimer:
    """Times `step_count` steps that follow `warmup_count` others, and synchronizes only twice."""

    def __init__(self, device: torch.device, warmup_count: int, step_count: int) -> None:
        self.seconds_per_step: float | None = None
        """None until the last step is recorded."""
        self._device = device
        self._step_count = step_count
        self._timed_count = -warmup_count
        self._start_time = read_clock(device)

    def record_step(self) -> None:
        """Count a step that has just ended."""
        self._timed_count += 1
        if self._timed_count == 0:
            self._start_time = read_clock(self._device)
        elif self._timed_count == self._step_count:
            self.seconds_per_step = (read_clock(self._device) - self._start_time) / self._step_count


def read_clock(device: torch.device) -> float:
    """Wait for the queued work of `device`, and return `time.perf_counter()`."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def measure_seconds(
    function: Callable[[], object],
    device: torch.device,
    repeat_count: int,
    warmup_count: int = 1,
    call_count: int = 1,
) -> float:
    """Return the median seconds per call of `function`. Each timing covers `call_count` calls."""
    durations = []
    for _ in range(warmup_count + repeat_count):
        start_time = read_clock(device)
        for _ in range(call_count):
            function()
        durations.append(read_clock(device) - start_time)
    return median(durations[warmup_count:]) / call_count


def get_steps_per_timing(device: torch.device) -> int:
    """Return the number of steps to time together. A GPU needs a queue of them to stay busy."""
    return 1 if device.type == "cpu" else 20


def measure_each(
    measure: Callable[[str], dict[str, Any]], names: Iterable[str]
) -> dict[str, dict[str, Any]]:
    """Return `measure(name)` by name. A failure gives its traceback as "error", and no values."""
    results = {}
    for name in names:
        try:
            results[name] = measure(name)
        except Exception:
            results[name] = {"error": traceback.format_exc()}
        gc.collect()
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()  # the decision to capture a CUDA graph reads them
    return results

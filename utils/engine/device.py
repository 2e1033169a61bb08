"""Resolves the `device` and `precision` settings, and queries the resulting device."""

import os
import platform
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from backbone.onednn_linear import CPU_HAS_BF16
from utils.engine.gpu_support import validate_gpu_architecture, validate_gpu_driver
from utils.system.errors import UserError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def resolve_device(names: Sequence[str]) -> torch.device:
    """Return this process's device. The processes on a host take `names` in order."""
    process_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    requested_names = list(names)
    if process_count > 1 and names in (["auto"], ["cuda"]) and torch.cuda.is_available():
        names = [str(index) for index in range(process_count)]
    devices = [_parse_device(name) for name in names]
    required_count = max(process_count, len(devices))
    device_types = {device.type for device in devices}
    if required_count == 1 or device_types == {"cpu"}:
        return devices[0]
    if device_types != {"cuda"} or len(set(devices)) < required_count:
        raise UserError(
            f'"device" should give each of {required_count} processes its own CUDA GPU, '
            f"or all of them the CPU, got {requested_names}"
        )
    return devices[int(os.environ.get("LOCAL_RANK", 0)) if process_count > 1 else 0]


def validate_training_device(names: Sequence[str]) -> None:
    """Raise `UserError` if `names` is invalid, or if "auto" would skip an unusable GPU."""
    if resolve_device(names).type == "cpu" and "auto" in names:
        validate_gpu_driver()


def count_gpus() -> int:
    """Return the number of usable CUDA GPUs. `device_count` alone ignores the driver's version."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _parse_device(name: str) -> torch.device:
    has_mps = torch.backends.mps.is_available()
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
    if name in ("cpu", "-1"):
        return torch.device("cpu")
    if name == "mps" and has_mps:
        return torch.device("mps")
    index = "0" if name == "cuda" else name.removeprefix("cuda:")
    if not index.isdecimal() and name != "mps":
        raise UserError(f'"device" should be "auto", "cpu", "mps" or a GPU number, got "{name}"')
    if name != "mps" and not torch.cuda.is_available():
        validate_gpu_driver()
    if name == "mps" or int(index) >= count_gpus():
        raise UserError(
            f'"device" asks for GPU "{name}", which this machine lacks '
            f"({count_gpus()} CUDA GPUs); add --set device=cpu or --set device=auto"
        )
    validate_gpu_architecture(int(index))
    return torch.device("cuda", int(index))


def get_default_precision(device: torch.device) -> str:
    """Return the precision that "auto" means: a reduced one if `device` has native support."""
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"
    return "bf16" if device.type == "cpu" and CPU_HAS_BF16 else "fp32"


@contextmanager
def translate_oom_error() -> Iterator[None]:
    """Raise an out-of-memory error in this context as a `UserError`."""
    try:
        yield
    except RuntimeError as error:
        if "out of memory" not in str(error):  # only CUDA has an exception class for this
            raise
        raise UserError('the GPU ran out of memory; lower "batch_size"') from None


def get_device_name(device: torch.device) -> str:
    """Return the GPU's product name, or the CPU's architecture and thread count."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "cpu":
        return f"{platform.machine()} CPU (threads: {torch.get_num_threads()})"
    return device.type


def get_synchronized_time(device: torch.device) -> float:
    """Wait until `device` has finished its queued work, and return `time.perf_counter()`."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()

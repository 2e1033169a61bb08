"""Reads and writes a learner's state as a safetensors file with a checksum."""

import hashlib
from pathlib import Path

import safetensors.torch
import torch

from utils.engine.checkpoint.serialization import State
from utils.runs.records import FORMAT_VERSION
from utils.system.errors import UserError
from utils.system.files import write_atomically

CHECKSUM_KEY = ".sha256"
"""Files of formats 1 to 3 lack this key."""


def write_state(file: Path, state: State) -> None:
    """Write `state` to `file` atomically."""
    # safetensors rejects tensors that share memory, so each one is copied.
    tensors = {
        key: value.detach().to("cpu", copy=True).contiguous() for key, value in state.items()
    }
    tensors[CHECKSUM_KEY] = compute_checksum(tensors)
    metadata = {"format_version": str(FORMAT_VERSION)}
    write_atomically(file, safetensors.torch.save(tensors, metadata))


def read_state(file: Path, advice: str = "restore it, or retrain with --fresh") -> State:
    """Return the state in `file`. If it is damaged, raise a `UserError` that ends in `advice`."""
    try:
        state = safetensors.torch.load(file.read_bytes())
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"{file} is missing or damaged ({error}); {advice}") from None
    checksum = state.pop(CHECKSUM_KEY, None)
    if checksum is not None and checksum.tolist() != compute_checksum(state).tolist():
        raise UserError(f"{file} is damaged (its SHA-256 checksum does not match); {advice}")
    return state


def compute_checksum(state: State) -> torch.Tensor:
    """Return the SHA-256 of the keys, dtypes, shapes and bytes of the CPU tensors in `state`."""
    digest = hashlib.sha256()
    for key, tensor in sorted(state.items()):
        digest.update(f"{key} {tensor.dtype} {list(tensor.shape)}\n".encode())
        if tensor.numel():
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return torch.frombuffer(bytearray(digest.digest()), dtype=torch.uint8)

"""Seeds, saves and restores the global random generators of torch, NumPy and Python."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def seed_all(seed: int) -> None:
    """Seed all global generators with `seed`."""
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def get_rng_state(device: torch.device) -> dict[str, Any]:
    """Return the state of the host's generators and of the generator of `device`."""
    version, words, next_gaussian = random.getstate()
    state = {
        "cpu": torch.get_rng_state().numpy(),
        "numpy": np.random.get_state(legacy=False),
        "python": [version, np.array(words), next_gaussian],
    }
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device).numpy()
    return state


def set_rng_state(state: dict[str, Any], device: torch.device) -> None:
    """Restore a result of `get_rng_state`, which may come from another type of device."""
    torch.set_rng_state(torch.from_numpy(state["cpu"]))
    np.random.set_state(state["numpy"])
    version, words, next_gaussian = state["python"]
    random.setstate((version, tuple(words.tolist()), next_gaussian))
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(torch.from_numpy(state[device.type]), device)


@contextmanager
def preserve_rng_state() -> Iterator[None]:
    """Restore the state of the host's generators at the end of this context."""
    cpu = torch.device("cpu")
    state = get_rng_state(cpu)
    try:
        yield
    finally:
        set_rng_state(state, cpu)

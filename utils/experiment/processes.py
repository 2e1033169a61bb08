"""Starts or joins the process group of a distributed run."""

import logging
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessExitedException, ProcessRaisedException, spawn

from utils.engine.device import resolve_device
from utils.system.allocator import configure_allocator
from utils.system.errors import UserError

PROCESS_GROUP_TIMEOUT = timedelta(hours=2)  # the other ranks wait while rank 0 reads every image


def get_torchrun_world_size() -> int:
    """Return the number of processes that torchrun started, or 1 without torchrun."""
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


def is_rank_zero() -> bool:
    """Return whether this is rank 0. Unlike `ranks.get_rank`, it needs no process group."""
    return get_torchrun_world_size() == 1 or os.environ["RANK"] == "0"


def run_distributed[T](function: Callable[[], T], devices: list[str]) -> T:
    """Call `function` in each of torchrun's processes, or else in one process per device."""
    if get_torchrun_world_size() > 1:
        return _run_in_process_group(function, devices)
    if len(devices) == 1:
        return function()
    with (
        tempfile.TemporaryDirectory() as name,
        forward_sigterm(),
        _disable_logger("torch.multiprocessing.spawn"),  # it logs every terminated process
    ):
        directory = Path(name)
        try:
            spawn(_run_rank, (function, devices, directory), len(devices))
        except (ProcessExitedException, ProcessRaisedException) as error:
            for file in sorted(directory.glob("error-*")):
                raise pickle.loads(file.read_bytes()) from None
            if isinstance(error, ProcessRaisedException):
                raise
            raise UserError(f"{error}; the same command continues the run") from None
        return pickle.loads((directory / "result").read_bytes())


@contextmanager
def forward_sigterm() -> Iterator[None]:
    """Forward SIGTERM to the processes started in this context, and wait for them to exit."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    existing_children = set(multiprocessing.active_children())

    def terminate_children(*_: object) -> None:
        children = set(multiprocessing.active_children()) - existing_children
        for child in children:
            child.terminate()
        for child in children:
            child.join()
        signal.signal(signal.SIGTERM, previous_handler)
        signal.raise_signal(signal.SIGTERM)

    previous_handler = signal.signal(signal.SIGTERM, terminate_children)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def configure_worker(worker_count: int) -> None:
    """Set up a process that this project has started as one of `worker_count` on this host."""
    configure_allocator()
    torch.set_num_threads(max(1, torch.get_num_threads() // worker_count))


@contextmanager
def _disable_logger(name: str, disable: bool = True) -> Iterator[None]:
    logger = logging.getLogger(name)
    was_disabled = logger.disabled
    logger.disabled = was_disabled or disable
    try:
        yield
    finally:
        logger.disabled = was_disabled


def _run_rank(
    rank: int, function: Callable[[], object], devices: list[str], directory: Path
) -> None:
    """Run one spawned rank, and pickle its error or rank 0's result into `directory`."""
    world_size = len(devices)
    os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)))
    os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(world_size)))
    configure_worker(world_size)
    try:
        result = _run_in_process_group(
            function, devices, dist.FileStore(str(directory / "store"), world_size)
        )
    except (UserError, OSError) as error:
        partial_file = directory / f"part-{rank}"
        partial_file.write_bytes(pickle.dumps(error))
        partial_file.replace(directory / f"error-{rank}")
        sys.exit(1)
    if rank == 0:
        (directory / "result").write_bytes(pickle.dumps(result))


def _run_in_process_group[T](
    function: Callable[[], T], devices: list[str], store: dist.Store | None = None
) -> T:
    """Join the process group through `store` or torchrun's variables, and call `function`."""
    device = resolve_device(devices)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group(
        "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo",
        timeout=PROCESS_GROUP_TIMEOUT,
        world_size=get_torchrun_world_size(),
        rank=int(os.environ["RANK"]),
        store=store,
    )
    with _disable_logger("iprompt", not is_rank_zero()):
        result = function()
    dist.destroy_process_group()  # after a failure this could block indefinitely
    return result

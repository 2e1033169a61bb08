"""Runs jobs on this host, each in its own process, one at a time per device."""

import multiprocessing
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any

from utils.engine.device import count_gpus
from utils.experiment.jobs import Job, JobResult
from utils.experiment.processes import configure_worker, forward_sigterm
from utils.system.progress import console_enabled


def get_default_devices(configured: list[str]) -> list[str]:
    """Return all GPUs if `configured` is ["auto"] and there are any, and otherwise `configured`."""
    gpus = [str(gpu) for gpu in range(count_gpus())]
    return gpus if configured == ["auto"] and gpus else configured


def run_locally(jobs: Sequence[Job], devices: Sequence[str]) -> Iterator[tuple[Job, JobResult]]:
    """Yield each job with its result as it ends. A job killed by a signal is retried once."""
    with forward_sigterm():
        yield from _schedule_jobs(jobs, devices)


def _schedule_jobs(jobs: Sequence[Job], devices: Sequence[str]) -> Iterator[tuple[Job, JobResult]]:
    context = multiprocessing.get_context("spawn")
    pending_jobs = deque((job, False) for job in jobs)
    idle_devices = deque(devices)
    running: dict[Any, tuple[Any, Job, bool, str]] = {}
    while pending_jobs or running:
        while pending_jobs and idle_devices:
            job, is_retry = pending_jobs.popleft()
            device = idle_devices.popleft()
            receiver, sender = context.Pipe(duplex=False)
            process = context.Process(
                target=_run_worker, args=(job, device, len(devices), sender), daemon=True
            )
            process.start()
            sender.close()
            running[receiver] = process, job, is_retry, device
        for receiver in wait(list(running)):  # type: ignore[assignment]
            process, job, is_retry, device = running.pop(receiver)
            result: JobResult = "it was interrupted"
            with suppress(EOFError):
                result = receiver.recv()
            process.join()
            idle_devices.append(device)
            if process.exitcode < 0 and not is_retry:
                pending_jobs.append((job, True))
            elif process.exitcode:
                yield job, f"its process ended with status {process.exitcode}"
            else:
                yield job, result


def _run_worker(job: Job, device: str, worker_count: int, sender: Any) -> None:
    """Run `job` in a worker process without console output. The run has its own log file."""
    configure_worker(worker_count)
    console_enabled.set(False)
    with suppress(KeyboardInterrupt):
        sender.send(job(device))

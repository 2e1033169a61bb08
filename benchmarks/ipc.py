"""The protocol of a worker: `python -m WORKER JOB JSON` prints one line with its results."""

import json
import multiprocessing
import resource
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

RESULT_PREFIX = "MEASURED "


def run_job(jobs: Mapping[str, Callable[..., Mapping[str, Any] | None]]) -> None:
    """Call the one of `jobs` that the command line names, and send its result."""
    send_result(jobs[sys.argv[1]](**json.loads(sys.argv[2])) or {})


def send_result(values: Mapping[str, Any]) -> None:
    """Print `values` and the peak memory of the GPU, or else of this process, for the parent."""
    if torch.cuda.is_initialized():
        peak_bytes = torch.cuda.max_memory_reserved()
    else:
        unit_bytes = 1 if sys.platform == "darwin" else 1024
        peak_bytes = unit_bytes * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"\n{RESULT_PREFIX}{json.dumps({**values, 'gb': peak_bytes / 1e9})}", flush=True)


def use_fork_start_method() -> None:
    """Fork `DataLoader` workers. The default method imports torch again, which slows a baseline."""
    if sys.platform == "linux":
        multiprocessing.set_start_method("fork")

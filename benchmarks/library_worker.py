"""Times calls of the `iprompt` library. Like any library user, it keeps the default allocator."""

import shutil
import time
from contextlib import suppress
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import iprompt
from benchmarks.ipc import run_job
from benchmarks.timing import MeasurementComplete
from utils.engine.learner import BaseLearner


def measure_run(config: dict[str, Any]) -> dict[str, Any]:
    """Time a whole run of `config`."""
    start_time = time.perf_counter()
    (run,) = iprompt.train(config, fresh=True)
    return {
        "run_seconds": time.perf_counter() - start_time,
        "last_acc": run.results.last_acc,
        "stored_mb": _count_stored_mb(run.directory),
    }


def measure_tasks(config: dict[str, Any], task_count: int) -> dict[str, Any]:
    """Time the first `task_count` tasks of `config`, each with its evaluation and checkpoint."""
    incremental_train = BaseLearner.incremental_train
    boundary_times: list[float] = []

    def record_task_start(learner: BaseLearner, data_manager: Any) -> None:
        if len(boundary_times) == task_count:
            raise MeasurementComplete
        boundary_times.append(time.perf_counter())
        incremental_train(learner, data_manager)

    with TemporaryDirectory(dir=Path.cwd()) as output_directory:
        start_time = time.perf_counter()
        with (
            patch.object(BaseLearner, "incremental_train", record_task_start),
            suppress(MeasurementComplete),
        ):
            iprompt.train(config, output_dir=output_directory)
        boundary_times.append(time.perf_counter())
        return {
            "setup_seconds": boundary_times[0] - start_time,
            "task_seconds": [end - start for start, end in pairwise(boundary_times)],
            "stored_mb": _count_stored_mb(Path(output_directory)),
        }


def measure_extensions(config: dict[str, Any], task_directories: list[str]) -> dict[str, Any]:
    """Train `config`, then time `extend` on each of `task_directories` in turn."""
    task_seconds = []
    with TemporaryDirectory(dir=Path.cwd()) as output_directory:
        (run,) = iprompt.train(config, output_dir=output_directory)
        model = iprompt.load(run, lazy=True)
        for task_directory in task_directories:
            parent_directory = model.directory
            start_time = time.perf_counter()
            model.extend(task_directory, output_dir=output_directory)
            task_seconds.append(time.perf_counter() - start_time)
            shutil.rmtree(parent_directory)  # all checkpoints together could fill the disk
        return {"task_seconds": task_seconds, "stored_mb": _count_stored_mb(model.directory)}


def _count_stored_mb(directory: Path) -> float:
    return sum(path.stat().st_size for path in directory.rglob("*.safetensors")) / 1e6


if __name__ == "__main__":
    import_module("trainer")  # `iprompt.train` would import it inside a timing
    run_job({"run": measure_run, "tasks": measure_tasks, "extensions": measure_extensions})

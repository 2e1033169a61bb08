"""Runs jobs as one Slurm array, through submitit."""

import math
import os
import re
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from utils.experiment.jobs import Job, JobResult
from utils.system.errors import UserError
from utils.system.extras import require_packages
from utils.system.files import PACKAGE, ROOT

DEFAULT_OPTIONS = {"job_name": "iprompt", "gpus_per_node": 1, "cpus_per_task": 4, "time": 240}
MEMORY_OPTIONS = {"mem", "mem_per_cpu", "mem_per_gpu"}
BASE_MEMORY_GB = 16
"""A job's memory in addition to its `cache_gb`, for torch, the network and the batches."""


def _import_submitit() -> Any:
    """Import submitit without its logging setup, which would close every handler in the process."""
    previous_level = os.environ.get("SUBMITIT_LOG_LEVEL")
    os.environ["SUBMITIT_LOG_LEVEL"] = "NOCONFIG"
    try:
        return import_module("submitit")
    finally:
        del os.environ["SUBMITIT_LOG_LEVEL"]
        if previous_level is not None:
            os.environ["SUBMITIT_LOG_LEVEL"] = previous_level


class SlurmCluster:
    def __init__(self, options: Mapping[str, Any], log_directory: Path) -> None:
        """Configure submitit with the sbatch `options`, under submitit's names for them."""
        require_packages("--slurm", "submitit")
        if not shutil.which("sbatch"):
            raise UserError("--slurm needs sbatch, which is not on this machine's PATH")
        if re.search(r"[\x00-\x1f\x7f]", str(log_directory.absolute())):
            raise UserError(
                f'--slurm: "output_dir" has a control character: {str(log_directory)!r}'
            )
        submitit = _import_submitit()

        if not isinstance(options.get("time", 0), int):
            raise UserError(f'--slurm: "time" should be whole minutes, got "{options["time"]}"')
        gpu_options = {"gres", "gpus_per_task"} & options.keys()
        parameters: dict[str, Any] = (
            DEFAULT_OPTIONS | ({"gpus_per_node": 0} if gpu_options else {}) | dict(options)
        )
        self.has_gpus = bool(parameters["gpus_per_node"] or gpu_options)
        parameters["gpus_per_node"] = parameters["gpus_per_node"] or None
        option_names = {
            key.replace("-", "_")
            for key in [*parameters, *parameters.get("additional_parameters", {})]
        }
        self.has_memory_option = bool(option_names & MEMORY_OPTIONS)
        parameters.setdefault("wckey", None)  # some clusters reject submitit's default
        if parameters["cpus_per_task"]:  # srun does not inherit it in Slurm 22.05 and later
            cpu_option = f"--cpus-per-task={parameters['cpus_per_task']}"
            parameters["srun_args"] = [cpu_option, *parameters.get("srun_args", [])]
        setup = parameters.get("setup", [])
        export_command = f"export PYTHONPATH={shlex.quote(str(ROOT))}${{PYTHONPATH:+:$PYTHONPATH}}"
        setup = [setup] if isinstance(setup, str) else setup
        parameters["setup"] = setup if PACKAGE else [*setup, export_command]
        self.executor = submitit.SlurmExecutor(log_directory, max_num_timeout=20)
        try:
            self.executor.update_parameters(**parameters)
        except ValueError as error:
            raise UserError(f"--slurm: {' '.join(str(error).split())}") from None

    def run_jobs(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, JobResult]]:
        """Submit `jobs`, and yield each with its result as it ends. Preempted jobs are requeued."""
        from submitit.core.utils import FailedJobError, UncompletedJobError
        from submitit.helpers import as_completed

        if not self.has_memory_option:
            cache_gb = max(job.run.settings.cache_gb for job in jobs)
            self.executor.update_parameters(mem=f"{BASE_MEMORY_GB + math.ceil(cache_gb)}G")
        # Compute nodes are often offline, so the weights are fetched here.
        for run in {job.run.protocol["weights"]: job.run for job in jobs}.values():
            run.learner_class.build_network(run.settings)
        try:
            with self.executor.batch():
                submissions = {self.executor.submit(job, "auto"): job for job in jobs}
        except FailedJobError as error:
            raise UserError(f"Slurm refused the jobs: {error}") from None
        try:
            for completed in as_completed(list(submissions), poll_frequency=2):
                try:
                    result = completed.result()
                except UncompletedJobError:
                    result = f"it crashed or was cancelled; see {completed.paths.stderr}"
                yield submissions[completed], result
        except KeyboardInterrupt:
            for submitted in submissions:
                submitted.cancel(check=False)
            raise

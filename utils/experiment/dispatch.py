"""Executes an experiment's runs in this process, in one process per device, or on Slurm."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from utils.engine.device import validate_training_device
from utils.engine.settings import RuntimeSettings
from utils.experiment.config import Config
from utils.experiment.experiment import Experiment
from utils.experiment.fairness import plan_experiment
from utils.experiment.jobs import Job, TrainFunction
from utils.experiment.local import get_default_devices, run_locally
from utils.experiment.prepare import find_finished_directories
from utils.experiment.slurm import SlurmCluster
from utils.runs.log import attach_log_handlers
from utils.system.errors import UserError


@dataclass(frozen=True)
class ExperimentResult:
    directories: list[Path]
    failures: list[str]
    output_dir: Path


def execute_experiment(
    experiment: Experiment,
    train: TrainFunction,
    fresh: bool = False,
    reuse: bool = False,
    devices: Sequence[str | int] | None = None,
    slurm: Mapping[str, Any] | None = None,
) -> ExperimentResult:
    """Train the unfinished runs of `experiment`.

    If `devices` and `slurm` are None, they train in this process. An empty `devices` selects the
    configured devices or all GPUs.
    """
    values = experiment.first_config_values
    runtime = RuntimeSettings.parse(
        {key: values[key] for key in values.keys() & {"output_dir", "device"}}
    )
    output_dir = Path(runtime.output_dir).expanduser()
    if devices is None and slurm is None:
        runs = plan_experiment(experiment)
        return ExperimentResult(train(list(runs.values()), fresh, reuse), [], output_dir)
    if fresh:
        raise UserError('--fresh and runs as jobs exclude each other; set another "prefix" instead')
    if devices and slurm is not None:
        raise UserError("--devices and --slurm exclude each other")
    cluster = None if slurm is None else SlurmCluster(slurm, output_dir / "slurm")
    job_devices = (
        ["cpu"] if cluster else list(map(str, devices or get_default_devices(runtime.device)))
    )
    for device in job_devices:
        validate_training_device([device])

    def get_job_overrides(config: Config) -> dict[str, Any]:
        """Fix the precision before a node is assigned, because it is part of a run's identity."""
        is_automatic = config.merge_layers().get("precision", "auto") == "auto"
        uses_gpus = cluster and cluster.has_gpus
        precision = {"precision": "bf16"} if is_automatic and uses_gpus else {}
        return {"device": job_devices[0]} | precision

    runs = plan_experiment(experiment.with_overrides(get_job_overrides))
    with attach_log_handlers():
        finished_directories = find_finished_directories(list(runs.values()), reuse)
    directories = dict(zip(runs, finished_directories, strict=True))
    pending_jobs = [
        Job(name, runs[name], train, reuse) for name, path in directories.items() if not path
    ]
    print(
        f"{len(runs)} runs, {len(runs) - len(pending_jobs)} finished already. Logs: {output_dir}",
        flush=True,
    )
    failures = []
    completed_jobs = (
        cluster.run_jobs(pending_jobs)
        if cluster and pending_jobs
        else run_locally(pending_jobs, job_devices)
    )
    for job_number, (job, result) in enumerate(completed_jobs, 1):
        if isinstance(result, Path):
            directories[job.name] = result
            result = "finished"
        else:
            failures.append(f"{job.name} ({result})")
        print(f"[{job_number}/{len(pending_jobs)}] {job.name}: {result}", flush=True)
    return ExperimentResult([path for path in directories.values() if path], failures, output_dir)

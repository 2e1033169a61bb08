"""The public interface, for using the toolbox and for writing a method.

Importing it loads no torch and changes no process state. The names under `TYPE_CHECKING` are
imported on first use.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from utils.experiment.config import ConfigLike, format_config_name, load_config, to_json_values
from utils.experiment.experiment import Experiment
from utils.system.code_fingerprint import get_public_modules
from utils.system.errors import PartialFailure, UserError, format_truncated_list
from utils.system.files import METHODS, PACKAGE, list_builtin_names
from utils.system.version import VERSION

if TYPE_CHECKING:
    from backbone.adapter import Adapter
    from backbone.heads import CosineHead, LinearHead
    from backbone.statistics import ClassStatistics
    from backbone.task_rows import TaskRows
    from backbone.tuners import Prefix, Tuner, Tuners, linear
    from backbone.vit import ViT
    from backbone.vit_classifier import Classifier
    from backbone.vit_weights import load_vit
    from utils.engine.learner import (
        BaseLearner,
        GradientLearner,
        QueryLearner,
        RehearsalLearner,
        RehearsalSettings,
    )
    from utils.engine.loader import Batch
    from utils.engine.ranks import batch_mean
    from utils.engine.settings import LearnerSettings, Schedule, TrainSettings
    from utils.factory import learner_class
    from utils.report.page import Report
    from utils.runs.records import Results
    from utils.runs.stored import StoredRun
    from utils.trained.evaluation import Evaluation
    from utils.trained.model import Model, Prediction

__version__ = VERSION
__all__ = [
    "Adapter",
    "BaseLearner",
    "Batch",
    "ClassStatistics",
    "Classifier",
    "CosineHead",
    "Evaluation",
    "GradientLearner",
    "LearnerSettings",
    "LinearHead",
    "Model",
    "PartialFailure",
    "Prediction",
    "Prefix",
    "QueryLearner",
    "RehearsalLearner",
    "RehearsalSettings",
    "Report",
    "Results",
    "Schedule",
    "StoredRun",
    "TaskRows",
    "TrainSettings",
    "Tuner",
    "Tuners",
    "UserError",
    "ViT",
    "available",
    "batch_mean",
    "check",
    "compare",
    "learner_class",
    "linear",
    "load",
    "load_vit",
    "report",
    "study",
    "sweep",
    "train",
]

PathLike = str | os.PathLike[str]
Presets = str | Sequence[PathLike]
Devices = Sequence[str | int] | None


def train(
    config: ConfigLike,
    /,
    *,
    presets: Presets = (),
    fresh: bool = False,
    reuse: bool = False,
    **settings: Any,
) -> list[StoredRun]:
    """Train or resume one run per seed. `config` is a built-in name, a file or a dict of keys.

    `presets` and then `settings` override it. `fresh` trains from scratch in a new directory, and
    `reuse` accepts a stored run although the code has changed.
    """
    experiment = Experiment("", [[("", load_config(config, presets, settings))]])
    from utils.experiment.dispatch import execute_experiment
    from utils.experiment.processes import is_rank_zero
    from utils.runs.stored import StoredRun

    directories = execute_experiment(experiment, _train_runs, fresh, reuse).directories
    return [StoredRun.find(directory) for directory in directories] if is_rank_zero() else []


def compare(
    configs: Sequence[ConfigLike],
    /,
    *,
    presets: Presets = (),
    grid: Mapping[str, Sequence[Any]] | None = None,
    fresh: bool = False,
    reuse: bool = False,
    devices: Devices = None,
    slurm: Mapping[str, Any] | None = None,
    out: PathLike | None = None,
    **settings: Any,
) -> Report:
    """Train the runs of `configs`, which must have the same protocol, and return their report.

    `grid` repeats the comparison for each combination of its values. With `devices` or `slurm` the
    runs are jobs. If some jobs fail, the `result` of the `PartialFailure` reports the others.
    """
    config_list = [configs] if isinstance(configs, str) else configs
    if not config_list:
        raise UserError("a comparison needs at least one config")
    named_configs = [
        (format_config_name(config), load_config(config, presets, settings))
        for config in config_list
    ]
    experiment = Experiment("Comparison", [named_configs])
    return _execute_and_report(
        experiment.expand_grid(to_json_values(grid or {})), fresh, reuse, devices, slurm, out
    )


def sweep(config: ConfigLike, /, grid: Mapping[str, Sequence[Any]], **options: Any) -> Report:
    """Call `compare` for one config over `grid`, with one job at a time per device."""
    devices = options.pop("devices", None) or []
    return compare([config], grid=grid, devices=devices, **options)


def study(
    name: PathLike,
    /,
    *,
    only: Sequence[str] = (),
    presets: Presets = (),
    grid: Mapping[str, Sequence[Any]] | None = None,
    fresh: bool = False,
    reuse: bool = False,
    devices: Devices = None,
    slurm: Mapping[str, Any] | None = None,
    out: PathLike | None = None,
    **settings: Any,
) -> Report:
    """Train and report each comparison of a built-in study or a study file, as `compare` does."""
    from utils.experiment.study import load_study

    experiment = load_study(os.fspath(name), presets, settings, only)
    return _execute_and_report(
        experiment.expand_grid(to_json_values(grid or {})), fresh, reuse, devices, slurm, out
    )


def report(*folders: PathLike, out: PathLike | None = None, stored: bool = False) -> Report:
    """Write tables and figures for the finished runs in or below the directories `folders`.

    `stored` adds the project's stored runs that have the same protocol and data.
    """
    from utils.report.page import write_report

    return write_report([Path(path).expanduser() for path in folders], "Report", out, stored=stored)


def load(run: PathLike | StoredRun, /, *, lazy: bool = False, **settings: Any) -> Model:
    """Load a run's directory, or a parent of exactly one run. `lazy` defers loading the model."""
    from utils.runs.stored import StoredRun
    from utils.trained.model import Model

    stored_run = run if isinstance(run, StoredRun) else StoredRun.find(Path(run))
    model = Model(stored_run, to_json_values(settings), _train_runs)
    if not lazy:
        model.load_learner()
    return model


def check(method: PathLike, /, **settings: Any) -> dict[str, str | None]:
    """Run the learner checks on `method`, and return each check's failure message or None."""
    from utils.checks.suite import run_checks

    return run_checks(os.fspath(method), to_json_values(settings))


def available() -> dict[str, list[str]]:
    """Return the names of the built-in methods, configs, presets, studies and data sets."""
    from utils.data.sources import SOURCES

    patterns = {"methods": METHODS, "configs": "exps/*.json"}
    patterns |= {"presets": "exps/presets/*.json", "studies": "exps/studies/*.json"}
    names = {kind: list_builtin_names(pattern) for kind, pattern in patterns.items()}
    return names | {"data sets": [*SOURCES, "folder"]}


def _train_runs(runs: Sequence[Any], fresh: bool, reuse: bool) -> list[Path]:
    """Call `trainer.train`. It is imported here so that prediction does not import it."""
    from trainer import train

    return train(runs, fresh, reuse)


def _execute_and_report(
    experiment: Experiment,
    fresh: bool,
    reuse: bool,
    devices: Devices,
    slurm: Mapping[str, Any] | None,
    out: PathLike | None,
) -> Report:
    """Train the runs of `experiment` and write their report. Raise if a job failed."""
    from utils.experiment.dispatch import execute_experiment
    from utils.experiment.processes import is_rank_zero
    from utils.report.page import write_report

    result = execute_experiment(experiment, _train_runs, fresh, reuse, devices, slurm)
    directories = result.directories if is_rank_zero() else []
    written_report = write_report(directories, experiment.title, out, result.output_dir)
    if failures := result.failures:
        summary = f"{len(failures)} runs failed, which the same command tries again"
        raise PartialFailure(f"{summary}: {format_truncated_list(failures)}", written_report)
    return written_report


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in get_public_modules():
            raise AttributeError(f"module 'iprompt' has no attribute {name!r}")
        return getattr(import_module(PACKAGE + get_public_modules()[name]), name)

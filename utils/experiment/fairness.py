"""Plans an experiment, and verifies that the runs of each comparison have equal protocols."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from utils.experiment.experiment import Comparison, Experiment
from utils.experiment.plan import Run, plan_runs
from utils.report.collect import find_differing_keys
from utils.system.errors import UserError


def plan_experiment(experiment: Experiment) -> dict[str, Run]:
    """Validate all runs and return them by name, without duplicates."""
    runs: dict[object, tuple[str, Run]] = {}
    for configs in experiment.comparisons:
        for (name, _), seed_runs in zip(configs, plan_comparison(configs), strict=True):
            for run in seed_runs:
                label = name if "seed=" in name else f"{name} seed={run.settings.seed}"
                key = run.identity, run.log_file, run.settings.data_root, run.settings.model_name
                runs.setdefault(key, (label.strip(), run))
    label_counts = Counter(label for label, _ in runs.values())
    return {
        label if label_counts[label] == 1 else f"{label} (run {number})": run
        for number, (label, run) in enumerate(runs.values(), 1)
    }


def plan_comparison(configs: Comparison) -> list[list[Run]]:
    """Return the runs of each config. Raise a `UserError` if their protocols differ."""
    planned = []
    for name, config in configs:
        try:
            planned.append(plan_runs(config))
        except UserError as error:
            raise UserError(f"{name}: {error}" if name else str(error)) from None
    files = {runs[0].settings.model_name for runs in planned}
    duplicate_names = [
        name for name, count in Counter(Path(file).name for file in files).items() if count > 1
    ]
    if duplicate_names:
        raise UserError(
            f"two of the methods are in files named {duplicate_names[0]}, which a report would "
            "take for two versions of one; rename one"
        )
    reference_protocol = _get_comparison_protocol(planned[0])
    for (name, _), runs in zip(configs[1:], planned[1:], strict=True):
        protocol = _get_comparison_protocol(runs)
        is_first_online = planned[0][0].settings.online
        if runs[0].settings.online != is_first_online:
            online_name, offline_name = (
                (configs[0][0], name) if is_first_online else (name, configs[0][0])
            )
            raise UserError(
                f"{online_name} is on a stream and {offline_name} is not: add --preset si_blurry "
                "to run both online, or --set stream=null to run both on tasks"
            )
        if keys := find_differing_keys([reference_protocol, protocol]):
            differences = "; ".join(
                f"{key} is {json.dumps(reference_protocol.get(key))} "
                f"against {json.dumps(protocol.get(key))}"
                for key in keys
            )
            raise UserError(
                f"{configs[0][0]} and {name} have different protocols: {differences}. "
                "--set gives a key one value in all configs"
            )
    return planned


def _get_comparison_protocol(runs: Sequence[Run]) -> dict[str, Any]:
    """Return the protocol of one config's `runs`, with their seeds and resolved `data_root`."""
    return runs[0].protocol | {
        "seed": sorted(run.settings.seed for run in runs),
        "data_root": str(Path(runs[0].settings.data_root).expanduser().resolve()),
    }

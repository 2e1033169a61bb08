"""Collects finished runs, and groups them by protocol and then by method."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from utils.runs.records import RESULTS_FILE_NAME, Results
from utils.system.code_fingerprint import combine_digests, compute_file_digests
from utils.system.errors import UserError
from utils.system.files import ROOT

STORED_RESULTS_DIRECTORY = ROOT / "results"


@dataclass(frozen=True)
class MethodResults:
    """The runs of one learner with one set of settings, one per seed."""

    label: str
    runs: list[Results]
    directory: Path
    """The directory of the first run."""

    def compute_mean(self, metric: str) -> float | None:
        """Return the mean of `metric` over the runs, or None if a run lacks it."""
        values = [getattr(run, metric) for run in self.runs]
        return None if None in values else fmean(values)


@dataclass(frozen=True)
class Comparison:
    """The methods that have the same protocol and the same data."""

    methods: list[MethodResults]
    superseded_count: int
    """The number of runs omitted in favour of newer runs or runs of the current code."""

    @property
    def first_run(self) -> Results:
        return self.methods[0].runs[0]

    @property
    def labels(self) -> list[str]:
        return [method.label for method in self.methods]

    @property
    def grid_keys(self) -> list[str]:
        """The differing keys, if all methods are one learner and differ in exactly two keys."""
        runs = [method.runs[0] for method in self.methods]
        keys = find_differing_keys([run.method for run in runs])
        return keys if len(keys) == 2 and len({run.title for run in runs}) == 1 else []

    @property
    def scenario_title(self) -> str:
        """The scenario's name, in the paper's notation if it has one."""
        return self.first_run.scenario.format_title(self.first_run.task_sizes)


def find_differing_keys(mappings: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the keys whose values are not equal in all `mappings`."""
    keys = dict.fromkeys(key for mapping in mappings for key in mapping)
    return [
        key for key in keys if any(other.get(key) != mappings[0].get(key) for other in mappings)
    ]


def collect_comparisons(directories: Iterable[Path], stored: bool = False) -> list[Comparison]:
    """Group the finished runs in or below `directories`, in the order of `directories`.

    With `stored`, each group also gets the comparable runs in `STORED_RESULTS_DIRECTORY`.
    """
    results_by_path: dict[Path, Results] = {}
    for directory in directories:
        files = [directory] if directory.is_file() else sorted(directory.rglob(RESULTS_FILE_NAME))
        if not files:
            raise UserError(f"there is no finished run in {directory}")
        results_by_path |= {file.resolve().parent: Results.read(file) for file in files}
    if stored:
        results_by_path |= _find_stored_runs(results_by_path)
    groups: dict[str, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for path, run in results_by_path.items():
        protocol = json.dumps(run.protocol | {"dataset": run.data_fingerprint}, sort_keys=True)
        groups[protocol][json.dumps(run.method, sort_keys=True)].append(path)
    return [
        _create_comparison(list(methods.values()), results_by_path) for methods in groups.values()
    ]


def _find_stored_runs(results_by_path: Mapping[Path, Results]) -> dict[Path, Results]:
    """Return the stored runs with the protocol and data, but not the method, of a given run."""
    stored_runs = {}
    for file in sorted(STORED_RESULTS_DIRECTORY.rglob(RESULTS_FILE_NAME)):
        stored = Results.read(file)
        # The checksum of an official archive proves its images, whose order may differ.
        comparable_runs = [
            run
            for run in results_by_path.values()
            if run.protocol == stored.protocol
            and (run.data_fingerprint == stored.data_fingerprint or run.split == "official")
        ]
        if comparable_runs and all(run.method != stored.method for run in comparable_runs):
            stored.data_fingerprint = comparable_runs[0].data_fingerprint
            stored_runs[file.parent] = stored
    return stored_runs


def _create_comparison(
    groups: list[list[Path]], results_by_path: Mapping[Path, Results]
) -> Comparison:
    """Label each group of runs with its title and the settings that distinguish it."""
    selected = [_select_latest_runs(paths, results_by_path) for paths in groups]
    first_runs = [results_by_path[paths[0]] for paths in selected]
    methods = []
    for paths, run in zip(selected, first_runs, strict=True):
        keys = find_differing_keys(
            [other.method for other in first_runs if other.title == run.title]
        )
        settings_text = ", ".join(
            f"{key}={json.dumps(run.method.get(key)).strip(chr(34))}" for key in keys
        )
        label = f"{run.title} ({settings_text})" if settings_text else run.title
        if paths[0].is_relative_to(STORED_RESULTS_DIRECTORY):
            label += ", stored"
        methods.append(MethodResults(label, [results_by_path[path] for path in paths], paths[0]))
    return Comparison(methods, sum(map(len, groups)) - sum(map(len, selected)))


def _select_latest_runs(paths: list[Path], results_by_path: Mapping[Path, Results]) -> list[Path]:
    """Return the newest run of each seed, all with one code fingerprint.

    The fingerprint is the current one, or else the one with the fewest changed files, or else the
    newest.
    """
    by_age = sorted(paths, key=lambda path: results_by_path[path].started)
    runs = [results_by_path[path] for path in reversed(by_age)]
    current_digests = _compute_current_digests(runs[0])
    fingerprint = combine_digests(current_digests)
    if not any(run.accepts_fingerprint(fingerprint) for run in runs):
        nearest = min(
            runs, key=lambda run: len(current_digests and run.list_changed_files(current_digests))
        )
        fingerprint = nearest.code_fingerprint
    by_seed = {
        results_by_path[path].seed: path
        for path in by_age
        if results_by_path[path].accepts_fingerprint(fingerprint)
    }
    return [by_seed[seed] for seed in sorted(by_seed)]


def _compute_current_digests(run: Results) -> dict[str, str]:
    """Digest the method's files without importing them. Return {} if one is missing or invalid."""
    try:
        return compute_file_digests(str(run.config.get("model_name")))
    except (OSError, SyntaxError, ValueError):
        return {}

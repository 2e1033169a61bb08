"""Finds the directory that a run resumes, or chooses a new one and logs the reason."""

import json
import logging
import re
from pathlib import Path

from utils.runs.directory import RunDirectory
from utils.runs.records import RunRecord
from utils.system.errors import UserError

log = logging.getLogger("iprompt")

CODE = "code"
DATA = "data"
IMPLICIT_DIFFERENCES = {CODE, DATA, "precision"}
"""The differences that can arise between two runs of the same command."""


def choose_directory(base_path: Path, run: RunRecord, fresh: bool, reuse: bool) -> RunDirectory:
    """Return the directory of a stored run that matches `run`, or else an unused one.

    `base_path` ends in the digest of the settings. If `fresh` is true, stored runs are ignored. If
    `reuse` is true, a run with a different code fingerprint also matches.
    """
    candidates, read_errors = ({}, []) if fresh else _find_runs_with_same_prefix(base_path)
    differences_by_directory = {
        directory: describe_differences(stored, run) for directory, stored in candidates.items()
    }
    for tolerated in (set(), {CODE} if reuse else set()):
        for directory, differences in differences_by_directory.items():
            if differences.keys() <= tolerated:
                return directory
    if read_errors:
        raise read_errors[0]
    reportable = [
        candidate
        for candidate, differences in differences_by_directory.items()
        if differences.keys() <= IMPLICIT_DIFFERENCES or not candidate.results_file.exists()
    ]
    nearest = min(
        reportable, key=lambda directory: len(differences_by_directory[directory]), default=None
    )
    if nearest:
        reasons = " ".join(differences_by_directory[nearest].values())
        log.warning("Training anew, beside %s. %s", nearest.path, reasons)
    suffix_numbers = [
        int(match[1] or 1)
        for file in base_path.parent.glob("*/*.json")
        if (match := re.fullmatch(rf"{re.escape(base_path.name)}(?:-(\d+))?", file.parent.name))
    ]
    if not suffix_numbers:
        return RunDirectory(base_path)
    return RunDirectory(base_path.with_name(f"{base_path.name}-{max(suffix_numbers) + 1}"))


def describe_differences(stored: RunRecord, run: RunRecord) -> dict[str, str]:
    """Return a message for each key in which `stored` and `run` differ.

    Data sets are compared by fingerprint, and not by name or path.
    """
    stored_values, current_values = (
        json.loads(json.dumps(record.protocol | record.method)) for record in (stored, run)
    )
    messages = {
        key: f'"{key}" was {json.dumps(stored_values.get(key))} '
        f"and is {json.dumps(current_values.get(key))}."
        for key in stored_values | current_values
        if key != "dataset" and stored_values.get(key) != current_values.get(key)
    }
    if stored.data_fingerprint != run.data_fingerprint:
        messages[DATA] = "The data has changed."
    if not stored.accepts_fingerprint(run.code_fingerprint):
        change = stored.describe_code_change(run.code_files)
        messages[CODE] = f"Since then {change}; if that moves no result, add --reuse."
    return messages


def _find_runs_with_same_prefix(
    base_path: Path,
) -> tuple[dict[RunDirectory, RunRecord], list[UserError]]:
    """Return the runs with the same learner, data set, scenario, seed and backbone, newest first.

    The second value lists the read errors of runs that also have the same settings digest.
    """
    pattern = re.compile(re.escape(base_path.name.rpartition("-")[0]) + r"-[0-9a-f]{8}(-\d+)?")
    paths = {file.parent for file in base_path.parent.glob("*/*.json")}
    records = {}
    read_errors = []
    for directory in (RunDirectory(path) for path in paths if pattern.fullmatch(path.name)):
        try:
            records[directory] = directory.read_record()
        except UserError as error:
            if directory.path.name.startswith(base_path.name):
                read_errors.append(error)
    newest_first = sorted(records.items(), key=lambda item: item[1].started, reverse=True)
    return dict(newest_first), read_errors

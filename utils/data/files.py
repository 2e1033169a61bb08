"""Lists the image files below a directory, without system files and iprompt's own output."""

import logging
import os
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from utils.engine.loader.image_files import is_image
from utils.system.errors import UserError, format_truncated_list
from utils.system.files import escape_surrogates

log = logging.getLogger("iprompt")

SYSTEM_FILE_PATTERN = re.compile(
    r"\..*|__MACOSX|__pycache__|@(eaDir|Recycle|Recently-Snapshot|Transcode|tmp|__thumb)"
    r"|#(recycle|snapshot)|\$RECYCLE\.BIN|System Volume Information|lost\+found",
    re.I | re.S,
)
RUN_MARKERS = [{"train.log", "checkpoint.json"}, {"train.log", "results.json"}]
"""The sets of file names that identify a run's directory, which is skipped."""
REPORT_MARKERS = [{"index.html", "tables.tex"}, {"classes.csv", "confusions.png"}]
"""The same for a report or an evaluation, whose directory may also hold the user's images."""


@dataclass
class ScanResult:
    images: list[str] = field(default_factory=list)
    other_files: list[str] = field(default_factory=list)
    """The files that are not images."""
    has_iprompt_output: bool = False


def scan_directory(
    directory: Path, result: ScanResult | None = None, ancestors: Sequence[Path] = ()
) -> ScanResult:
    """Append the files below `directory` to `result` recursively, in sorted order."""
    result = result or ScanResult()
    names = set(os.listdir(directory))
    is_run = any(markers <= names for markers in RUN_MARKERS)
    has_report = any(markers <= names for markers in REPORT_MARKERS)
    result.has_iprompt_output |= is_run or has_report or ".cache" in names
    ancestors = [*ancestors, directory.resolve()]
    for entry in [] if is_run else list_entries(directory, ancestors):
        if entry.is_dir():
            scan_directory(Path(entry), result, ancestors)
        elif not has_report or (entry.name != "confusions.png" and is_image(entry.path)):
            (result.images if is_image(entry.path) else result.other_files).append(entry.path)
    return result


def list_entries(directory: Path, ancestors: Sequence[Path] = ()) -> list[os.DirEntry[str]]:
    """Return the sorted entries, without system files and links to `directory` or an ancestor."""

    def links_to_ancestor(entry: os.DirEntry[str]) -> bool:
        target = os.path.realpath(entry)
        return any(path.is_relative_to(target) for path in (directory.resolve(), *ancestors))

    with os.scandir(directory) as listing:
        entries = [entry for entry in listing if not SYSTEM_FILE_PATTERN.fullmatch(entry.name)]
    return sorted(
        (entry for entry in entries if not (entry.is_symlink() and links_to_ancestor(entry))),
        key=normalize_name,
    )


def normalize_name(entry: Path | os.DirEntry[str]) -> str:
    """Return `entry.name` in NFC, without zero-width characters and with whitespace collapsed.

    macOS stores file names in decomposed form.
    """
    visible = re.sub("[\u200b\u200e\u200f\ufeff]", "", escape_surrogates(entry.name))
    return " ".join(unicodedata.normalize("NFC", visible).split()) or entry.name


def list_images(inputs: Sequence[Path]) -> list[str]:
    """Return the files in `inputs`, whatever their suffixes, and the images in its directories."""
    if missing_paths := [str(path) for path in inputs if not path.exists()]:
        raise UserError(f"there is no file or folder {format_truncated_list(missing_paths)}")
    results = [
        scan_directory(path) if path.is_dir() else ScanResult([str(path)]) for path in inputs
    ]
    empty_paths = [
        str(path) for path, result in zip(inputs, results, strict=True) if not result.images
    ]
    if empty_paths:
        raise UserError(f"no images in {format_truncated_list(empty_paths)}")
    if other_files := [file for result in results for file in result.other_files]:
        log.warning(
            "Passed over %d files that are no images: %s.",
            len(other_files),
            format_truncated_list(other_files, 3),
        )
    return [file for result in results for file in result.images]

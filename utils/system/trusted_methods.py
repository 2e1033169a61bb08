"""The method files that this user has named explicitly. Loading a run imports no other file."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path


def mark_trusted(method_file: Path) -> None:
    """Record `method_file` as trusted in the user's cache directory, if that is writable."""
    marker = _get_marker_path(method_file)
    with suppress(OSError):
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()


def is_trusted(method_file: Path) -> bool:
    """Return whether `mark_trusted` has recorded `method_file`."""
    return _get_marker_path(method_file).exists()


def _get_marker_path(method_file: Path) -> Path:
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    digest = hashlib.sha256(os.fsencode(method_file)).hexdigest()
    return cache_directory / "iprompt" / "methods" / digest

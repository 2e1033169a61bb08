"""Writes a command's files into a directory that may also hold the user's own files."""

from collections.abc import Mapping
from pathlib import Path

from utils.system.errors import UserError, format_truncated_list
from utils.system.files import compute_sha256, read_json, write_atomically, write_json

MANIFEST_NAME = ".iprompt-files.json"
"""Lists the digests that this project has written under each file name in its directory."""


def write_output_files(directory: Path, files: Mapping[str, bytes], stale_glob: str = "") -> None:
    """Write `files` by name, and delete the earlier output files that match `stale_glob`.

    If that would replace a file that the user has created or edited, raise `UserError` and write
    nothing.
    """
    manifest_path = directory / MANIFEST_NAME
    manifest = read_json(manifest_path) if manifest_path.exists() else {}
    digests = {name: compute_sha256(content) for name, content in files.items()}

    def is_replaceable(path: Path) -> bool:
        known_digests = [digests.get(path.name), *manifest.get(path.name, [])]
        return path.is_file() and compute_sha256(path.read_bytes()) in known_digests

    existing = [path for name in files if (path := directory / name).exists()]
    if foreign_names := [path.name for path in existing if not is_replaceable(path)]:
        raise UserError(
            f"{directory} has {format_truncated_list(foreign_names)}, which iprompt did not write "
            "or which was edited since; move it away, or choose another --out"
        )
    stale_paths = list(filter(is_replaceable, directory.glob(stale_glob))) if stale_glob else []
    # Until all files are written, either version may exist after a crash.
    pending = {name: [*manifest.get(name, []), digest] for name, digest in digests.items()}
    write_json(manifest_path, manifest | pending)
    for path in stale_paths:
        path.unlink()
    for name, content in files.items():
        write_atomically(directory / name, content)
    write_json(manifest_path, manifest | {name: [digest] for name, digest in digests.items()})

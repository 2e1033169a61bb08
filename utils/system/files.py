"""The project's root directory, JSON input and output, and atomic writes."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from utils.system.errors import UserError

ROOT = Path(__file__).resolve().parents[2]
"""The root directory of the checkout or of the installed package."""
PACKAGE = __name__.removesuffix("utils.system.files")
"""The prefix of the project's module names: "iprompt." if it is installed, and otherwise ""."""
METHODS = "models/[!_.]*.py"


def list_builtin_names(pattern: str) -> list[str]:
    """Return the sorted stems of the files below `ROOT` that match the glob `pattern`."""
    return sorted(file.stem for file in ROOT.glob(pattern))


def escape_surrogates(text: str) -> str:
    """Return `text` as valid Unicode. A file name that is not UTF-8 contains surrogates."""
    return text.encode(errors="backslashreplace").decode()


def to_json_value(value: Any) -> Any:
    """Return `value` with tuples, ranges and arrays as lists, and other objects as strings."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(key): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [to_json_value(item) for item in value]
    return value if isinstance(value, str | int | float | None) else str(value)


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`. Raise `UserError` if it is invalid or repeats a key."""

    def create_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in pairs:
            if key in values:
                raise UserError(f'{path}: "{key}" is set twice')
            values[key] = value
        return values

    try:
        content = to_json_value(json.loads(path.read_bytes(), object_pairs_hook=create_object))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} should hold one JSON object, in braces")
    return content


def write_json(path: Path, content: object) -> None:
    """Write `content` to `path` atomically, as indented JSON."""
    write_atomically(path, (json.dumps(content, indent=1, allow_nan=False) + "\n").encode())


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` with `content`. After a kill or a full disk, it is complete or unchanged."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise UserError(f"could not write {path}: {error.strerror}") from None
    finally:
        temporary_path.unlink(missing_ok=True)


def compute_sha256(content: bytes) -> str:
    """Return the SHA-256 of `content` in hexadecimal."""
    return hashlib.sha256(content).hexdigest()

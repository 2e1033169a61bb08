"""Loads config files with their bases, presets and overrides. It imports no torch."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from utils.system import limits
from utils.system.code_fingerprint import is_method_file
from utils.system.errors import UserError, format_suggestion
from utils.system.files import ROOT, read_json, to_json_value

BUILTIN_CONFIG_DIRECTORY = ROOT / "exps"
ConfigLike = str | os.PathLike[str] | Mapping[str, Any]
BASE_KEY = "base"
IF_KNOWN_KEY = "if_known"
"""The section of a preset whose keys apply only to learners that declare them."""
BY_LEARNER_KEY = "by_learner"
"""The section of a preset with keys for single learners, which override its other keys."""


@dataclass(frozen=True)
class Config:
    """A stack of key-value layers, in which later layers override earlier ones."""

    layers: list[dict[str, Any]]

    def with_overrides(self, *layers: dict[str, Any]) -> "Config":
        """Return a config with `layers` appended."""
        return Config([*self.layers, *layers])

    def merge_layers(self, declared_keys: Sequence[str] = ()) -> dict[str, Any]:
        """Return the merged values for a learner that declares `declared_keys`."""
        merged: dict[str, Any] = {}
        names = [layer["model_name"] for layer in self.layers if "model_name" in layer]
        model_name = names[-1] if names else None
        for layer in self.layers:
            merged |= {
                key: value
                for key, value in _get_section(layer, IF_KNOWN_KEY).items()
                if key in declared_keys
            }
            merged |= {
                key: value
                for key, value in layer.items()
                if key not in (IF_KNOWN_KEY, BY_LEARNER_KEY)
            }
            merged |= _get_section(_get_section(layer, BY_LEARNER_KEY), str(model_name))
        return merged


def _get_section(layer: Mapping[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(section := layer.get(key, {}), dict):
        raise UserError(f'"{key}" should be a JSON object')
    return section


def load_config(
    config: ConfigLike,
    presets: str | Sequence[Any] = (),
    overrides: Mapping[str, Any] | None = None,
) -> Config:
    """Load `config` and append `presets` and `overrides`. A method file sets only `model_name`."""
    if isinstance(config, Mapping):
        layers = _resolve_bases(to_json_values(config), Path(), "config", ())
    elif is_method_file(name := os.fspath(config)):
        layers = [{"model_name": name}]
    else:
        layers = _read_layers(find_config_file(name, BUILTIN_CONFIG_DIRECTORY, "config"), "config")
    for preset in [presets] if isinstance(presets, str) else presets:
        layers += _read_layers(
            find_config_file(os.fspath(preset), BUILTIN_CONFIG_DIRECTORY / "presets", "preset"),
            "preset",
        )
    return Config([*layers, to_json_values(overrides or {})])


def format_config_name(config: ConfigLike) -> str:
    if isinstance(config, Mapping):
        return " ".join(f"{key}={value}" for key, value in config.items())
    return os.fspath(config)


def to_json_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` converted to JSON types."""
    try:
        return to_json_value(values)
    except RecursionError:
        raise UserError("a setting is nested too deeply") from None


def _read_layers(file: Path, kind: str, ancestors: tuple[Path, ...] = ()) -> list[dict[str, Any]]:
    """Return the layers of `file`. `ancestors` are the files that have it as a base."""
    if file.resolve() in ancestors:
        raise UserError(f'"{BASE_KEY}" leads in a circle, back to {file}')
    limits.check_limit(
        len(ancestors), limits.MAX_BASE_DEPTH, f'"{BASE_KEY}" leads through {{}} files'
    )
    return _resolve_bases(read_json(file), file.parent, kind, (*ancestors, file.resolve()))


def _resolve_bases(
    values: dict[str, Any], directory: Path, kind: str, ancestors: tuple[Path, ...]
) -> list[dict[str, Any]]:
    """Return the layers of the base of `values`, followed by `values`.

    The base is searched for in `directory` first, and then among the built-in files.
    """
    if (base := values.pop(BASE_KEY, None)) is None:
        return [values]
    if not isinstance(base, str):
        raise UserError(f'"{BASE_KEY}" should name one {kind}, got {json.dumps(base)}')
    local_paths = [directory / Path(name).expanduser() for name in (base, f"{base}.json")]
    local_files = (
        file for file in local_paths if file.is_file() and file.resolve() not in ancestors[-1:]
    )
    builtin_directory = (
        BUILTIN_CONFIG_DIRECTORY if kind == "config" else BUILTIN_CONFIG_DIRECTORY / "presets"
    )
    base_file = next(local_files, None) or find_config_file(base, builtin_directory, f"base {kind}")
    return [*_read_layers(base_file, kind, ancestors), values]


def find_config_file(name: str, directory: Path, kind: str) -> Path:
    """Return the path `name`, or the built-in file of that name in `directory`.

    A built-in file can be named as `quickstart` or as `exps/quickstart.json`.
    """
    path = Path(name).expanduser()
    if path.exists() and not path.is_dir():
        return path
    builtin_files = {file.stem: file for file in sorted(directory.glob("*.json"))}
    stem = path.name.removesuffix(".json")
    if stem in builtin_files and path.parent in (Path(), directory.relative_to(ROOT)):
        return builtin_files[stem]
    raise UserError(f"there is no {kind} {name}{format_suggestion(stem, builtin_files)}")

"""Defines the command-line arguments, and parses the values of --set and --grid."""

import json
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from utils.system.cli_numbers import CliFloat, CliInt
from utils.system.errors import UserError
from utils.system.version import VERSION

_KEY_VALUE_OPTIONS: dict[str, Any] = {
    "action": "extend",
    "nargs": "+",
    "default": [],
    "metavar": "KEY=VALUE",
}
_SHARED_ARGUMENTS: dict[str, dict[str, Any]] = {
    "run": {"type": Path, "metavar": "RUN", "help": "a run's directory, or a folder with one run"},
    "--preset": {
        "action": "append",
        "default": [],
        "dest": "presets",
        "metavar": "PRESET",
        "help": "keys to lay over the config: a name from list, or a file",
    },
    "--set": _KEY_VALUE_OPTIONS | {"help": "override keys; a value is JSON, or else text"},
    "--fresh": {"action": "store_true", "help": "train anew, beside an earlier run"},
    "--reuse": {"action": "store_true", "help": "take earlier runs although the code has changed"},
    "--grid": _KEY_VALUE_OPTIONS
    | {"metavar": "KEY=V1,V2", "help": "values to cross; seed is a key too"},
    "--devices": {
        "nargs": "*",
        "metavar": "DEVICE",
        "help": "run as jobs, one at a time on each of these (if none is named, on every GPU)",
    },
    "--slurm": {
        "nargs": "*",
        "metavar": "KEY=VALUE",
        "help": "submit the runs as jobs with these options, as in time=60",
    },
    "--out": {
        "type": Path,
        "metavar": "DIR",
        "help": "where the report goes (default: below logs/reports)",
    },
}
_TRAINING_ARGUMENTS = ("--preset", "--set", "--fresh", "--reuse")
_EXPERIMENT_ARGUMENTS = (*_TRAINING_ARGUMENTS, "--grid", "--devices", "--slurm", "--out")
_RESERVED_KEYS = {"presets", "fresh", "reuse", "grid", "devices", "slurm", "out", "only", "lazy"}
"""Parameter names of the functions in `iprompt`, which therefore cannot be settings."""


def create_parser() -> ArgumentParser:
    parser = ArgumentParser(description="Continual learning with I-Prompt and its rivals.")
    _add_shared_arguments(parser, *_TRAINING_ARGUMENTS)
    parser.add_argument(
        "--config",
        metavar="FILE",
        help="train this config: a file, or a shipped name such as quickstart",
    )
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command")

    def add_command(name: str, description: str, *shared_names: str) -> Any:
        """Add the subcommand `name`, and return its `add_argument` method."""
        subparser = commands.add_parser(name, help=description, description=description)
        _add_shared_arguments(subparser, *shared_names)
        return subparser.add_argument

    add_argument = add_command(
        "compare", "run what is unfinished, then report side by side", *_EXPERIMENT_ARGUMENTS
    )
    add_argument("configs", nargs="+", metavar="FILE")

    add_argument = add_command(
        "study", "run and report one of the paper's studies", *_EXPERIMENT_ARGUMENTS
    )
    add_argument("study", help="a name from list, such as table1, or a file")
    add_argument(
        "--only", nargs="+", default=[], metavar="NAME", help="keep these data sets or listed runs"
    )

    add_argument = add_command(
        "sweep", "run one config over a grid of settings, as jobs", *_EXPERIMENT_ARGUMENTS
    )
    add_argument("config", metavar="FILE")

    add_argument = add_command("report", "tables and plots from finished runs", "--out")
    add_argument("folders", nargs="+", type=Path, metavar="DIR")
    add_argument("--stored", action="store_true", help="add the comparable runs in results/")

    add_argument = add_command(
        "predict", "label images: path, class and confidence as CSV", "run", "--set"
    )
    add_argument("images", nargs="+", type=Path, metavar="IMAGE_OR_FOLDER")

    add_argument = add_command(
        "evaluate", "accuracy and confusions on labelled images", "run", "--set", "--out"
    )
    add_argument(
        "folder", type=Path, metavar="FOLDER", help="with a folder of images for each class"
    )

    add_argument = add_command(
        "extend",
        "teach a finished run more classes or images, as a new run",
        "run",
        "--set",
        "--fresh",
    )
    add_argument(
        "folder", type=Path, metavar="FOLDER", help="with a folder of images for each class"
    )
    add_argument(
        "--test", type=Path, metavar="FOLDER", help="class folders to measure the new model on"
    )

    add_argument = add_command(
        "export", "write a model that runs without this toolbox", "run", "--set"
    )
    add_argument(
        "file", type=Path, metavar="FILE", help="ends in .onnx, or in .pt2 for torch.export"
    )

    add_argument = add_command("check", "test a method as every shipped one is tested", "--set")
    add_argument("method", metavar="METHOD", help="a Python file, or the name of a shipped learner")

    add_command("list", "name the methods, configs, presets, studies and data sets")

    add_argument = add_command("plugin", "add I-Prompt to a PILOT checkout")
    add_argument("checkout", type=Path, metavar="PILOT_CHECKOUT")
    return parser


def _add_shared_arguments(parser: ArgumentParser, *names: str) -> None:
    for name in names:
        parser.add_argument(name, **_SHARED_ARGUMENTS[name])


def parse_overrides(pairs: Sequence[str], option: str = "--set") -> dict[str, Any]:
    """Parse the KEY=VALUE `pairs` of `option`."""
    if invalid_pairs := [pair for pair in pairs if "=" not in pair]:
        raise UserError(f'{option} takes KEY=VALUE, got "{invalid_pairs[0]}"')
    values = {
        key.strip(): _parse_value(text, key) for key, text in (pair.split("=", 1) for pair in pairs)
    }
    if reserved_keys := values.keys() & _RESERVED_KEYS:
        raise UserError(f'{option}: unknown key "{min(reserved_keys)}"')
    return values


def parse_grid(pairs: Sequence[str]) -> dict[str, list[Any]]:
    """Parse KEY=V1,V2 `pairs`. A JSON list, as in [0,1],[2,3], is one value."""
    grid: dict[str, list[Any]] = {}
    for pair in pairs:
        key, _, text = map(str.strip, pair.partition("="))
        if not text:
            raise UserError(f'--grid takes KEY=V1,V2, got "{pair}"')
        if key in grid:
            raise UserError(f'--grid has "{key}" twice')
        json_list = _parse_value(f"[{text}]", key)
        split_values = (_parse_value(item.strip(), key) for item in text.split(","))
        grid[key] = json_list if isinstance(json_list, list) else list(split_values)
    return grid


def _parse_value(text: str, key: str) -> Any:
    """Return `text` parsed as JSON, or unchanged if it is not JSON."""
    number_parsers: dict[str, Any] = {
        "parse_int": CliInt,
        "parse_float": CliFloat,
        "parse_constant": CliFloat,
    }
    try:
        return json.loads(text, **number_parsers)
    except json.JSONDecodeError:
        return text
    except (ValueError, RecursionError) as error:
        raise UserError(f'"{key}" is not valid JSON: {error}') from None

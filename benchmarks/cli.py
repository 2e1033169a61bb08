"""The command line that the benchmarks share. Each part of a benchmark prints one table."""

import argparse
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path

import torch

from benchmarks.workspace import Workspace
from utils.cli.arguments import parse_overrides

Rows = Iterator[list[str]]
Part = Callable[[Workspace, argparse.Namespace], Rows]
"""Yields a table's header and then its rows. Its docstring's first line is the table's caption."""


def resolve_path(path: str) -> Path:
    """Return `path` as an absolute path, because workers run in another directory."""
    return Path(path).resolve()


def print_table(caption: str, rows: Iterable[list[str]]) -> None:
    """Print `rows` as a Markdown table, each as soon as it is available."""
    print(f"\n{caption}\n")
    for index, row in enumerate(rows):
        print(f"| {' | '.join(row)} |", flush=True)
        if index == 0:
            print("|" + "---|" * len(row))


class BenchmarkParser(argparse.ArgumentParser):
    """Parses the shared arguments. A benchmark adds its own, which must include `pilot`.

    Args:
        description: The text of `--help`.
        parts: The parts by name.
        optional_parts: The names of those that run only if `--parts` lists them.
    """

    def __init__(
        self, description: str, parts: Mapping[str, Part], optional_parts: Collection[str] = ()
    ) -> None:
        super().__init__(
            description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
        )
        self._parts = parts
        default_parts = [name for name in parts if name not in optional_parts]
        self.add_argument(
            "--parts", nargs="+", choices=parts, default=default_parts, help="what to measure"
        )
        self.add_argument(
            "--pilot-packages", type=resolve_path, help="a directory with timm 0.6, for PILOT only"
        )
        self.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides")

    def run_parts(self) -> None:
        """Parse the command line, and print the table of each selected part."""
        options = self.parse_args()
        options.set = parse_overrides(options.set)
        options.device = "cuda" if torch.cuda.is_available() else "cpu"
        with tempfile.TemporaryDirectory() as directory:
            workspace = Workspace(Path(directory), options.pilot, options.pilot_packages)
            for name in options.parts:
                part = self._parts[name]
                print_table(str(part.__doc__).splitlines()[0], part(workspace, options))

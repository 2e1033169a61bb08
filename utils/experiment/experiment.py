"""Defines `Experiment`, the common form of a config, a study and a sweep."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any

from utils.experiment.config import Config
from utils.system import limits
from utils.system.errors import UserError

Comparison = list[tuple[str, Config]]
"""Named configs that must have the same protocol."""


@dataclass(frozen=True)
class Experiment:
    title: str
    comparisons: list[Comparison]

    def expand_grid(self, grid: Mapping[str, Sequence[Any]]) -> "Experiment":
        """Return an experiment with each comparison repeated for each point of `grid`."""
        if "device" in grid:
            raise UserError('"device" does not change a result; --devices says where runs go')
        invalid_keys = [
            key for key, values in grid.items() if not (isinstance(values, list) and values)
        ]
        if invalid_keys:
            raise UserError(
                f'the grid should give "{invalid_keys[0]}" a list of one or more values'
            )
        run_count = sum(map(len, self.comparisons)) * prod(map(len, grid.values()))
        limits.check_limit(run_count, limits.MAX_GRID_RUNS, "the grid has {} runs")
        comparisons = []
        for comparison, values in product(self.comparisons, product(*grid.values())):
            point = dict(zip(grid, values, strict=True))
            label = " ".join(f"{key}={value}" for key, value in point.items())
            comparisons.append(
                [
                    (f"{name} {label}".strip(), config.with_overrides(point))
                    for name, config in comparison
                ]
            )
        return Experiment(self.title, comparisons)

    def with_overrides(self, get_overrides: Callable[[Config], dict[str, Any]]) -> "Experiment":
        """Return an experiment with the layer `get_overrides(config)` appended to each config."""
        comparisons = [
            [(name, config.with_overrides(get_overrides(config))) for name, config in configs]
            for configs in self.comparisons
        ]
        return Experiment(self.title, comparisons)

    @property
    def first_config_values(self) -> dict[str, Any]:
        return self.comparisons[0][0][1].merge_layers()

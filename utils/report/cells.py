"""Creates table cells from the seeds of a method, and ranks them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean, stdev
from typing import Any

from utils.report.collect import MethodResults
from utils.report.table import Cell

BLANK_CELL = Cell("-")
LEAD_MARKER = "†"
SelectBest = Callable[[list[float]], float]


def create_metric_cell(method: MethodResults, metric: str) -> Cell:
    return create_mean_cell([getattr(run, metric) for run in method.runs])


def create_mean_cell(values: list[Any]) -> Cell:
    """Return the mean and standard deviation of `values`, or a blank if one is missing."""
    if not values or None in values:
        return BLANK_CELL
    mean = fmean(values)
    if len(values) == 1:
        return Cell(f"{mean:.2f}", mean)
    return Cell(f"{mean:.2f} ± {stdev(values):.2f}", mean, (stdev(values),))


def create_cost_cell(value: float | None, unit: float) -> Cell:
    """Return `value / unit` with three significant digits, or all digits of its integer part."""
    if value is None:
        return BLANK_CELL
    decimals = max(0, 2 - math.floor(math.log10(value / unit))) if value else 0
    return Cell(f"{value / unit:,.{decimals}f}", value / unit)


def rank_cells(cells: list[Cell], select_best: SelectBest, mark_lead: bool = False) -> list[Cell]:
    """Rank the best two unrounded values. Ties get equal ranks. A tie for first has no second."""
    values = [cell.value for cell in cells if cell.value is not None]
    if len(values) < 2:
        return cells
    best = select_best(values)
    values.remove(best)
    ranks: dict[float | None, int] = {select_best(values): 2, best: 1}
    cells = [replace(cell, rank=ranks.get(cell.value, 0)) for cell in cells]
    lead, deviation = _compute_lead(cells)
    if not (mark_lead and deviation is not None and lead > deviation):
        return cells
    return [
        replace(cell, text=cell.text + LEAD_MARKER) if cell.rank == 1 else cell for cell in cells
    ]


def describe_lead(metric: str, labels: Sequence[str], cells: list[Cell]) -> list[str]:
    """Return a list with one sentence on the lead, or none if `cells` have no second rank."""
    names = {cell.rank: label for label, cell in zip(labels, cells, strict=True)}
    if 2 not in names:
        return []
    lead, deviation = _compute_lead(cells)
    prefix = f"In {metric}, {names[1]} leads {names[2]} by {lead:.2f}"
    if deviation is None:
        return [f"{prefix}; one seed cannot tell that from chance."]
    relation = "exceeds" if lead > deviation else "is within"
    return [f"{prefix}, which {relation} the spread of their seeds ({deviation:.2f})."]


def _compute_lead(cells: list[Cell]) -> tuple[float, float | None]:
    """Return the best cell's lead, and the larger standard deviation if both cells have one."""
    first, second = sorted((cell for cell in cells if cell.rank), key=lambda cell: cell.rank)[:2]
    deviations = first.spread + second.spread
    return abs((first.value or 0) - (second.value or 0)), max(deviations) if len(
        deviations
    ) > 1 else None

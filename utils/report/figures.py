"""Plots the figures of a report."""

import io
import math
from collections.abc import Callable, Sequence
from functools import wraps
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.font_manager import get_font_names
from matplotlib.image import AxesImage
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from utils.report.collect import MethodResults
from utils.runs.records import Results
from utils.runs.token_maps import TokenMaps
from utils.system.files import escape_surrogates, write_atomically

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = "osD^vP"
# Matplotlib takes each glyph from the first of these families that has it.
FALLBACK_FONTS = (
    *("Noto Sans", "Noto Sans CJK JP", "Noto Sans Devanagari", "Noto Sans Thai"),
    *("Arial Unicode MS", "Microsoft YaHei", "Malgun Gothic", "Nirmala UI"),
)
_style = mpl.rc_context(
    {
        "font.family": [
            "DejaVu Sans",
            *(font for font in FALLBACK_FONTS if font in get_font_names()),
        ],
        "font.size": 9,
        "axes.titlesize": 9,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "figure.constrained_layout.use": True,
        "pdf.fonttype": 42,  # publishers reject Type 3 fonts
        "text.parse_math": False,  # a $ in a class name is literal
    }
)


def apply_style[**P](draw: Callable[P, Figure]) -> Callable[P, Figure]:
    """Decorate `draw`, which returns a figure, with the shared style."""

    @wraps(draw)
    @_style
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Figure:
        figure = draw(*args, **kwargs)
        for axis in figure.findobj(Axis):  # its formatter recreates the labels at each drawing
            labels = [label.get_text() for label in axis.get_majorticklabels()]
            if labels != (escaped_labels := [escape_surrogates(label) for label in labels]):
                axis.set_ticks(axis.get_majorticklocs(), escaped_labels)
        for text in figure.findobj(Text):
            text.set_text(escape_surrogates(text.get_text()))
        return figure

    return wrapper


@apply_style
def plot_accuracy_by_task(methods: Sequence[MethodResults]) -> Figure:
    """Plot the accuracy after each task above bars of the task sizes, as in the paper's Fig. 4."""
    figure = Figure((6.4, 3.8))
    first_run = methods[0].runs[0]
    if first_run.online:
        image_counts = np.cumsum([task.images_trained for task in first_run.tasks])
        axes = figure.subplots()
        _plot_curves(axes, image_counts / first_run.protocol["online_iter"], methods)
        axes.set_xlabel("Images seen")
        return figure
    top, bottom = figure.subplots(2, sharex=True, height_ratios=(4, 1))
    sizes = np.mean([run.task_sizes for run in methods[0].runs], axis=0)
    if names := first_run.scenario.task_names:
        bottom.remove()
        _plot_curves(top, np.arange(len(names)), methods)
        top.set(xlabel="Domain", ylabel="Accuracy on domains so far (%)")
        top.set_xticks(range(len(names)), names)
        top.tick_params(labelbottom=True)
        return figure
    task_numbers = np.arange(1, len(sizes) + 1)
    _plot_curves(top, task_numbers, methods)
    bars = bottom.bar(task_numbers, sizes, color="0.75", width=0.6)
    if len(task_numbers) <= 30:
        bottom.bar_label(bars, fmt="%.3g", fontsize=7)
    bottom.set(
        xlabel="Task",
        ylabel="Classes",
        yticks=[],
        ylim=(0, 1.4 * max(1, sizes.max())),
        xlim=(0.5, len(task_numbers) + 0.5),
    )
    bottom.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure


def _plot_curves(axes: Axes, steps: NDArray[Any], methods: Sequence[MethodResults]) -> None:
    """Plot each method's mean accuracy over `steps`, with a band of one standard deviation."""
    lines = []
    for index, method in enumerate(methods):
        curves = np.array([run.top1_curve for run in method.runs])
        mean = curves.mean(0)
        colour = COLOURS[index % len(COLOURS)]
        marker = MARKERS[index % len(MARKERS)] if len(steps) <= 30 else None
        line_style = ("-", "--", ":")[index // len(COLOURS) % 3]
        lines += axes.plot(
            steps, mean, line_style, marker=marker, markersize=4, color=colour, linewidth=1.5
        )
        if len(curves) > 1:
            deviation = curves.std(0, ddof=1)
            axes.fill_between(
                steps, mean - deviation, mean + deviation, color=colour, alpha=0.15, linewidth=0
            )
    labels = [method.label for method in methods]
    if len(methods) > 5:
        axes.figure.legend(lines, labels, frameon=False, loc="outside right upper", fontsize=8)
    else:
        axes.legend(lines, labels, frameon=False)
    axes.set_ylabel("Accuracy on classes so far (%)")
    axes.grid(axis="y", color="0.9")


@apply_style
def plot_accuracy_by_cost(methods: Sequence[MethodResults]) -> Figure:
    """Plot Last-Acc against the training FLOPs, the test FLOPs and the state size."""
    costs = {
        "Training GFLOPs an image": ("train_flops_per_image", 1e9),
        "Test GFLOPs an image": ("test_flops_per_image", 1e9),
        "MB kept between tasks": ("kept_bytes", 1e6),
    }
    figure = Figure((6.8, 2.6 + 0.2 * math.ceil(len(methods) / 4)))
    for axes, (title, (metric, unit)) in zip(
        figure.subplots(1, 3, sharey=True), costs.items(), strict=True
    ):
        for index, method in enumerate(methods):
            point = (method.compute_mean(metric) or 0) / unit, method.compute_mean("last_acc")
            axes.plot(*point, MARKERS[index % len(MARKERS)], color=COLOURS[index % len(COLOURS)])
        low, high = axes.dataLim.intervalx
        axes.set(xlabel=title, xscale="log" if high > 20 * low else "linear")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
        axes.margins(0.12)
        axes.grid(color="0.9")
    first_axes = figure.axes[0]
    first_axes.set_ylabel("Last-Acc (%)")
    labels = [method.label for method in methods]
    figure.legend(first_axes.lines, labels, frameon=False, loc="outside lower center", ncols=4)
    return figure


@apply_style
def plot_grid_heatmaps(methods: Sequence[MethodResults], keys: Sequence[str]) -> Figure:
    """Plot accuracy and trainable parameters over the two `keys`, as in the paper's Fig. 5."""
    points = [[method.runs[0].method.get(key) for key in keys] for method in methods]
    rows, columns = (
        sorted(
            {repr(value): value for value in values}.values(),
            key=lambda value: (value is None, value),
        )
        for values in zip(*points, strict=True)
    )
    figure = Figure((6.8, 1.2 + 0.45 * len(rows)))
    panels = {
        f"{'AUC' if methods[0].runs[0].online else 'Avg'}-Acc (%)": "avg_acc",
        "Trainable parameters (% of the ViT)": "trainable_percent",
    }
    for axes, (title, metric) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        cells = np.full((len(rows), len(columns)), np.nan)
        for method, (row, column) in zip(methods, points, strict=True):
            cells[rows.index(row), columns.index(column)] = np.mean(
                [getattr(run, metric) for run in method.runs]
            )
        label_cells(axes.imshow(cells, cmap="viridis", aspect="auto"), cells, "{:.2f}", 8)
        axes.set_yticks(range(len(rows)), list(map(str, rows)))
        axes.set_xticks(range(len(columns)), list(map(str, columns)))
        axes.set(title=title, ylabel=keys[0], xlabel=keys[1])
    return figure


def label_cells(
    heatmap: AxesImage, cells: NDArray[Any], text_format: str, font_size: float, origin: int = 0
) -> None:
    """Write each value of `cells` on `heatmap`, whose first row and column are at `origin`."""
    for row, column in np.argwhere(~np.isnan(cells)).tolist():
        value = cells[row, column]
        text_colour = "black" if value > np.mean(heatmap.get_clim()) else "white"
        style: dict[str, Any] = {
            "ha": "center",
            "va": "center",
            "color": text_colour,
            "fontsize": font_size,
        }
        heatmap.axes.text(column + origin, row + origin, text_format.format(value), **style)


@apply_style
def plot_accuracy_matrices(methods: Sequence[MethodResults]) -> Figure:
    """Plot each method's accuracy matrix, as a mean over its seeds."""
    task_count = len(methods[0].runs[0].task_sizes)
    matrices = np.full((len(methods), task_count, task_count), np.nan)
    for matrix, method in zip(matrices, methods, strict=True):
        for task_index in range(task_count):
            matrix[task_index, : task_index + 1] = np.mean(
                [run.accuracy_matrix[task_index] for run in method.runs], axis=0
            )
    column_count = min(4, len(methods))
    row_count = math.ceil(len(methods) / column_count)
    figure = Figure((2.3 * column_count + 0.8, 2.5 * row_count))
    low = np.nanmin(matrices)
    high = np.nanmax(matrices)
    for index, (matrix, method) in enumerate(zip(matrices, methods, strict=True)):
        axes = figure.add_subplot(row_count, column_count, index + 1)
        heatmap = axes.imshow(
            matrix,
            cmap="viridis",
            vmin=low,
            vmax=high,
            extent=(0.5, task_count + 0.5, task_count + 0.5, 0.5),
        )
        axes.set(xlabel="Tested task", ylabel="" if index % column_count else "After task")
        axes.set_title(method.label.replace(" (", "\n("))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(integer=True, nbins=6, min_n_ticks=1))
        if task_count <= 10:
            label_cells(heatmap, matrix, "{:.0f}", 8 if task_count <= 6 else 5.5, origin=1)
    figure.colorbar(heatmap, ax=figure.axes, label="Accuracy (%)", shrink=0.8)
    return figure


@apply_style
def plot_token_maps(maps: TokenMaps, class_names: Sequence[str]) -> Figure:
    """Plot sample images, each token's best-matching prompt, and each token's importance."""
    images = maps.images
    prompts = maps.prompts
    relative_importance = maps.importance * prompts[0].size
    max_deviation = max(float(np.abs(relative_importance - 1).max()), 0.01)
    # The most frequent prompts get one colour each, across all images. The others are grey.
    palette = np.array(
        [*mpl.colormaps["tab10"](range(10))[[0, 1, 2, 3, 4, 5, 6, 8, 9]], (0.8, 0.8, 0.8, 1)]
    )
    rank = np.argsort(np.argsort(-np.bincount(prompts.ravel()), kind="stable"))
    figure = Figure((1.45 * len(images) + 1, 4.6))
    grid = figure.subplots(3, len(images), squeeze=False)
    for index, (image_axes, prompt_axes, importance_axes) in enumerate(grid.T):
        height, width = images[index].shape[:2]
        overlay_options = {
            "extent": (-0.5, width - 0.5, height - 0.5, -0.5),
            "interpolation": "nearest",
        }
        image_axes.imshow(images[index])
        image_axes.set_title(class_names[maps.labels[index]][:22])
        for axes in (prompt_axes, importance_axes):
            axes.imshow(images[index].mean(-1), cmap="gray")
        prompt_axes.imshow(
            palette[rank[prompts[index]].clip(max=len(palette) - 1)], alpha=0.55, **overlay_options
        )
        heatmap = importance_axes.imshow(
            relative_importance[index],
            cmap="RdBu_r",
            vmin=max(0, 1 - max_deviation),
            vmax=1 + max_deviation,
            alpha=0.65,
            **overlay_options,
        )
    for axes in grid.flat:
        axes.set(xticks=[], yticks=[], frame_on=False)
    for axes, label in zip(grid[:, 0], ("Test image", "Nearest prompt", "Importance"), strict=True):
        axes.set_ylabel(label)
    figure.colorbar(heatmap, ax=grid[2], label="1 = uniform", pad=0.01)
    return figure


@_style
def render_figure(figure: Figure, file_format: str) -> bytes:
    """Return `figure` as the bytes of a "pdf" or "png" file."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format=file_format, dpi=200)
    return buffer.getvalue()


def save_accuracy_plot(results: Results, path: Path) -> None:
    figure = plot_accuracy_by_task([MethodResults(results.title, [results], path.parent)])
    write_atomically(path, render_figure(figure, "png"))

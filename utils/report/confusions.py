"""Plots the confusion matrix of an evaluation."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from utils.report.figures import apply_style, label_cells

MAX_CLASS_COUNT = 30


@apply_style
def plot_confusion_matrix(
    image_counts: Mapping[str, int], confusions: Sequence[tuple[str, str, int]]
) -> Figure:
    """Plot up to `MAX_CLASS_COUNT` classes, preferring those in the most frequent confusions."""
    confused = (
        name
        for true_class, predicted_class, _ in confusions
        for name in (true_class, predicted_class)
    )
    names = sorted(list(dict.fromkeys([*confused, *image_counts]))[:MAX_CLASS_COUNT])
    row_names = [name for name in names if name in image_counts]
    counts = np.array(
        [
            [
                image_counts[true_class] * (true_class == predicted_class)
                for predicted_class in names
            ]
            for true_class in row_names
        ]
    )
    for true_class, predicted_class, count in confusions:
        if true_class in names:
            counts[row_names.index(true_class), names.index(true_class)] -= count
            if predicted_class in names:
                counts[row_names.index(true_class), names.index(predicted_class)] = count
    percentages = 100 * counts / np.array([image_counts[name] for name in row_names])[:, None]
    figure = Figure((3 + 0.3 * len(names), 2 + 0.3 * len(row_names)))
    axes = figure.subplots()
    heatmap = axes.imshow(percentages, cmap="viridis", vmin=0, vmax=100)
    label_cells(heatmap, np.where(counts, percentages, np.nan), "{:.0f}", 7)
    axes.set_xticks(range(len(names)), [name[:24] for name in names], rotation=90)
    axes.set_yticks(range(len(row_names)), [name[:24] for name in row_names])
    axes.set(xlabel="Predicted class", ylabel="True class", title="% of each class's images")
    return figure

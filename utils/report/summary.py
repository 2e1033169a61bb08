"""Creates the tables of a comparison."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, median, stdev

from scipy.special import stdtrit

from utils.report.cells import (
    BLANK_CELL,
    LEAD_MARKER,
    create_cost_cell,
    create_mean_cell,
    create_metric_cell,
    describe_lead,
    rank_cells,
)
from utils.report.collect import Comparison, MethodResults, collect_comparisons, find_differing_keys
from utils.report.paper import format_paper_note, get_paper_results
from utils.report.table import Cell, Column, Table

METRICS = {"Avg-Acc": "avg_acc", "Last-Acc": "last_acc", "Forgetting": "forgetting"}
ONLINE_METRICS = {"AUC-Acc": "avg_acc", "Last-Acc": "last_acc"}
TRANSFER_METRICS = {"BWT": "backward_transfer", "Task known": "task_known_acc"}
COST_COLUMNS = {
    Column("Train", group="GFLOPs/image"): ("train_flops_per_image", 1e9),
    Column("Test", group="GFLOPs/image"): ("test_flops_per_image", 1e9),
    Column("Kept", group="MB"): ("kept_bytes", 1e6),
    Column("Peak", group="MB"): ("peak_memory_bytes", 1e6),
    Column("Total s"): ("total_seconds", 1),
}
NME_METRICS = {"NME Avg-Acc": "nme_avg_acc", "NME Last-Acc": "nme_last_acc"}


def create_titles(comparisons: Sequence[Comparison]) -> list[str]:
    """Return a title per comparison: data set, scenario, and any keys needed to make it unique."""
    base_titles = [
        f"{comparison.first_run.protocol['dataset']}, {comparison.scenario_title}"
        for comparison in comparisons
    ]
    protocols = [
        comparison.first_run.protocol | {"data": comparison.first_run.data_fingerprint}
        for comparison in comparisons
    ]
    titles = []
    for title, protocol in zip(base_titles, protocols, strict=True):
        same_title_protocols = [
            other
            for other_title, other in zip(base_titles, protocols, strict=True)
            if other_title == title
        ]
        titles.append(
            ", ".join(
                [
                    title,
                    *(
                        f"{key}={protocol[key]}"
                        for key in find_differing_keys(same_title_protocols)
                    ),
                ]
            )
        )
    return titles


def get_metrics(comparison: Comparison) -> dict[str, str]:
    """Return the attribute of `Results` for each column name."""
    return ONLINE_METRICS if comparison.first_run.online else METRICS


def describe_comparison(comparison: Comparison) -> str:
    """Return a paragraph on the data, tasks, backbone and transforms of `comparison`."""
    run = comparison.first_run
    protocol = comparison.first_run.protocol
    tasks = run.scenario.describe(run.task_sizes)
    return (
        f"{len(run.class_order)} classes in {tasks}, "
        f"{run.scenario.order_description}. "
        f"{run.train_images:,} training and {run.test_images:,} test images (split: {run.split}). "
        f"{protocol['weights']} at {protocol['img_size']} px, "
        f"{'normalised' if protocol['normalize'] else 'not normalised'}, "
        f"{protocol['transforms']} transforms."
    )


def create_accuracy_table(comparison: Comparison, title: str) -> Table:
    """Return the accuracy metrics of each method, and the paper's results if they apply."""
    methods = comparison.methods
    columns = {
        Column("Seeds"): [Cell(str(len(method.runs)), len(method.runs)) for method in methods]
    }
    for name, metric in get_metrics(comparison).items():
        cells = [create_metric_cell(method, metric) for method in methods]
        columns[Column(name, ("std",))] = rank_cells(cells, min if metric == "forgetting" else max)
    notes = ["Percent; mean ± sample standard deviation over seeds."]
    notes += describe_lead("Last-Acc", comparison.labels, columns[Column("Last-Acc", ("std",))])
    for name, metric in TRANSFER_METRICS.items():
        if any(method.compute_mean(metric) is not None for method in methods):
            columns[Column(name, ("std",))] = rank_cells(
                [create_metric_cell(method, metric) for method in methods], max
            )
    for index, name in enumerate(comparison.first_run.scenario.task_names):
        cells = [
            create_mean_cell([run.accuracy_matrix[-1][index] for run in method.runs])
            for method in methods
        ]
        columns[Column(name, ("std",), "Domain")] = rank_cells(cells, max)
    if any(method.runs[0].has_imbalanced_test_set for method in methods):
        cells = [create_metric_cell(method, "mean_class_acc") for method in methods]
        columns[Column("Class mean", ("std",))] = rank_cells(cells, max)
        notes.append("The test set is uneven. The class mean counts all classes alike.")
    if caveat := comparison.first_run.scenario.caveat:
        notes.append(caveat)
    if any(method.runs[0].nme_last_acc is not None for method in methods):
        for name, metric in NME_METRICS.items():
            columns[Column(name, ("std",))] = [
                create_metric_cell(method, metric) for method in methods
            ]
        notes.append("NME: by the nearest mean of exemplars, and not by the head.")
    for name in dict.fromkeys(
        name for method in methods for name in method.runs[0].tasks[-1].others
    ):
        cells = [
            create_mean_cell([run.tasks[-1].others.get(name) for run in method.runs])
            for method in methods
        ]
        columns[Column(f"{name} Last-Acc", ("std",))] = cells
    if len({tuple(run.seed for run in method.runs) for method in methods}) > 1:
        notes.append("The methods' seeds differ.")
    paper_results = get_paper_results(comparison)
    if any(method.runs[0].title in paper_results for method in methods):
        for index, name in enumerate(list(get_metrics(comparison))[:2]):
            paper_values = [
                paper_results.get(method.runs[0].title, [None, None])[index] for method in methods
            ]
            columns[Column(f"Paper's {name}")] = [
                BLANK_CELL if value is None else Cell(f"{value:.2f}", value)
                for value in paper_values
            ]
        notes.append(format_paper_note(comparison))
    if comparison.superseded_count:
        notes.append(
            f"Left out as repeats or as runs of other code: {comparison.superseded_count}."
        )
    if reused := [method.label for method in methods if any(run.reused for run in method.runs)]:
        notes.append(f"Reused after the code changed: {', '.join(reused)}.")
    return _create_table(f"Accuracy: {title}", comparison.labels, columns, notes)


def create_accuracy_tables(directories: Sequence[Path]) -> list[Table]:
    comparisons = collect_comparisons(directories)
    return list(map(create_accuracy_table, comparisons, create_titles(comparisons)))


def create_difference_table(comparison: Comparison, title: str) -> Table:
    """Return each method's paired difference from the first method."""
    reference, *others = comparison.methods
    columns = {
        Column(f"Δ {name}", ("low", "high")): [
            create_difference_cell(method, reference, metric) for method in others
        ]
        for name, metric in get_metrics(comparison).items()
    }
    note = "Points, paired by seed, with the 95% t interval where two or more seeds are shared."
    return _create_table(
        f"Difference from {reference.label}: {title}", comparison.labels[1:], columns, [note]
    )


def create_cost_table(comparison: Comparison, title: str) -> Table:
    """Return each method's parameter count, times, FLOPs and memory."""
    methods = comparison.methods
    first_runs = [method.runs[0] for method in methods]
    percentages = [run.trainable_percent for run in first_runs]
    columns = {
        Column("Trainable parameters"): [
            Cell(f"{run.trainable_parameters:,}", run.trainable_parameters) for run in first_runs
        ],
        Column("% of the ViT"): [
            Cell(f"{percentage:.2f}", percentage) for percentage in percentages
        ],
        Column("Batch"): [
            Cell(str(run.method["batch_size"]), run.method["batch_size"]) for run in first_runs
        ],
    }
    for name, metric in (
        ("Train ms/image", "train_ms_per_image"),
        ("Test ms/image", "test_ms_per_image"),
    ):
        times = [median(getattr(run, metric) for run in method.runs) for method in methods]
        columns[Column(name)] = rank_cells(
            [Cell(f"{milliseconds:.2f}", milliseconds) for milliseconds in times], min
        )
    for column, (metric, unit) in COST_COLUMNS.items():
        columns[column] = rank_cells(
            [create_cost_cell(method.compute_mean(metric), unit) for method in methods], min
        )
    hardware = {
        f"{task.device}, {run.config['precision']}"
        for method in methods
        for run in method.runs
        for task in run.tasks
    }
    notes = [
        "Times for an image are medians over tasks and seeds, with loading and without any cache.",
        "Training FLOPs are those of the ViT's blocks, over all passes that an image takes.",
        f"Hardware: {'; '.join(sorted(hardware))}.",
    ]
    if len(hardware) > 1:
        notes.append("The hardware or compilation differs, so these times do not compare.")
    if len({run.method["batch_size"] for run in first_runs}) > 1:
        notes.append("Batch sizes differ, and on a GPU small batches are slower.")
    return _create_table(f"Cost: {title}", comparison.labels, columns, notes)


def create_class_table(comparison: Comparison, title: str) -> Table:
    """Return each class's accuracy after the last task. It is empty if no run recorded them."""
    scores: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for method in comparison.methods:
        for run in method.runs:
            for name, accuracy in zip(run.class_names, run.class_accuracy, strict=False):
                if accuracy is not None:
                    scores[name][method.label].append(accuracy)
    rows = [
        (name, [create_mean_cell(scores[name][label]) for label in comparison.labels])
        for name in sorted(scores)
    ]
    columns = [Column(label, ("std",)) for label in comparison.labels]
    return Table(f"Classes: {title}", columns, rows, ["Percent, after the last task."], "Class")


def create_main_tables(comparison: Comparison, title: str) -> list[Table]:
    """Return the accuracy, difference and cost tables of `comparison`."""
    differences = (
        [create_difference_table(comparison, title)] if len(comparison.methods) > 1 else []
    )
    return [
        create_accuracy_table(comparison, title),
        *differences,
        create_cost_table(comparison, title),
    ]


def create_overview_table(comparisons: Sequence[Comparison]) -> Table:
    """Return one row per method and columns per scenario, as in the paper's Tables 1 to 3."""
    labels = list(dict.fromkeys(label for comparison in comparisons for label in comparison.labels))
    columns = {}
    for comparison, title in zip(comparisons, create_titles(comparisons), strict=True):
        by_label = {method.label: method for method in comparison.methods}
        for name, metric in list(get_metrics(comparison).items())[:2]:
            cells = [
                create_metric_cell(by_label[label], metric) if label in by_label else BLANK_CELL
                for label in labels
            ]
            columns[Column(name, ("std",), title)] = rank_cells(cells, max, mark_lead=True)
    note = (
        "Percent; mean ± sample standard deviation over seeds. The best is bold and the second "
        f"underlined. {LEAD_MARKER} marks a lead that exceeds the standard deviations of both."
    )
    return _create_table("Overview", labels, columns, [note])


def create_difference_cell(method: MethodResults, reference: MethodResults, metric: str) -> Cell:
    """Return the mean difference in `metric` over common seeds, with its 95% t interval."""
    reference_values = {run.seed: getattr(run, metric) for run in reference.runs}
    differences = [
        getattr(run, metric) - reference_values[run.seed]
        for run in method.runs
        if run.seed in reference_values
    ]
    if not differences:
        return BLANK_CELL
    mean = fmean(differences)
    if len(differences) == 1:
        return Cell(f"{mean:+.2f}", mean)
    half_width = (
        float(stdtrit(len(differences) - 1, 0.975)) * stdev(differences) / len(differences) ** 0.5
    )
    return Cell(
        f"{mean:+.2f} [{mean - half_width:+.2f}, {mean + half_width:+.2f}]",
        mean,
        (mean - half_width, mean + half_width),
    )


def _create_table(
    title: str, labels: Sequence[str], columns: dict[Column, list[Cell]], notes: list[str]
) -> Table:
    rows = [
        (label, [cells[index] for cells in columns.values()]) for index, label in enumerate(labels)
    ]
    return Table(title, list(columns), rows, notes)

"""Stores full-size runs in results/, and writes the accuracy tables of the docs from them.

A table replaces the text between `<!-- results:NAME -->` and `<!-- /results -->` in a page.
"""

import argparse
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev

from pydantic import BaseModel

from utils.runs.records import Results
from utils.system.errors import UserError
from utils.system.files import ROOT, read_json, write_json
from utils.system.limits import EPOCH_KEYS

PAGES = ("README.md", "docs/results.md")
BLOCK = re.compile(r"(<!-- results:(\w+) -->\n).*?(<!-- /results -->)", re.DOTALL)
ARCHITECTURE = "vit_base_patch16_224"
MIN_IMAGE_FRACTION = 0.999
"""A copy of a data set may lack a few files. The tables state each run's number of images."""


class Benchmark(BaseModel):
    title: str
    task_sizes: list[int]
    image_count: int

    def contains(self, run: Results) -> bool:
        """Return whether `run` tested a ViT-B/16 at 224 px on all tasks and images."""
        return (
            run.task_sizes == self.task_sizes
            and run.train_images + run.test_images >= MIN_IMAGE_FRACTION * self.image_count
            and run.protocol["weights"].startswith(f"{ARCHITECTURE}.")
            and run.config["pretrained"]
            and run.protocol["img_size"] == 224
            and not run.protocol["val_fraction"]
        )


class Figure(BaseModel):
    """A published Last-Acc. `epochs` is None if its source does not state the schedule."""

    dataset: str
    title: str
    weights: str
    epochs: int | None = None
    last_acc: float
    source: str


class Published(BaseModel):
    benchmarks: dict[str, Benchmark]
    sources: dict[str, str]
    figures: list[Figure]


@dataclass(frozen=True)
class Row:
    """The stored runs of one method and protocol, and the figure published for its weights."""

    runs: dict[Path, Results]
    figure: Figure | None

    @property
    def sample(self) -> Results:
        return next(iter(self.runs.values()))

    @property
    def has_published_schedule(self) -> bool:
        return self.figure is not None and self.figure.epochs in (None, count_epochs(self.sample))

    def format_metric(self, name: str) -> str:
        """Return the mean of the metric `name` over the seeds, with its standard deviation."""
        values = [getattr(run, name) for run in self.runs.values()]
        return f"{fmean(values):.2f}" + (f" ± {stdev(values):.2f}" if len(values) > 1 else "")


def read_published(root: Path) -> Published:
    """Return the benchmarks and the published figures of the checkout `root`."""
    return Published.model_validate(read_json(root / "results/published.json"))


def count_epochs(run: Results) -> int:
    """Return the number of epochs in the first task of `run`, or 0 if its method has none."""
    if not any(run.method.get(key) for key in EPOCH_KEYS):
        return 0
    image_count = sum(count for count, _ in run.class_images[: run.task_sizes[0]])
    return round(run.tasks[0].images_trained / image_count)


def get_weights_tag(run: Results) -> str:
    """Return timm's tag of the weights that `run` trained on."""
    return run.protocol["weights"].removeprefix(f"{ARCHITECTURE}.")


def collect_rows(root: Path, published: Published, dataset: str) -> list[Row]:
    """Return the rows of `dataset`. A published figure without a stored run has an empty row."""
    groups: dict[str, dict[Path, Results]] = defaultdict(dict)
    for file in sorted((root / "results").rglob("results.json")):
        run = Results.read(file)
        if run.protocol["dataset"] == dataset and published.benchmarks[dataset].contains(run):
            key = repr([sorted(run.protocol.items()), sorted(run.method.items())])
            groups[key][file.relative_to(root)] = run
    figures = {(f.title, f.weights): f for f in published.figures if f.dataset == dataset}
    rows = []
    for runs in groups.values():
        run = next(iter(runs.values()))
        rows.append(Row(runs, figures.get((run.title, get_weights_tag(run)))))
    reproduced = [row.figure for row in rows if row.has_published_schedule]
    rows.sort(key=lambda row: -row.sample.last_acc)
    return rows + [Row({}, figure) for figure in figures.values() if figure not in reproduced]


def format_benchmark_table(root: Path, published: Published, dataset: str) -> str:
    """Return the table of all stored runs and published figures on `dataset`."""
    header = ["Method", "Weights", "Normalized", "Epochs", "Batch", "Precision", "Images", "Seeds"]
    lines = []
    for row in collect_rows(root, published, dataset):
        figure = row.figure
        if row.runs:
            run = row.sample
            cells = [
                run.title,
                f"`{get_weights_tag(run)}`",
                "yes" if run.protocol["normalize"] else "no",
                str(count_epochs(run)),
                str(run.method["batch_size"]),
                run.method["precision"],
                f"{run.train_images:,} + {run.test_images:,}",
                ", ".join(f"[{r.seed}](../{file.as_posix()})" for file, r in row.runs.items()),
                row.format_metric("avg_acc"),
                row.format_metric("last_acc"),
            ]
            figure = figure if row.has_published_schedule else None
        elif figure:
            epochs = "" if figure.epochs is None else str(figure.epochs)
            cells = [figure.title, f"`{figure.weights}`", "", epochs, *[""] * 5, "not run"]
        lines.append([*cells, format_figure(figure, published)])
    return format_table([*header, "Avg-Acc", "Last-Acc", "Published Last-Acc"], lines)


def format_summary_table(root: Path, published: Published) -> str:
    """Return the table of the stored runs that have a published figure's weights and schedule."""
    lines = [
        [
            benchmark.title,
            row.sample.title,
            row.format_metric("last_acc"),
            format_figure(row.figure, published),
        ]
        for dataset, benchmark in published.benchmarks.items()
        for row in collect_rows(root, published, dataset)
        if row.runs and row.has_published_schedule
    ]
    return format_table(["Data set", "Method", "Last-Acc", "Published Last-Acc"], lines)


def format_figure(figure: Figure | None, published: Published) -> str:
    """Return `figure` with a link to its source, or "" if there is none."""
    if figure is None:
        return ""
    return f"{figure.last_acc} ([{figure.source}]({published.sources[figure.source]}))"


def format_table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    """Return a Markdown table."""
    rows = [header, ["---"] * len(header), *lines]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in rows)


def render_page(root: Path, page: str) -> str:
    """Return the text of `page` with each of its tables regenerated."""
    published = read_published(root)

    def render_block(match: re.Match[str]) -> str:
        if match[2] == "summary":
            return match[1] + format_summary_table(root, published) + match[3]
        return match[1] + format_benchmark_table(root, published, match[2]) + match[3]

    return BLOCK.sub(render_block, (root / page).read_text("utf-8"))


def store_run(root: Path, file: Path) -> Path:
    """Copy the results `file` to results/ without its local paths, and return the new path."""
    run = Results.read(file)
    dataset = run.protocol["dataset"]
    benchmark = read_published(root).benchmarks.get(dataset)
    if not benchmark or not benchmark.contains(run):
        raise UserError(f"{file} is not a full-size run on a benchmark in results/published.json")
    name = f"{Path(run.method['model_name']).stem}-{file.parent.name.partition('-')[2][:8]}"
    target = root / "results" / dataset / name / "results.json"
    content = read_json(file)
    content["config"] |= {"data_root": "data", "output_dir": "logs"}
    write_json(target, content)
    return target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path, help="directories of finished runs to store")
    for directory in parser.parse_args().runs:
        for file in sorted(directory.resolve().rglob("results.json")):
            try:
                print(f"Stored {store_run(ROOT, file)}")
            except UserError as error:
                parser.exit(1, f"error: {error}\n")
    for page in PAGES:
        (ROOT / page).write_text(render_page(ROOT, page), "utf-8")


if __name__ == "__main__":
    main()

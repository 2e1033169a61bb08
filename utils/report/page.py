"""Writes a report: one self-contained HTML page, and its tables and figures as files."""

import base64
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from os import PathLike
from pathlib import Path

from jinja2 import Template
from matplotlib.figure import Figure

from utils.report import figures, summary
from utils.report.collect import Comparison, collect_comparisons
from utils.report.table import Table, slugify
from utils.runs.records import FORMAT_VERSION, Results
from utils.runs.token_maps import read_token_maps
from utils.system.files import escape_surrogates
from utils.system.output_files import write_output_files

MAX_TOKEN_MAP_FIGURES = 3  # a sweep would otherwise fill the page with them


@dataclass(frozen=True)
class EmbeddedFigure:
    png: str
    width: int
    caption: str


@dataclass(frozen=True)
class Section:
    title: str
    text: str
    tables: list[Table]
    figures: list[EmbeddedFigure] = field(default_factory=list)


@dataclass(frozen=True)
class Report:
    """The result of a comparison. It prints as its tables, and renders as HTML in a notebook."""

    directory: Path | None
    """The directory of index.html and the other files. None if no run has finished."""
    tables: list[Table] = field(default_factory=list)
    results: dict[str, list[Results]] = field(default_factory=dict)
    """Each method's runs, by its label in the tables."""

    def __repr__(self) -> str:
        page = [f"Report: {self.directory / 'index.html'}"] if self.directory else []
        return "\n\n".join(["", *(table.to_text() for table in self.tables), *page])[1:]

    def _repr_html_(self) -> str:
        return "".join(table.to_html() for table in self.tables)


def _get_default_directory(comparisons: Sequence[Comparison], parent: Path) -> Path:
    """Return a directory named by a digest of the runs, so that other reports do not replace it."""
    runs = [
        (run.started, run.seed)
        for comparison in comparisons
        for method in comparison.methods
        for run in method.runs
    ]
    digest = hashlib.sha256(repr([FORMAT_VERSION, runs]).encode()).hexdigest()[:8]
    return parent / "reports" / f"{slugify(comparisons[0].first_run.protocol['dataset'])}-{digest}"


def write_report(
    runs: Sequence[Path],
    title: str,
    out: str | PathLike[str] | None,
    parent: Path = Path("logs"),
    stored: bool = False,
) -> Report:
    """Report the finished runs in or below `runs`, to `out` or to a directory below `parent`.

    `stored` adds the comparable runs that ship with the project.
    """
    if not (comparisons := collect_comparisons(runs, stored)):
        return Report(None)
    output_directory = (
        Path(out).expanduser() if out else _get_default_directory(comparisons, parent)
    )
    has_overview = len(comparisons) > 1
    sections = (
        [Section("", "", [summary.create_overview_table(comparisons)])] if has_overview else []
    )
    printed_tables = [table for section in sections for table in section.tables]
    files: dict[str, bytes] = {}
    names = summary.create_titles(comparisons)
    for number, (comparison, name) in enumerate(zip(comparisons, names, strict=True), 1):
        main_tables = summary.create_main_tables(comparison, name)
        class_table = summary.create_class_table(comparison, name)
        section = Section(
            name,
            summary.describe_comparison(comparison),
            [*main_tables, class_table] if class_table.rows else list(main_tables),
        )
        printed_tables += main_tables
        sections.append(section)
        prefix = f"{number}-" if has_overview else ""
        for table in section.tables:
            file_name = f"{prefix}{slugify(table.title.split()[0])}.csv"
            files[file_name] = table.to_csv().encode("utf-8-sig")
        for stem, figure, caption in _create_figures(comparison):
            files[f"{prefix}{stem}.pdf"] = figures.render_figure(figure, "pdf")
            png = base64.b64encode(figures.render_figure(figure, "png")).decode()
            section.figures.append(EmbeddedFigure(png, round(110 * figure.get_figwidth()), caption))
    tables = [table for section in sections for table in section.tables]
    template = Template(
        Path(__file__).with_name("page.html").read_text("utf-8"), autoescape=True, trim_blocks=True
    )
    texts = {
        "tables.md": "\n".join(table.to_markdown() for table in tables),
        "tables.tex": "% Needs \\usepackage{booktabs,adjustbox}\n"
        + "\n".join(table.to_latex() for table in tables),
        "index.html": template.render(title=title, sections=sections),
    }
    if has_overview:
        files["overview.csv"] = tables[0].to_csv().encode("utf-8-sig")
    files |= {name: escape_surrogates(text).encode() for name, text in texts.items()}
    # An earlier report's token maps may show images that this report must not.
    write_output_files(output_directory, files, stale_glob="*tokens-*.pdf")
    results: dict[str, list[Results]] = {}
    for method in (method for comparison in comparisons for method in comparison.methods):
        results.setdefault(method.label, []).extend(method.runs)
    return Report(output_directory, printed_tables, results)


def _create_figures(comparison: Comparison) -> Iterator[tuple[str, Figure, str]]:
    """Yield the file stem, the figure and the caption of each figure of `comparison`."""
    methods = comparison.methods
    if keys := comparison.grid_keys:
        yield (
            "grid",
            figures.plot_grid_heatmaps(methods, keys),
            "Means over seeds. A white cell has no run.",
        )
    online = comparison.first_run.online
    period = "along the stream" if online else "after each task"
    yield (
        "accuracy-by-task",
        figures.plot_accuracy_by_task(methods),
        f"Accuracy {period}. Lines and bars are means over seeds, "
        "and bands one standard deviation.",
    )
    if not online:
        yield (
            "accuracy-matrices",
            figures.plot_accuracy_matrices(methods),
            "Accuracy on each task's test images as later tasks are learned, among all classes "
            "so far.",
        )
    methods_with_costs = [
        method for method in methods if method.compute_mean("train_flops_per_image")
    ]
    if len(methods_with_costs) > 1:
        yield (
            "accuracy-by-cost",
            figures.plot_accuracy_by_cost(methods_with_costs),
            "Last-Acc against each cost, as means over seeds. Up and to the left is better.",
        )
    methods_with_maps = (
        (method, maps)
        for method in methods
        if (maps := read_token_maps(method.runs[0], method.directory))
    )
    for number, (method, maps) in enumerate(islice(methods_with_maps, MAX_TOKEN_MAP_FIGURES), 1):
        yield (
            f"tokens-{number}",
            figures.plot_token_maps(maps, method.runs[0].class_names),
            f"{method.label} after the last task, seed {method.runs[0].seed}. Middle: the pool key "
            "nearest to each image token in the last prompted block; one colour is one prompt in "
            "all images, and rare prompts are grey. Bottom: the token's weight in the feature "
            "(Eq. 9), relative to a plain mean.",
        )

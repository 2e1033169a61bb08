"""Formats a table as text, Markdown, HTML, CSV or LaTeX, and escapes its content for each."""

import csv
import io
import re
import shutil
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate, groupby
from math import inf
from pathlib import Path

from anyascii import anyascii

from utils.system.files import escape_surrogates


@dataclass(frozen=True)
class Cell:
    """A measurement. CSV output has `value` and `spread` instead of `text`."""

    text: str
    value: float | None = None
    spread: tuple[float, ...] = ()
    rank: int = 0
    """1 for the column's best value, 2 for the second best, and otherwise 0."""

    def __str__(self) -> str:
        return re.sub(r"-(?=\d)", "\N{MINUS SIGN}", self.text)

    def format_by_rank(self, text: str, best_pattern: str, second_pattern: str) -> str:
        """Return `text` formatted with the pattern for this cell's rank, if it has one."""
        return {1: best_pattern, 2: second_pattern}.get(self.rank, "{}").format(text)


@dataclass(frozen=True)
class Column:
    name: str
    spread: tuple[str, ...] = ()
    """The names of the CSV columns for its cells' `spread`."""
    group: str = ""
    """A heading that spans the adjacent columns with the same `group`."""

    @property
    def full_name(self) -> str:
        return f"{self.group}: {self.name}" if self.group else self.name


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[Column]
    rows: list[tuple[str, list[Cell]]]
    """The label and the cells of each row."""
    notes: list[str] = field(default_factory=list)
    label: str = "Method"
    """The heading of the first column."""

    @property
    def header(self) -> list[str]:
        return [self.label, *(column.full_name for column in self.columns)]

    @property
    def groups(self) -> list[tuple[str, int]]:
        """The name and column count of each group heading. Empty if no column has a group."""
        spans = [
            (name, len(list(columns)))
            for name, columns in groupby(column.group for column in self.columns)
        ]
        return spans if any(name for name, _ in spans) else []

    def to_text(self) -> str:
        """Return plain text. Columns beyond the terminal's width wrap into further blocks."""
        max_width = shutil.get_terminal_size().columns if sys.stdout.isatty() else inf
        grid = [
            self.header,
            *([_replace_control_characters(label), *map(str, cells)] for label, cells in self.rows),
        ]
        widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
        grid.insert(1, ["-" * width for width in widths])
        labels = [row[0].ljust(widths[0]) for row in grid]
        blocks = [labels]
        for index, width in enumerate(widths[1:], 1):
            if index > 1 and len(blocks[-1][0]) + 2 + width > max_width:
                blocks.append(labels)
            pairs = zip(blocks[-1], grid, strict=True)
            blocks[-1] = [f"{line}  {row[index].rjust(width)}" for line, row in pairs]
        body = "\n\n".join(map("\n".join, blocks))
        return "\n".join(
            [
                _replace_control_characters(self.title),
                body,
                *map(_replace_control_characters, self.notes),
            ]
        )

    def to_markdown(self) -> str:
        grid = [list(map(_escape_markdown, self.header)), [":--", *["--:"] * len(self.columns)]]
        grid += [
            [
                _escape_markdown(label),
                *(cell.format_by_rank(str(cell), "**{}**", "<u>{}</u>") for cell in cells),
            ]
            for label, cells in self.rows
        ]
        body = "\n".join(f"| {' | '.join(row)} |" for row in grid)
        return (
            "\n\n".join(
                [f"### {_escape_markdown(self.title)}", body, *map(_escape_markdown, self.notes)]
            )
            + "\n"
        )

    def to_html(self) -> str:
        from jinja2 import Template

        source = Path(__file__).with_name("table.html").read_text("utf-8")
        return escape_surrogates(
            Template(source, autoescape=True, trim_blocks=True).render(table=self)
        )

    def to_csv(self) -> str:
        buffer = io.StringIO()
        writer = csv.writer(buffer, lineterminator="\n")
        names = [
            f"{column.full_name} {part}".strip()
            for column in self.columns
            for part in ("", *column.spread)
        ]
        writer.writerow(map(escape_csv_formula, [self.label, *names]))
        for label, cells in self.rows:
            numbers = [
                number
                for column, cell in zip(self.columns, cells, strict=True)
                for number in (cell.value, *(cell.spread or [None] * len(column.spread)))
            ]
            writer.writerow(
                [
                    escape_csv_formula(label),
                    *(None if number is None else round(number, 4) for number in numbers),
                ]
            )
        return escape_surrogates(buffer.getvalue())

    def to_latex(self) -> str:
        """Return a LaTeX table, which needs the booktabs and adjustbox packages."""

        def format_row(label: str, cells: Iterable[str]) -> str:
            return " & ".join([f"{{{_escape_latex(label)}}}", *cells]) + r" \\"

        rank_patterns = r"\textbf{{{}}}", r"\underline{{{}}}"
        body = [
            format_row(
                label,
                (cell.format_by_rank(_escape_latex(str(cell)), *rank_patterns) for cell in cells),
            )
            for label, cells in self.rows
        ]
        spans = (
            rf"\multicolumn{{{column_count}}}{{c}}{{{_escape_latex(name)}}}"
            for name, column_count in self.groups
        )
        ends = accumulate(column_count for _, column_count in self.groups)
        rules = (
            rf"\cmidrule(lr){{{end - column_count + 2}-{end + 1}}}"
            for (name, column_count), end in zip(self.groups, ends, strict=True)
            if name
        )
        return "\n".join(
            [
                r"\begin{table}",
                r"\centering",
                rf"\caption{{{_escape_latex(' '.join([f'{self.title}.', *self.notes]))}}}",
                rf"\label{{tab:{slugify(anyascii(self.title))}}}",
                r"\medskip",
                r"\begin{adjustbox}{max width=\linewidth}",
                rf"\begin{{tabular}}{{l{'r' * len(self.columns)}}}",
                r"\toprule",
                *([format_row("", spans), " ".join(rules)] if self.groups else []),
                format_row(self.label, (_escape_latex(column.name) for column in self.columns)),
                r"\midrule",
                *body,
                r"\bottomrule",
                r"\end{tabular}",
                r"\end{adjustbox}",
                "\\end{table}\n",
            ]
        )


def slugify(text: str) -> str:
    return re.sub(r"[\W_]+", "-", text).strip("-").lower()


def escape_csv_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


def _replace_control_characters(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", escape_surrogates(text))


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&$~#]", r"\\\g<0>", _replace_control_characters(text))


_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "\N{MINUS SIGN}": "$-$",
        "†": r"$^\dagger$",
        "Δ": r"$\Delta$",
    }
)


def _escape_latex(text: str) -> str:
    return _replace_control_characters(text).translate(_LATEX_ESCAPES)

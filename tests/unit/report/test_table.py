"""Ranking of cells, and the output formats of a table."""

from utils.report.cells import create_mean_cell, describe_lead, rank_cells
from utils.report.table import Cell, Column, Table


def test_ranks_use_unrounded_values_and_lead_is_compared_with_seed_spread():
    close_cells = rank_cells(
        [
            create_mean_cell([50.001]),
            create_mean_cell([50.004]),
            create_mean_cell([None]),
            create_mean_cell([1]),
        ],
        max,
    )
    assert [(str(cell), cell.rank) for cell in close_cells] == [
        ("50.00", 2),
        ("50.00", 1),
        ("-", 0),
        ("1.00", 0),
    ]
    assert [
        cell.rank for cell in rank_cells([create_mean_cell([value]) for value in (2, 2, 1)], max)
    ] == [
        1,
        1,
        0,
    ]
    for runner_up, verdict, mark in (([1, 3], "exceeds", "†"), ([0, 8], "is within", "")):
        cells = rank_cells(
            [create_mean_cell(runner_up), create_mean_cell([5, 7])], max, mark_lead=True
        )
        assert str(cells[1]) == f"6.00 ± 1.41{mark}"
        assert f"which {verdict} the spread" in describe_lead("Acc", "ab", cells)[0]
    assert "one seed" in describe_lead("Acc", "abcd", close_cells)[0]


def test_formats_have_grouped_headers_label_and_minus_signs():
    columns = [Column("n"), Column("Avg", group="A_1"), Column("Last", group="A_1")]
    cells = [Cell("-"), Cell("-1.50", -1.5, rank=1), Cell("2.00", 2, rank=2)]
    table = Table("Über all", columns, [("B0-1", cells)])
    for line in (
        r"\label{tab:uber-all}",
        r"{} & \multicolumn{1}{c}{} & \multicolumn{2}{c}{A\_1} \\",
        r"\cmidrule(lr){3-4}",
        r"{B0-1} & - & \textbf{$-$1.50} & \underline{2.00} \\",
    ):
        assert line in table.to_latex().splitlines()
    assert 'colspan="2">A_1</th>' in table.to_html()
    assert "**\N{MINUS SIGN}1.50** | <u>2.00</u>" in table.to_markdown()
    assert table.to_csv() == "Method,n,A_1: Avg,A_1: Last\nB0-1,,-1.5,2\n"


def test_text_table_wraps_columns_at_terminal_width(monkeypatch):
    monkeypatch.setenv("COLUMNS", "16")
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    table = Table("T", [*map(Column, ["One", "Two", "Three"])], [("a", [*map(Cell, "123")])])
    assert table.to_text().splitlines() == [
        *("T", "Method  One  Two", "------  ---  ---", "a         1    2", ""),
        *("Method  Three", "------  -----", "a           3"),
    ]

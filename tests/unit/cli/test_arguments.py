"""Parsing of `--set` and `--grid`."""

from utils.cli.arguments import parse_grid, parse_overrides


def test_parse_overrides_reads_json_and_falls_back_to_string():
    pairs = ["a=1", "b=[1,2]", "c=false", "d=my photos", "e=x=y", "f=1e-3"]
    assert parse_overrides(pairs) == {
        "a": 1,
        "b": [1, 2],
        "c": False,
        "d": "my photos",
        "e": "x=y",
        "f": 0.001,
    }


def test_parse_grid_splits_at_top_level_commas():
    grid = parse_grid(["size=10, 50", "optimizer=adam,sgd", "prompt_layers=[0,1],[2]", "a=1e-3,x"])
    assert list(grid.values()) == [[10, 50], ["adam", "sgd"], [[0, 1], [2]], [0.001, "x"]]

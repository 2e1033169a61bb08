"""The statistics, grouping, escaping and images of reports."""

import csv
import io
import json
import re
import shutil
from pathlib import Path

import pytest
from helpers import create_args, mark_slow_except, results
from scipy.stats import ttest_rel

from main import main
from utils.report import summary
from utils.report.collect import collect_comparisons
from utils.report.table import Cell, Column, Table
from utils.runs.stored import StoredRun
from utils.runs.token_maps import read_token_maps

MARKUP_NAME = r"=<script>a&b</script> | $x^$ _50% \input{y}"


@pytest.fixture(scope="module")
def comparison_directory(tmp_path_factory, image_dataset):
    """Return a directory with logs/ and report/ of two learners on two seeds."""
    root = tmp_path_factory.mktemp("comparison_directory")
    for name in ("iprompt", "l2p"):
        args = create_args(image_dataset) | {
            "model_name": name,
            "seed": [1, 2],
            "keep_images": True,
            "output_dir": str(root / "logs"),
        }
        (root / f"{name}.json").write_text(json.dumps(args))
    assert (
        main(["compare", f"{root}/l2p.json", f"{root}/iprompt.json", "--out", f"{root}/report"])
        == 0
    )
    return root


@pytest.fixture
def write_run(comparison_directory, tmp_path):
    """Return a function that copies a real results.json into `tmp_path` with changes."""
    sample = next(iter(results(comparison_directory).values()))

    def write_results(seed=1, protocol=(), config=(), **changes):
        directory = tmp_path / f"run{len(list(tmp_path.iterdir())):02}"
        directory.mkdir()
        changes |= {
            "config": sample["config"] | {"seed": seed} | dict(config),
            "protocol": sample["protocol"] | dict(protocol),
        }
        (directory / "results.json").write_text(
            json.dumps(sample | {"started": directory.name} | changes)
        )

    return write_results


def read_rows(table):
    return list(csv.DictReader(io.StringIO(table.to_csv())))


def test_compare_writes_every_format(comparison_directory):
    report = comparison_directory / "report"
    assert {file.name for file in report.iterdir()} == {
        "index.html", "tables.md", "tables.tex", "accuracy.csv", "difference.csv", "cost.csv",
        "classes.csv", ".iprompt-files.json",
        "accuracy-by-task.pdf", "accuracy-by-cost.pdf", "accuracy-matrices.pdf", "tokens-1.pdf",
    }  # fmt: skip
    page = (report / "index.html").read_text()
    assert re.findall(r'(?:src|href)="(.{10})', page) == ["data:image"] * 4
    table = list(csv.DictReader((report / "accuracy.csv").read_text("utf-8-sig").splitlines()))
    assert [row["Method"] for row in table] == ["L2P", "I-Prompt"]
    first, second = (
        run["last_acc"] for run in results(comparison_directory / "logs/iprompt").values()
    )
    assert float(table[1]["Last-Acc"]) == pytest.approx((first + second) / 2)
    assert float(table[1]["Last-Acc std"]) == pytest.approx(abs(first - second) / 2**0.5, abs=1e-4)
    for file in ("index.html", "tables.md", "tables.tex"):
        assert f"{(first + second) / 2:.2f}" in (report / file).read_text()


def test_difference_interval_matches_paired_t_test(write_run, tmp_path):
    method_accuracies = [80.0, 70.0, 76.0]
    baseline_accuracies = [78.0, 69.0, 72.0]
    for seed, (accuracy, baseline_accuracy) in enumerate(
        zip(method_accuracies, baseline_accuracies, strict=True)
    ):
        write_run(seed, last_acc=baseline_accuracy)
        write_run(seed, last_acc=accuracy, title="New", method={"model_name": "new"})
    write_run(9, last_acc=0.0)  # only the baseline has this seed
    (comparison,) = collect_comparisons([tmp_path])
    (row,) = read_rows(summary.create_difference_table(comparison, ""))
    interval = [float(row[f"Δ Last-Acc {end}"]) for end in ("low", "high")]
    assert interval == pytest.approx(
        list(ttest_rel(method_accuracies, baseline_accuracies).confidence_interval()), abs=1e-4
    )
    assert "The methods' seeds differ." in summary.create_accuracy_table(comparison, "").notes


def test_collect_drops_superseded_runs_and_groups_by_settings_and_protocol(write_run, tmp_path):
    write_run(2, last_acc=1.0, method={"size": 1}, code_fingerprint="old")
    write_run(1, last_acc=2.0, method={"size": 1})
    write_run(1, last_acc=3.0, method={"size": 1})
    write_run(1, last_acc=4.0, method={"size": 2})
    write_run(1, last_acc=5.0, protocol={"normalize": False})
    first, second = comparisons = collect_comparisons([tmp_path])
    assert [(method.label, [run.last_acc for run in method.runs]) for method in first.methods] == [
        ("I-Prompt (size=1)", [3.0]),
        ("I-Prompt (size=2)", [4.0]),
    ]
    assert (first.superseded_count, second.first_run.last_acc) == (2, 5.0)
    assert summary.create_titles(comparisons)[1] == "folder photos, B0-Inc2, normalize=False"
    assert len(summary.create_overview_table(comparisons).rows) == 3


@pytest.mark.parametrize(
    ("changes", "note"),
    [
        ({}, "not measured here."),
        ({"config": {"normalize": True}}, "differ from the paper preset in: normalize."),
        ({"split": "iprompt's own"}, "the train/test split."),
        ({"train_images": 5000}, None),
        ({"protocol": {"img_size": 160}}, None),
        ({"protocol": {"val_fraction": 0.1}}, None),
        ({"task_sizes": [25] * 4}, None),
    ],
)
def test_paper_accuracy_is_shown_only_for_its_protocol(changes, note, write_run, tmp_path):
    protocol = {
        "dataset": "cifar224",
        "weights": "vit_base_patch16_224.augreg_in21k_ft_in1k",
        "img_size": 224,
    }
    run = {
        "seed": 1993,
        "config": {"normalize": False},
        "task_sizes": [10] * 10,
        "train_images": 50000,
        "test_images": 10000,
    }
    write_run(**run | changes | {"protocol": protocol | changes.get("protocol", {})})
    table = summary.create_accuracy_table(collect_comparisons([tmp_path])[0], "")
    assert read_rows(table)[0].get("Paper's Last-Acc") == ("87.63" if note else None)
    assert note is None or table.notes[-1].endswith(note)


def test_markup_in_names_is_escaped_in_every_format(write_run, tmp_path):
    table = Table(MARKUP_NAME, [Column("x")], [(MARKUP_NAME, [Cell("-1.00", -1.0)])])
    assert read_rows(table) == [{"Method": f"'{MARKUP_NAME}", "x": "-1.0"}]
    assert r"| =\<script\>a\&b\</script\> \| \$x^\$ \_50% \\input{y} | " in table.to_markdown()
    assert r"\$x\textasciicircum{}\$ \_50\% \textbackslash{}input\{y\}" in table.to_latex()
    write_run(title=MARKUP_NAME, protocol={"dataset": MARKUP_NAME}, split=MARKUP_NAME)
    assert main(["report", str(tmp_path), "--out", str(tmp_path / "out")]) == 0
    page = (tmp_path / "out/index.html").read_text()
    assert "<script>" not in page
    assert "&lt;script&gt;a&amp;b" in page


@pytest.mark.slow
def test_study_runs_each_scenario_and_writes_overview(config, capsys):
    config("toy_a.json", tuned_epoch=1)
    scenarios = [{"suffix": "_a.json", "set": {"task_sizes": sizes}} for sizes in ([4, 2], [6])]
    Path("s.json").write_text(
        json.dumps({"title": "T", "methods": [{"config": "toy"}], "scenarios": scenarios})
    )
    assert main(["study", "s.json"]) == 0
    assert "folder photos, B4-Inc2: Last-Acc" in capsys.readouterr().out
    assert len(list(Path("logs/reports").glob("*/overview.csv"))) == 1


@pytest.mark.parametrize("dataset", mark_slow_except(["folder", "cifar224", "cub"], "cifar224"))
def test_custom_images_are_not_stored_under_any_dataset_name(dataset, config, image_dataset):
    shutil.copytree(image_dataset, dataset)
    file = config(dataset=dataset, data_root=dataset, tuned_epoch=1, init_cls=6)
    assert main(["--config", file]) == 0
    assert len(results()) == 1
    assert not list(Path("logs").rglob("*.npz"))


@pytest.mark.parametrize(
    ("dataset", "changes", "is_shown"),
    [
        ("folder", {}, False),
        ("cifar224", {}, False),
        ("cub", {}, False),
        ("digits", {}, True),
        ("cifar224", {"split": "official"}, True),
        ("cub", {"class_names": ["a"] * 200, "train_images": 9430, "test_images": 2358}, True),
    ],
)
def test_stored_images_are_shown_only_for_public_datasets(
    dataset, changes, is_shown, write_run, comparison_directory, tmp_path
):
    write_run(config={"dataset": dataset, "keep_images": False}, **changes)
    run = tmp_path / "run00"
    shutil.copy(next(comparison_directory.rglob("token_maps.npz")), run)
    assert bool(read_token_maps(StoredRun.find(run).results, run)) == is_shown


@pytest.mark.parametrize("keep_images", [True, False])
def test_report_omits_damaged_or_private_images(
    keep_images, write_run, comparison_directory, tmp_path
):
    write_run(config={"keep_images": keep_images})
    content = next(comparison_directory.rglob("token_maps.npz")).read_bytes()
    (tmp_path / "run00/token_maps.npz").write_bytes(content[:1000] if keep_images else content)
    output_directory = shutil.copytree(comparison_directory / "report", tmp_path / "out")
    assert (output_directory / "tokens-1.pdf").exists()
    assert main(["report", str(tmp_path), "--out", str(output_directory)]) == 0
    assert (output_directory / "index.html").read_text().count("data:image") == 2
    assert not (output_directory / "tokens-1.pdf").exists()


def test_report_rejects_directory_without_runs(tmp_path, run_failing_command):
    assert "no finished run" in run_failing_command("report", tmp_path)
    (tmp_path / "results.json").write_text('{"accuracy": 1}')
    assert "not iprompt's" in run_failing_command("report", tmp_path)

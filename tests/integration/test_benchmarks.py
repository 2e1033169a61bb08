"""Smoke tests of the benchmark parts that need neither a PILOT checkout nor a download."""

import math
import sys

import pytest

from benchmarks import photos
from benchmarks.speed import __main__ as speed

pytestmark = pytest.mark.slow

TINY_VIT = "--set backbone_type=test_vit img_size=32 precision=fp32 compile=false"
TINY_SEQUENCE = "--backbone test_vit --task-size 2 --class-images 3"


@pytest.fixture
def run_benchmark(monkeypatch, capsys):
    """Return a function that runs a benchmark's `main`, and returns its table's rows as dicts."""

    def run(main, arguments):
        monkeypatch.setattr(sys, "argv", ["benchmark", *arguments.split()])
        main()
        return parse_table(capsys.readouterr().out)

    return run


def parse_table(output):
    """Return the rows of a Markdown table. A repeated column name gives the first such cell."""
    header, *rows = (line[2:-2].split(" | ") for line in output.splitlines() if line[:2] == "| ")
    return [dict(reversed(list(zip(header, row, strict=True)))) for row in rows]


def get_column(rows, name):
    return [row[name] for row in rows]


def assert_positive(rows, *columns):
    assert rows
    for column in columns:
        for cell in get_column(rows, column):
            assert 0 < float(cell.replace(",", "").rstrip("x%")) < math.inf, (column, cell)


def test_methods_times_each_kind_of_learner_in_a_task_that_it_trains_in(run_benchmark):
    expected_tasks = {"icarl": "2", "ranpac": "1", "joint": "1", "mvp": "1", "simplecil": "1"}
    arguments = f"--parts methods --steps 1 --learners {' '.join(expected_tasks)} {TINY_VIT}"
    rows = run_benchmark(speed.main, arguments)
    assert {row["Method"]: row["Task"] for row in rows} == expected_tasks
    assert get_column(rows, "Batch") == ["128", "48", "128", "64", "128"]
    assert_positive(rows, "Ours")
    assert {row[column] for row in rows for column in ("PILOT", "PILOT in bf16", "Gain")} == {"-"}


def test_methods_prints_the_other_rows_and_exits_with_the_error_of_a_failed_one(
    run_benchmark, capsys
):
    with pytest.raises(SystemExit, match=r"(?s)missing failed in the toolbox.*no config missing"):
        run_benchmark(speed.main, f"--parts methods --learners missing simplecil {TINY_VIT}")
    failed_row, *other_rows = parse_table(capsys.readouterr().out)
    assert failed_row["Ours"] == "failed"
    assert_positive(other_rows, "Ours")


def test_network_times_training_and_testing(run_benchmark):
    arguments = "--parts network --learners l2p --precisions fp32 --batch-size 2 --repeats 1"
    rows = run_benchmark(speed.main, f"{arguments} {TINY_VIT}")
    assert get_column(rows, "Learner") == ["l2p"]
    assert_positive(rows, "Train", "Test")


def test_stages_times_both_stages_of_foster(run_benchmark):
    rows = run_benchmark(speed.main, f"--parts stages --batch-size 2 --repeats 1 {TINY_VIT}")
    expected = ["finetune", "icarl", "foster, boosting", "foster, compression"]
    assert get_column(rows, "Stage") == expected
    assert_positive(rows, "Train")


def test_jpeg_times_the_loader_and_training(run_benchmark):
    arguments = "--parts jpeg --per-class 1 --batch-size 2 --repeats 1"
    rows = run_benchmark(speed.main, f"{arguments} {TINY_VIT}")
    assert len(rows[0]) == 4
    assert_positive(rows, *rows[0])


def test_whole_times_a_run_on_jpegs(run_benchmark):
    arguments = "--parts whole --learners iprompt --per-class 1 --epochs 1"
    rows = run_benchmark(speed.main, f"{arguments} {TINY_VIT}")
    assert get_column(rows, "Images x epochs") == ["50 x 1"]
    assert_positive(rows, "Seconds")


def test_cifar_runs_with_an_empty_and_a_filled_compile_cache(run_benchmark):
    rows = run_benchmark(speed.main, f"--parts cifar --train-images 500 {TINY_VIT} tuned_epoch=1")
    assert get_column(rows, "Compile cache") == ["empty", "filled"]


def test_use_times_predict_and_extend(run_benchmark):
    rows = run_benchmark(speed.main, f"--parts use --learners iprompt --image-counts 10 {TINY_VIT}")
    assert_positive(rows, "predict", "extend")


def test_scaling_varies_the_image_count_and_the_task_count(run_benchmark):
    rows = run_benchmark(speed.main, "--parts scaling --train-images 1000")
    assert get_column(rows, "Training images") == ["1,000", "10,000", "1,000"]
    assert get_column(rows, "Tasks") == ["10", "10", "100"]
    assert_positive(rows, "Seconds")


def test_growth_measures_stored_size_for_both_task_counts(run_benchmark):
    rows = run_benchmark(speed.main, f"--parts growth --learners simplecil {TINY_SEQUENCE}")
    assert_positive(rows, "MB, 10 tasks", "MB, 50 tasks")


def test_planned_measures_the_first_checkpoint_for_each_class_count(run_benchmark):
    arguments = "--parts planned --learners simplecil --planned-classes 4 100"
    rows = run_benchmark(speed.main, f"{arguments} {TINY_SEQUENCE}")
    assert get_column(rows, "Planned classes") == ["4", "100"]
    assert_positive(rows, "First task, s", "Stored MB")


def test_tasks_times_every_task(run_benchmark):
    arguments = "--parts tasks --learners iprompt --task-count 3"
    rows = run_benchmark(speed.main, f"{arguments} {TINY_SEQUENCE}")
    assert get_column(rows, "Tasks") == ["3"]
    assert_positive(rows, "Total, s", "First, s", "Last, s", "Stored MB")


def test_extends_times_every_extension_and_skips_a_rehearsal_method(run_benchmark):
    arguments = "--parts extends --learners iprompt_plus icarl --task-count 2"
    rows = run_benchmark(speed.main, f"{arguments} {TINY_SEQUENCE}")
    assert get_column(rows, "Extensions") == ["2", "0"]
    assert_positive(rows[:1], "Total, s", "First, s", "Last, s", "Stored MB")


def test_startup_times_each_command(run_benchmark):
    rows = run_benchmark(speed.main, "--parts startup --repeats 1")
    assert_positive(rows, "--help", "Broken JSON", "Unknown key")


def test_photos_compares_both_jobs_with_the_plain_loop(run_benchmark):
    rows = run_benchmark(photos.main, "--photos 4 --epochs 1 --backbone test_vit")
    assert get_column(rows, "Job") == ["train", "predict"]
    assert_positive(rows, "Seconds", "Plain loop")

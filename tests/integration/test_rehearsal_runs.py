"""Tests for the additional scores that rehearsal methods report."""

from pathlib import Path

import pytest
from helpers import results

import iprompt
from main import main


@pytest.mark.slow
def test_foster_reports_teacher_and_compressed_accuracy(config, image_dataset):
    config_file = config(model_name="foster", compression_epochs=1, boosting_epochs=6, lr=0.002)
    report = iprompt.compare([config_file, {"base": config_file, "keep_teacher": False}])
    (teacher,), (student,) = report.results.values()
    assert [task.others["Compressed"] for task in teacher.tasks] == student.top1_curve
    assert teacher.last_acc != student.last_acc
    assert "Compressed Last-Acc" in str(report)
    accuracies = [iprompt.load(run).evaluate(image_dataset / "test").accuracy for run in results()]
    assert sorted(accuracies) == sorted([teacher.last_acc, student.last_acc])


def test_compare_reports_nme_only_for_methods_with_exemplars(config, capsys):
    config_files = [config(f"{name}.json", model_name=name) for name in ("icarl", "joint")]
    assert main(["compare", *config_files]) == 0
    output = capsys.readouterr().out
    icarl, joint = results().values()
    log = next(Path("logs/icarl").rglob("train.log")).read_text()
    assert "NME top1 curve" in log
    assert "Forgetting (NME)" in log
    row = next(line for line in output.splitlines() if line.startswith("iCaRL"))
    assert row.endswith(f"{icarl['tasks'][-1]['nme']['top1']:.2f}")
    assert [task["nme"] for task in joint["tasks"]] == [None] * 3
    assert joint["train_ms_per_image"] > 0.01

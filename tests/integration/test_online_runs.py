"""Tests for the commands on a Si-Blurry stream."""

from pathlib import Path

import numpy as np
import pytest
from data_helpers import STREAM_SETTINGS
from helpers import LEARNERS, results
from model_helpers import mark_slow_except

import trainer
from main import main
from utils import factory
from utils.system.errors import UserError

OFFLINE_LEARNERS = [name for name in LEARNERS if not factory.learner_class(name).runs_online]


@pytest.mark.parametrize("name", mark_slow_except(OFFLINE_LEARNERS, "icarl", "ranpac"))
def test_offline_learner_is_rejected_on_stream(name, config, run_failing_command):
    error = run_failing_command("--config", config(model_name=name, **STREAM_SETTINGS))
    assert f"{name} cannot run online" in error
    assert not Path("logs").exists()


@pytest.mark.slow
def test_compare_reports_auc_and_last_accuracy_over_seeds(config):
    config_files = [
        config(f"{name}.json", model_name=name, seed=[1, 2], **STREAM_SETTINGS)
        for name in ("iprompt", "mvp")
    ]
    assert main(["compare", *config_files, "--out", "report"]) == 0
    record = next(iter(results().values()))
    assert len(record["top1_curve"]) == 5
    assert record["avg_acc"] == pytest.approx(np.mean(record["top1_curve"]), abs=1e-3)
    header, *rows = Path("report/accuracy.csv").read_text("utf-8-sig").splitlines()
    assert header == "Method,Seeds,AUC-Acc,AUC-Acc std,Last-Acc,Last-Acc std"
    assert [row.split(",")[:2] for row in rows] == [["I-Prompt", "2"], ["MVP", "2"]]


def test_compare_rejects_different_streams(config, run_failing_command):
    first = config("first.json", seed=[1, 2], **STREAM_SETTINGS)
    second = config("second.json", seed=[1, 2], batch_size=8, **STREAM_SETTINGS)
    assert "batch_size is 4 against 8" in run_failing_command("compare", first, second)
    error = run_failing_command("compare", "iprompt", "mvp")
    assert "mvp is on a stream and iprompt is not" in error


def test_resumed_stream_ends_with_identical_checkpoint(config, monkeypatch, run_failing_command):
    argv = ["--config", config(**STREAM_SETTINGS)]
    run_period = trainer._train_task

    def fail_in_third_period(learner, *args):
        if learner.count_started_tasks() == 2:
            raise UserError("interrupted")
        return run_period(learner, *args)

    with monkeypatch.context() as patch:
        patch.setattr(trainer, "ONLINE_SAVE_INTERVAL_SECONDS", 0)
        patch.setattr(trainer, "_train_task", fail_in_third_period)
        run_failing_command(*argv)
    assert main(argv) == 0
    assert main([*argv, "--set", "output_dir=uninterrupted"]) == 0
    (resumed,) = results()
    (uninterrupted,) = results("uninterrupted")
    assert "after 2 of 5 tasks" in (resumed / "train.log").read_text()
    name = "after-task-5.safetensors"
    assert (resumed / name).read_bytes() == (uninterrupted / name).read_bytes()

"""Interruption and resumption of runs, and the estimate of their remaining time."""

import errno
import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from helpers import load_weights, mark_slow_except, results
from tqdm import tqdm

import iprompt
from main import main
from utils.engine.learner import time_estimate
from utils.engine.training.train_step import TrainStep
from utils.runs.directory import RunDirectory
from utils.system import progress
from utils.system.files import ROOT

KILL_AT_SECOND_RENAME_SCRIPT = """
import os, signal, sys
from main import main
rename = os.replace
matches = []
def replace(source, target):
    matches.append(str(target).endswith(sys.argv[1]))
    if sum(matches) == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    rename(source, target)
os.replace = replace
main(sys.argv[2:])
"""
SLOW_METHOD = """
import os, pathlib, time
import iprompt

class Learner(iprompt.learner_class("joint")):
    def after_step(self):
        if os.environ.get("SLOW"):
            pathlib.Path(f"pid-{os.getpid()}").touch()
            time.sleep(0.5)
"""


@pytest.fixture
def run_until_step(monkeypatch):
    """Return a function that runs a command and calls `stop` after `stop_step` training steps.

    That function returns the exit status and the number of steps taken.
    """

    def run_command(stop_step, stop, *argv):
        losses = []
        step = TrainStep.step

        def count_step(*args):
            losses.append(step(*args))
            if len(losses) == stop_step:
                stop()
            return losses[-1]

        with monkeypatch.context() as patch:
            patch.setattr(TrainStep, "step", count_step)
            return main(list(argv)), len(losses)

    return run_command


def raise_os_error():
    raise OSError("simulated failure")


@pytest.fixture
def interrupted_run(config, monkeypatch, run_failing_command):
    """Return the directory of a run that a full disk stopped while it saved its second task."""
    fsync = os.fsync

    def fail_after_first_checkpoint(descriptor):
        if list(Path("logs").rglob("checkpoint.json")):
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail_after_first_checkpoint)
        assert "No space left on device" in run_failing_command("--config", config())
    (checkpoint,) = Path("logs").rglob("checkpoint.json")
    return checkpoint.parent


@pytest.fixture
def run_with_copied_data(config, image_dataset, run_until_step, capsys):
    """Interrupt a run in its second task. Its images are a copy in the directory "original"."""
    shutil.copytree(image_dataset, "original")
    assert run_until_step(10, raise_os_error, "--config", config(data_root="original"))[0] == 1
    capsys.readouterr()


@pytest.mark.slow
@pytest.mark.parametrize("file_suffix", [".safetensors", "checkpoint.json"])
def test_killed_and_resumed_run_equals_uninterrupted_run(file_suffix, config, capsys):
    argv = ["--config", config(precision="auto")]
    command = [sys.executable, "-c", KILL_AT_SECOND_RENAME_SCRIPT, file_suffix, *argv]
    killed = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True
    )
    assert killed.returncode == -signal.SIGKILL
    assert results() == {}
    assert main(argv) == 0
    stdout = capsys.readouterr().out
    assert "after 1 of 3 tasks" in stdout
    assert "Learning on 0-2" not in stdout
    assert main([*argv, "--set", "output_dir=uninterrupted"]) == 0
    ((directory, resumed),) = results().items()
    (uninterrupted,) = results("uninterrupted").values()
    assert resumed["accuracy_matrix"] == uninterrupted["accuracy_matrix"]
    torch.testing.assert_close(
        load_weights(directory), load_weights("uninterrupted"), atol=0, rtol=0
    )
    assert not list(directory.glob(".*.part"))


@pytest.mark.parametrize(
    ("stop", "overrides", "status", "repeated_step_count"),
    [
        (lambda: signal.raise_signal(signal.SIGINT), [], 130, 0),
        pytest.param(raise_os_error, ["checkpoint_minutes=0"], 1, 1, marks=pytest.mark.slow),
    ],
    ids=["signal", "time"],
)
# Step 3 is in the first task, and step 30 in the second stage of the second task.
@pytest.mark.parametrize("stop_step", mark_slow_except([3, 30], 30))
def test_resumed_run_skips_saved_steps_and_equals_uninterrupted_run(
    stop, overrides, status, repeated_step_count, stop_step, run_until_step, config
):
    argv = ["--config", config(model_name="foster"), "--set", "prefix=run", *overrides]
    _, step_count = run_until_step(0, None, *argv[:3], "output_dir=uninterrupted")
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert run_until_step(stop_step, stop, *argv) == (status, stop_step)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert run_until_step(0, None, *argv[:4]) == (0, step_count - stop_step + repeated_step_count)
    torch.testing.assert_close(load_weights("logs"), load_weights("uninterrupted"), atol=0, rtol=0)
    (resumed,) = results().values()
    (uninterrupted,) = results("uninterrupted").values()
    for key in ("cnn", "images_trained"):
        assert [task[key] for task in resumed["tasks"]] == [
            task[key] for task in uninterrupted["tasks"]
        ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "worker_count"),
    [
        (["--config", "toy.json"], 1),
        (["sweep", "toy.json"], 1),
        (["--config", "toy.json", "--set", 'device=["cpu","cpu"]'], 2),
    ],
    ids=["run", "sweep", "devices"],
)
def test_sigterm_saves_snapshot_and_stops_all_processes(
    command, worker_count, config, run_until_step
):
    Path("slow.py").write_text(SLOW_METHOD)
    config(model_name="slow.py", tuned_epoch=6)
    argv = [sys.executable, ROOT / "main.py", *command]
    env = os.environ | {"SLOW": "1"}
    with subprocess.Popen(argv, env=env, stdout=subprocess.DEVNULL) as process:
        pid_files = []
        while len(pid_files) < worker_count and process.poll() is None:
            time.sleep(0.05)
            pid_files = list(Path().glob("pid-*"))
        process.terminate()
    assert process.returncode == -signal.SIGTERM
    for pid_file in pid_files:
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid_file.name.removeprefix("pid-")), 0)
    status, step_count = run_until_step(0, None, "--config", "toy.json")
    assert status == 0
    assert 0 < step_count < 6 * 11


def test_run_resumes_from_last_task_after_full_disk(interrupted_run, capsys):
    assert main(["--config", "toy.json"]) == 0
    assert "after 1 of 3 tasks" in capsys.readouterr().out


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_unwritable_log_does_not_stop_the_run(interrupted_run, capsys):
    (interrupted_run / "train.log").unlink()
    (interrupted_run / "train.log").symlink_to("/dev/full")
    assert main(["--config", "toy.json"]) == 0
    assert capsys.readouterr().err == ""


def test_locked_run_directory_is_rejected(interrupted_run, run_failing_command):
    with RunDirectory(interrupted_run).lock():
        assert "another process is training" in run_failing_command("--config", "toy.json")


def test_damaged_or_newer_checkpoint_is_rejected_until_fresh_run(
    interrupted_run, run_failing_command
):
    (interrupted_run / "after-task-1.safetensors").write_bytes(b"invalid")
    assert "after-task-1.safetensors is missing or damaged" in run_failing_command(
        "--config", "toy.json"
    )
    checkpoint = interrupted_run / "checkpoint.json"
    checkpoint.write_text(json.dumps(json.loads(checkpoint.read_text()) | {"format_version": 99}))
    assert "format version 99" in run_failing_command("--config", "toy.json")
    assert main(["--config", "toy.json", "--fresh"]) == 0
    assert main(["--config", "toy.json"]) == 0


@pytest.mark.slow
def test_run_resumes_after_dataset_is_moved(run_with_copied_data, capsys):
    Path("original").rename("moved")
    iprompt.compare(["toy.json", {"base": "toy.json", "model_name": "l2p"}], data_root="moved")
    stdout = capsys.readouterr().out
    assert "after 1 of 3 tasks" in stdout
    assert len(iprompt.report("logs").tables) == 3  # one comparison


def test_changed_precision_starts_new_run_and_logs_reason(run_with_copied_data, capsys):
    assert main(["--config", "toy.json", "--set", "precision=bf16"]) == 0
    assert '"precision" was "fp32" and is "bf16".' in capsys.readouterr().out
    assert main(["--config", "toy.json"]) == 0
    assert "after 1 of 3 tasks" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "duration"),
    [
        ("iprompt", "8 days"),  # 42 images for 2 epochs at 2 passes, and tests of 6, 12 and 18
        ("simplecil", "2 days"),  # 42 + 18 passes, since no test image is computed twice
    ],
)
def test_time_estimate_is_printed_before_training(name, duration, config, monkeypatch, capsys):
    monkeypatch.setattr(time_estimate, "MIN_ESTIMATED_FLOPS", 0)
    monkeypatch.setattr(time_estimate, "_measure_seconds_per_image", lambda learner: 3600)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    assert main(["--config", config(device="auto", model_name=name)]) == 0
    header = capsys.readouterr().out.partition("Learning on")[0]
    assert "not compiled. torch finds no GPU." in header
    assert f"This run will take at least {duration}." in header


def test_progress_bar_fits_run_task_and_remaining_time_in_80_columns(config, monkeypatch):
    monkeypatch.setattr(time_estimate, "MIN_ESTIMATED_FLOPS", 0)
    monkeypatch.setattr(time_estimate, "_measure_seconds_per_image", lambda learner: 3600)
    screen = io.StringIO()
    monkeypatch.setattr(screen, "isatty", lambda: True)
    monkeypatch.setattr(progress, "tqdm", Mock(side_effect=partial(tqdm, file=screen, ncols=80)))
    assert main(["--config", config(seed=[1993, 1994])]) == 0
    assert re.search(
        r"Run 2 of 2, I-Prompt, seed 1994: task 3 of 3, about .+ left", screen.getvalue()
    )

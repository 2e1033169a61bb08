"""`sweep` on local processes."""

import os
import signal
from pathlib import Path

import pytest
from helpers import results

from main import main
from utils.experiment.config import load_config
from utils.experiment.jobs import Job
from utils.experiment.local import run_locally
from utils.experiment.plan import plan_runs
from utils.report import figures
from utils.report.collect import collect_comparisons


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--grid", "size"], "takes KEY=V1,V2"),
        (["--grid", "size=1", "size=2"], "twice"),
        (["--grid", "length=2,3"], 'length=3: "length" should be a multiple of 2'),
        (["--grid", "sise=2,3"], 'did you mean "size"'),
        (["--devices", "cpu", "99"], 'GPU "99"'),
        (["--slurm"], "needs sbatch"),
    ],
)
def test_invalid_arguments_are_rejected_before_any_run(
    argv, message, config, run_failing_command, monkeypatch
):
    monkeypatch.setenv("PATH", "")
    assert message in run_failing_command("sweep", config(), *argv)
    assert not Path("logs").exists()


@pytest.mark.slow
def test_sweep_skips_finished_runs_and_reports_after_a_failure(config, capsys):
    file = config(tuned_epoch=1)
    for size, learning_rate in ((6, 0.001), (6, 0.01)):
        assert main(["--config", file, "--set", f"size={size}", f"init_lr={learning_rate}"]) == 0
    capsys.readouterr()
    grid = ["--grid", "size=6", "init_lr=0.001,0.01,1e-2,0.1,1e37"]
    assert main(["sweep", file, *grid, "--devices", "cpu", "cpu", "--out", "report"]) == 1
    stdout, stderr = capsys.readouterr()
    assert "4 runs, 2 finished already" in stdout
    assert "size=6 init_lr=0.1 seed=1: finished" in stdout
    assert "init_lr=1e+37 seed=1 (Task 0, epoch 1: the loss is nan" in stderr
    assert len(results()) == Path("report/accuracy.csv").read_text().count("I-Prompt") == 3


@pytest.mark.slow
def test_two_dimensional_grid_produces_heat_maps(config):
    for size, length in ((12, 2), (6, 4), (6, 2)):
        assert main(["--config", config(size=size, length=length, init_cls=6, tuned_epoch=1)]) == 0
    assert main(["sweep", "toy.json", "--grid", "size=6", "length=2,4", "--out", "line"]) == 0
    assert main(["report", "logs", "--out", "grid"]) == 0
    assert [Path(f"{out}/grid.pdf").exists() for out in ("line", "grid")] == [False, True]
    (comparison,) = collect_comparisons([Path("logs")])
    accuracy_axes, parameter_axes = figures.plot_grid_heatmaps(
        comparison.methods, comparison.grid_keys
    ).axes
    assert (
        accuracy_axes.get_ylabel(),
        [label.get_text() for label in accuracy_axes.get_yticklabels()],
    ) == (
        "size",
        ["6", "12"],
    )
    for run in results().values():
        index = run["method"]["size"] // 12, run["method"]["length"] // 4
        assert accuracy_axes.images[0].get_array()[index] == run["avg_acc"]
        assert (
            parameter_axes.images[0].get_array()[index]
            == 100 * run["trainable_parameters"] / run["backbone_parameters"]
        )
    assert parameter_axes.images[0].get_array().mask[1, 1]


def kill_process_on_first_call(runs, fresh, reuse):
    if not Path("killed").exists():
        Path("killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return [Path("finished")]


@pytest.mark.slow
def test_killed_job_is_restarted(config):
    job = Job("", *plan_runs(load_config(config())), kill_process_on_first_call)
    assert [outcome for _, outcome in run_locally([job], ["cpu"])] == [Path("finished")]

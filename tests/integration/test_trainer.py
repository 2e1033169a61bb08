"""The files that a training run writes, its reuse, and its failures."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from helpers import load_weights, results, write_classes
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from main import main
from utils.engine.learner import GradientLearner
from utils.experiment import plan
from utils.runs.directory import RunDirectory
from utils.system import code_fingerprint


def test_run_writes_results_log_plot_and_summary(config, capsys):
    assert main(["--config", config(seed=[1, 2])]) == 0
    assert re.search(r"I-Prompt +2 +[\d.]+ ± [\d.]+", capsys.readouterr().out)
    (directory, first), (_, second) = results().items()
    assert first["class_order"] != second["class_order"]
    assert (first["format_version"], first["task_sizes"], first["config"]["seed"]) == (
        4,
        [2, 2, 2],
        1,
    )
    assert [len(row) for row in first["accuracy_matrix"]] == [1, 2, 3]
    assert first["avg_acc"] == pytest.approx(sum(first["top1_curve"]) / 3, abs=1e-4)
    assert first["last_acc"] == pytest.approx(sum(first["accuracy_matrix"][-1]) / 3, abs=0.01)
    assert (directory / "accuracy.png").read_bytes().startswith(b"\x89PNG")
    tensors = [value for key, value in load_weights(directory).items() if not key.startswith(".")]
    assert sum(tensor.numel() for tensor in tensors) == first["trainable_parameters"]
    log = Path("logs/iprompt/folder/0/2/run_1_test_vit.log").read_text()
    assert log == (directory / "train.log").read_text()
    assert re.search(r"^\S+ \S+ \[\w+\.py\] => Learning on 4-6$", log, re.M)
    for line in (
        "All params:",
        "Trainable params:",
        "Running in fp32 on ",
        "No NME accuracy.",
        "CNN: {'total':",
        f"CNN top1 curve: {first['top1_curve']}",
        "CNN top5 curve:",
        "Average Accuracy (CNN):",
        f"Forgetting (CNN): {first['forgetting']}",
    ):
        assert f"=> {line}" in log


@pytest.mark.slow
def test_finished_run_is_reused_until_settings_data_or_code_change(
    config, image_dataset, tmp_path, monkeypatch, capsys
):
    data = shutil.copytree(image_dataset, tmp_path / "mine")
    argv = ["--config", config(data_root=str(data), init_cls=6, tuned_epoch=1)]

    def run_command(*options):
        assert main([*argv, *options]) == 0
        return capsys.readouterr().out

    run_command()
    first = results()
    next(Path("logs").rglob("checkpoint.json")).unlink()
    assert "Finished already" in run_command()
    assert "Results:" in run_command("--fresh")
    assert "Results:" in run_command("--set", "size=20")
    (data / "train/class0/0.png").rename(tmp_path / "0.png")
    assert "The data has changed" in run_command()
    (tmp_path / "0.png").rename(data / "train/class0/0.png")
    assert "Finished already" in run_command()
    edited = code_fingerprint.compute_file_digests("iprompt") | {"models/iprompt.py": "edited"}
    monkeypatch.setattr(plan, "compute_file_digests", lambda name: edited)
    assert "code has changed in models/iprompt.py;" in run_command()
    assert len(results()) == 5
    assert first.items() <= results().items()


def test_non_finite_loss_stops_the_run(config, run_failing_command):
    assert "Task 0, epoch 1: the loss is nan" in run_failing_command(
        "--config", config(init_lr=1e37)
    )
    assert results() == {}


def test_out_of_memory_error_names_batch_size(config, run_failing_command, monkeypatch):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(GradientLearner, "loss", raise_out_of_memory)
    assert '"batch_size"' in run_failing_command("--config", config())


def test_tensorboard_logs_each_epoch_and_task_once_across_resume(
    config, monkeypatch, run_failing_command
):
    argv = ["--config", config(tensorboard=True)]
    save = RunDirectory.save_checkpoint

    def fail_on_second_task(directory, record, state):
        if len(record.tasks) == 2:
            raise OSError("stopped")
        save(directory, record, state)

    with monkeypatch.context() as patch:
        patch.setattr(RunDirectory, "save_checkpoint", fail_on_second_task)
        run_failing_command(*argv)
    assert main(argv) == 0
    ((directory, run),) = results().items()
    events = EventAccumulator(str(directory / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == list(range(14, 85, 14))
    assert [event.value for event in events.Scalars("test/top1")] == pytest.approx(
        run["top1_curve"]
    )


@pytest.mark.parametrize(
    ("name", "forgotten_count"),
    [
        ("iprompt", 0),
        pytest.param("iprompt_plus", 0, marks=pytest.mark.slow),
        pytest.param("bic", 0, marks=pytest.mark.slow),
        pytest.param("foster", 1, marks=pytest.mark.slow),
    ],
)
def test_highly_imbalanced_classes_are_learned(name, forgotten_count, config):
    """FOSTER forgets the old class that has one training image."""
    write_classes(Path("uneven"), 4, 60)
    for label, image_count in enumerate((2, 60, 30, 2)):
        for index in range(image_count, 60):
            Path(f"uneven/class{label}/{index}.png").unlink()
    assert main(["--config", config(model_name=name, data_root="uneven", batch_size=16)]) == 0
    (run,) = results().values()
    assert sorted(map(sum, run["class_images"])) == [2, 2, 30, 60]
    assert run["class_accuracy"][forgotten_count:] == [100] * (4 - forgotten_count)

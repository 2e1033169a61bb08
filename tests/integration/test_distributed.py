"""A run on two CPU processes equals the same run on one."""

import subprocess
import sys
import tempfile

import numpy as np
import pytest
import torch
from helpers import load_weights, results

from main import main
from utils.engine.loader import LoaderFactory
from utils.engine.loader.base import Sampling
from utils.engine.loader.transforms import Transform
from utils.system.files import ROOT

TWO_CPUS = 'device=["cpu","cpu"]'
# 14 images give batches of 13 and 1, neither divisible by 2. SGD's step is proportional to the
# gradient, so it exposes a wrong shard weight and does not amplify rounding errors as Adam does.
UNEVEN_BATCHES = {"batch_size": 13, "optimizer": "sgd", "init_lr": 0.01}


def assert_same_runs(expected_root, actual_root):
    """Compare the runs of one process in `expected_root` with those of two in `actual_root`."""
    expected_runs = results(expected_root)
    actual_runs = results(actual_root)
    assert len(expected_runs) == len(actual_runs) > 0
    for expected_directory, directory in zip(expected_runs, actual_runs, strict=True):
        record = actual_runs[directory]
        assert directory.name == expected_directory.name
        assert record["accuracy_matrix"] == expected_runs[expected_directory]["accuracy_matrix"]
        assert record["tasks"][0]["device"].startswith("2 x")
        assert (directory / "train.log").read_text().count("Results:") == 1
        torch.testing.assert_close(
            load_weights(expected_directory),
            load_weights(directory),
            atol=2e-3,
            rtol=2e-3,
            msg=lambda message, path=directory: f"{path}: {message}",
        )


@pytest.mark.slow
def test_device_list_matches_single_process(config, capfd):
    names = ["iprompt", "iprompt_plus", "l2p", "dualprompt", "coda_prompt", "mvp", "bic", "foster"]
    names += ["cofima", "coil", "dgr", "duct", "inflora", "lae", "memo"]
    # Token dropping is disabled, because each process would draw a different mask.
    overrides = {"if_known": {"token_shares": [1, 1], "lrate": UNEVEN_BATCHES["init_lr"]}}
    argv = [
        "compare",
        *(config(f"{name}.json", model_name=name, **UNEVEN_BATCHES, **overrides) for name in names),
    ]
    assert main([*argv, "--set", "output_dir=one"]) == 0
    capfd.readouterr()
    assert main([*argv, "--set", "output_dir=two", TWO_CPUS]) == 0
    assert capfd.readouterr().out.count("Results:") == len(names)
    assert_same_runs("one", "two")


@pytest.mark.slow
def test_torchrun_matches_single_process_on_a_stream(config):
    argv = ["--config", config(stream="si_blurry", eval_period=20, **UNEVEN_BATCHES), "--set"]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    process = subprocess.run(
        [*launcher, ROOT / "main.py", *argv, "output_dir=two"], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("AUC-Acc") == 1
    assert main([*argv, "output_dir=one"]) == 0
    assert_same_runs("one", "two")


@pytest.mark.slow
def test_device_list_works_with_space_in_temporary_directory(config, tmp_path, monkeypatch):
    temporary_directory = tmp_path / "with space"
    temporary_directory.mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary_directory))
    monkeypatch.setattr(tempfile, "tempdir", None)
    assert tempfile.gettempdir() == str(temporary_directory)
    assert main(["--config", config(init_cls=6, tuned_epoch=1), "--set", TWO_CPUS]) == 0
    (record,) = results().values()
    assert record["tasks"][0]["device"].startswith("2 x")


@pytest.mark.slow
def test_worker_failure_is_reported_in_one_line(config, run_failing_command):
    assert "the loss is nan" in run_failing_command(
        "--config", config(init_lr=1e37), "--set", TWO_CPUS
    )
    assert "shared by 2 processes" in run_failing_command(
        "--config", config(batch_size=1), "--set", TWO_CPUS
    )
    assert results() == {}


@pytest.mark.parametrize(("image_count", "world_size"), [(11, 2), (9, 3), (16, 4), (2, 3)])
def test_weighted_shards_reproduce_each_global_batch(image_count, world_size, create_fixture):
    learner, _ = create_fixture("simplecil").create_learner()
    transform = Transform.from_settings(learner.settings, learner.get_network().backbone)
    data = np.random.default_rng(0).integers(0, 256, (image_count, 32, 32, 3), dtype=np.uint8)

    def list_batches(rank, world_size):
        loader_factory = LoaderFactory(transform, 4, torch.device("cpu"), None, rank, world_size)
        sampling = Sampling(np.random.default_rng(1), True, 1.0)
        return list(loader_factory.create_loader(data, np.arange(image_count), sampling))

    shards_by_rank = [list_batches(rank, world_size) for rank in range(world_size)]
    for batch, *shards in zip(list_batches(0, 1), *shards_by_rank, strict=True):
        labels = {label for shard in shards for label in shard.labels.tolist()}
        assert labels == set(batch.labels.tolist())
        mean = sum(shard.weight * shard.images.mean(0) for shard in shards) / world_size
        torch.testing.assert_close(mean, batch.images.mean(0))

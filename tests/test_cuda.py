"""The GPU path. These tests are skipped without a CUDA device."""

import numpy as np
import pytest
import torch
from helpers import LEARNERS, create_learner, results, train_tasks

import iprompt
from backbone.flop_counter import count_flops
from utils.checks.fixtures import LearnerFixture
from utils.engine.checkpoint.snapshots import SnapshotManager
from utils.engine.loader import Batch, files
from utils.engine.training.train_step import TrainStep

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")

STATIC_LEARNERS = [n for n in LEARNERS if getattr(iprompt.learner_class(n), "has_static_step", 0)]


@pytest.mark.parametrize("name", STATIC_LEARNERS)
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_replayed_steps_match_eager_steps(name, precision, image_dataset, monkeypatch, caplog):
    def train(cuda_graph):
        settings = {"device": "cuda", "precision": precision, "cuda_graph": cuda_graph}
        learner, data = fixture.create_learner(tuned_epoch=5, **settings)
        losses = []
        learner.get_context().on_epoch = lambda loss, _: losses.append(loss)
        with count_flops() as counter:
            train_tasks(learner, data, 2)
        return losses, counter.flops

    fixture = LearnerFixture(name, image_dataset.with_name("vit.safetensors"))
    replays = []
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    eager_losses, eager_flops = train(cuda_graph=False)
    assert not replays
    losses, flops = train(cuda_graph=True)
    assert "without a CUDA graph" not in caplog.text
    assert replays
    assert losses == pytest.approx(eager_losses, rel=0.02, abs=0.01)
    assert flops == eager_flops


@pytest.mark.parametrize("name", LEARNERS)
@pytest.mark.parametrize(
    ("precision", "is_compiled"), [("fp32", False), ("fp16", False), ("bf16", True)]
)
def test_gpu_accuracy_matches_cpu(name, precision, is_compiled, image_dataset, caplog):
    torch.compiler.reset()
    expected = train_tasks(*create_learner(name, image_dataset))
    settings = {"device": "cuda", "precision": precision, "compile": is_compiled}
    actual = train_tasks(*create_learner(name, image_dataset, **settings))
    assert actual["top1"] == pytest.approx(expected["top1"], abs=6 if precision == "fp32" else 17)
    assert "without a CUDA graph" not in caplog.text


@pytest.mark.parametrize("name", ["iprompt", "l2p", "dualprompt", "coda_prompt"])
def test_train_step_does_not_synchronize(name, image_dataset):
    learner, data = create_learner(name, image_dataset, device="cuda", precision="bf16")
    learner.incremental_train(data)
    parameters = learner.get_network().train().parameters()
    train_step = TrainStep(learner.loss, parameters, "adam", 0, torch.bfloat16)
    batch = Batch(torch.randn(4, 3, 32, 32).cuda(), torch.tensor([0, 1, 0, 1]).cuda())
    train_step.step(batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = train_step.step(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


def test_device_crops_match_host_crops(image_dataset, monkeypatch):
    def load_epoch():
        learner, data = create_learner("iprompt", image_dataset, device="cuda", normalize=False)
        learner.incremental_train(data)
        loader = learner.task_loader()
        return torch.cat([batch.images for batch in loader]).cpu(), loader._packed_images

    actual, packed_images = load_epoch()
    assert packed_images
    monkeypatch.setattr(files, "get_device_cache_bytes", lambda device: 0)
    np.testing.assert_allclose(actual, load_epoch()[0], atol=2.1 / 255)


@pytest.mark.parametrize("name", LEARNERS)
def test_gpu_run_loads_on_cpu_with_the_same_accuracy(name, config, image_dataset):
    (run,) = iprompt.train(config(model_name=name), device="cuda", precision="auto")
    assert results()[run.directory]["config"]["precision"] != "fp32"
    on_gpu = iprompt.load(run).evaluate(image_dataset / "test")
    on_cpu = iprompt.load(run, device="cpu", precision="fp32").evaluate(image_dataset / "test")
    assert on_gpu.accuracy == run.results.last_acc == pytest.approx(on_cpu.accuracy, abs=12)


@pytest.mark.parametrize("name", ["iprompt", "iprompt_plus", "ranpac"])  # two use the GPU's RNG
def test_gpu_run_resumes_inside_a_task(name, image_dataset):
    fixture = LearnerFixture(name, image_dataset.with_name("vit.safetensors"), {"device": "cuda"})
    written = []
    original, data = fixture.create_learner(SnapshotManager(written.append, interval=0))
    train_tasks(original, data, 1)
    snapshots = SnapshotManager()
    resumed, _ = fixture.create_learner(snapshots)
    snapshots.begin_task(written[1])
    train_tasks(resumed, data, 1)
    torch.testing.assert_close(resumed.state(), original.state(), atol=1e-3, rtol=1e-3)

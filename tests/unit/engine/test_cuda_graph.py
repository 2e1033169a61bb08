"""`CudaGraphStep` on the CPU, with a graph that repeats the recorded operators on fixed memory."""

import pytest
import torch
from helpers import LEARNERS, train_tasks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import iprompt
from backbone.flop_counter import count_flops
from utils.checks.fixtures import LearnerFixture
from utils.engine.loader import Batch
from utils.engine.training import cuda_graph
from utils.engine.training.train_step import TrainStep

QUICK_LEARNERS = {"mvp", "dgr", "iprompt_plus"}  # they update state or draw numbers in the loss
STATIC_LEARNERS = [
    pytest.param(name, marks=() if name in QUICK_LEARNERS else pytest.mark.slow)
    for name in LEARNERS
    if getattr(iprompt.learner_class(name), "has_static_step", False)
]


class EmulatedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []
        self.replay_count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        outputs = op(*args, **kwargs or {})
        if not op.is_view and torch.Tag.inplace_view not in op.tags:
            self.calls.append((op, args, kwargs or {}, tree_leaves(outputs)))
        return outputs

    @torch.no_grad()
    def replay(self):
        self.replay_count += 1
        for op, args, kwargs, outputs in self.calls:
            for output, value in zip(outputs, tree_leaves(op(*args, **kwargs)), strict=True):
                if isinstance(output, torch.Tensor) and output.data_ptr() != value.data_ptr():
                    output.copy_(value)


@pytest.fixture
def graphs(monkeypatch):
    """Enable capture on the CPU, and return the list of captured graphs."""
    captured = []

    def capture_graph(function):
        with EmulatedGraph() as graph:
            function()
        captured.append(graph)
        return graph.replay

    monkeypatch.setattr(cuda_graph, "supports_capture", lambda device: True)
    monkeypatch.setattr(cuda_graph, "capture_graph", capture_graph)
    return captured


def test_only_coil_and_simplecil_lack_a_static_step():
    assert set(LEARNERS) - {case.values[0] for case in STATIC_LEARNERS} == {"coil", "simplecil"}


@pytest.mark.parametrize("name", STATIC_LEARNERS)
def test_replayed_training_equals_eager_training(name, graphs, image_dataset, caplog):
    def train(enabled):
        fixture = LearnerFixture(name, image_dataset.with_name("vit.safetensors"))
        learner, data = fixture.create_learner(tuned_epoch=4, cuda_graph=enabled)
        with count_flops() as counter:
            train_tasks(learner, data, 2)
        return learner.state(), counter.flops

    expected = train(enabled=False)
    assert not graphs
    torch.testing.assert_close(train(enabled=True), expected, atol=1e-6, rtol=1e-5)
    assert max(graph.replay_count for graph in graphs) > 1
    assert "without a CUDA graph" not in caplog.text


def train_scalar(compute_factor, use_graph):
    """Return a weight after six SGD steps on a loss that is scaled by `compute_factor()`."""
    weight = torch.nn.Parameter(torch.ones(1))

    def compute_loss(batch):
        return (compute_factor() * weight * batch.images).square().mean()

    train_step = TrainStep(compute_loss, [weight], "sgd", 0, torch.float32)
    if use_graph:
        train_step.enable_cuda_graph(list)
    train_step.set_learning_rate(0.01)
    for step in range(6):
        train_step.step(Batch(torch.full((2,), step / 6), torch.zeros(2)))
    return weight.item()


def test_training_stays_eager_if_the_replay_differs(graphs, caplog):
    def compute_factor():
        return 2.0 if torch.utils._python_dispatch.is_in_torch_dispatch_mode() else 1.0

    assert train_scalar(compute_factor, use_graph=True) == train_scalar(compute_factor, False)
    assert [graph.replay_count for graph in graphs] == [1]
    assert "without a CUDA graph: a replayed step has a relative error of 3" in caplog.text


def test_training_stays_eager_if_the_capture_fails(graphs, monkeypatch, caplog):
    def fail_capture(function):
        function()
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(cuda_graph, "capture_graph", fail_capture)
    assert train_scalar(lambda: 1.0, use_graph=True) == train_scalar(lambda: 1.0, False)
    assert "without a CUDA graph: operation not permitted" in caplog.text

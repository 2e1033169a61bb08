"""The checks of `iprompt.check`. Each trains a fixture, and raises if the method fails it."""

import tempfile
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.testing import assert_close

from utils import factory
from utils.checks.fake_gpu import run_forward_on_fake_gpu
from utils.checks.fixtures import LearnerFixture, train_tasks, write_weights
from utils.checks.step_trace import StaticLossVerifier
from utils.data_manager import DataManager
from utils.engine.checkpoint.rng_state import preserve_rng_state
from utils.engine.checkpoint.serialization import State
from utils.engine.checkpoint.snapshots import SnapshotManager
from utils.engine.learner import BaseLearner, GradientLearner
from utils.engine.loader import Batch, BatchFunction
from utils.engine.training.compilation import compile_blocks, configure_dynamo
from utils.trained.export import create_exported_program

Check = Callable[[LearnerFixture], None]


def check_accuracy(fixture: LearnerFixture) -> None:
    """Require an accuracy of 80% on six colors in one task."""
    learner, data = fixture.create_learner(init_cls=6, tuned_epoch=6, init_lr=0.003)
    accuracy = train_tasks(learner, data)["top1"]
    _require(accuracy >= 80, f"its accuracy is {accuracy}, and at least 80 is expected")


def check_batch_independence(fixture: LearnerFixture) -> None:
    """Require the same logits for an image in any batch."""
    learner, data = fixture.create_learner(init_lr=0.03)
    train_tasks(learner, data)
    images = _get_test_images(learner)
    expected = _compute_logits(learner, images)
    _require(bool(expected.std(0).min() > 0.01), "a logit is the same for all images")
    order = torch.randperm(len(images))
    single = torch.cat([_compute_logits(learner, image) for image in images.split(1)])
    shuffled = torch.cat([_compute_logits(learner, batch) for batch in images[order].split(5)])
    assert_close([single, shuffled], [expected, expected[order]], atol=1e-4, rtol=1e-5)


def check_resume_after_task(fixture: LearnerFixture) -> None:
    """Require a loaded checkpoint to predict and to train exactly as the original learner."""
    for precision in ("fp32", "bf16"):
        original, data = fixture.create_learner(precision=precision)
        train_tasks(original, data, 2)
        resumed, _ = fixture.create_learner(precision=precision)
        resumed.load_checkpoint(data.task_sizes[:2], _clone_state(original.create_checkpoint()))
        images = _get_test_images(original)
        expected = _compute_logits(original, images)
        assert_close(_compute_logits(resumed, images), expected, atol=0, rtol=0)
        _require_same_final_state(resumed, original, data)


def check_resume_inside_task(fixture: LearnerFixture) -> None:
    """Require an interrupted task to end in the state of an uninterrupted one.

    The task resumes from some of its snapshots. If it has none, it is repeated from its start.
    """
    written: list[State] = []
    original, data = fixture.create_learner(SnapshotManager(written.append, 0), init_cls=4)
    context = original.get_context()
    losses: list[float] = []
    context.on_epoch = lambda loss, _: losses.append(loss)
    for task in range(data.nb_tasks):
        checkpoint = _clone_state(original.create_checkpoint()) if task else None
        written.clear()
        losses.clear()
        context.snapshots.begin_task()
        train_tasks(original, data, 1)
        _require(bool(written) == bool(losses), "a training stage has written no snapshot")
        samples = written[len(written) // 5 :: max(1, len(written) // 2)]
        for stored in samples or [{}]:
            snapshots = SnapshotManager()
            resumed, _ = fixture.create_learner(snapshots, init_cls=4)
            if checkpoint:
                resumed.load_checkpoint(data.task_sizes[:task], checkpoint)
            snapshots.begin_task(stored)
            train_tasks(resumed, data, 1)
            assert_close(resumed.state(), original.state(), atol=0, rtol=0)


def check_fp16(fixture: LearnerFixture) -> None:
    """Require finite fp16 training on a partial batch, and a checkpoint that loads in fp32."""
    learner, data = fixture.create_learner(precision="fp16", batch_size=64, tuned_epoch=8)
    train_tasks(learner, data, 1)
    state = learner.create_checkpoint()
    _require(all(value.isfinite().all() for value in state.values()), "a tensor is not finite")
    logits = _compute_logits(learner, _get_test_images(learner))
    _require(bool(logits[:, :2].any()), "all logits are zero")
    fixture.create_learner()[0].load_checkpoint(data.task_sizes[:1], state)


def check_device_placement(fixture: LearnerFixture) -> None:
    """Require the second task's loss and test scores to use only tensors on the device."""
    learner, data = fixture.create_learner(tuned_epoch=1)
    train_tasks(learner, data, 1)
    learner.start_next_task()
    loader = learner.task_loader(learner.get_class_samples(learner.new_classes))
    run_forward_on_fake_gpu(learner, next(iter(loader)))


def check_compilation(fixture: LearnerFixture) -> None:
    """Require the blocks to compile without a graph break, and to give the eager results."""
    graphs = []

    def record_graph(graph: torch.fx.GraphModule, _: object) -> Callable[..., Any]:
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    compiled, data = fixture.create_learner(tuned_epoch=1)
    compile_blocks(compiled.get_network(), backend=record_graph, fullgraph=True)
    with configure_dynamo(suppress_errors=False):
        _require_same_final_state(compiled, fixture.create_learner(tuned_epoch=1)[0], data)
    _require(bool(graphs), "it runs no block of the ViT")


def check_export(fixture: LearnerFixture) -> None:
    """Require the exported program to give the learner's probabilities."""
    learner, data = fixture.create_learner(tuned_epoch=1, normalize=False)
    train_tasks(learner, data)
    images = _get_test_images(learner)
    with torch.no_grad():
        expected = learner.compute_probabilities(Batch(images, torch.zeros(len(images))))
        assert_close(create_exported_program(learner).module()(images), expected, atol=1e-4, rtol=0)


def check_static_step(fixture: LearnerFixture) -> None:
    """Require each stage of the first two tasks to meet the conditions of `has_static_step`."""
    learner: Any
    learner, data = fixture.create_learner(tuned_epoch=2)
    verifiers: list[StaticLossVerifier] = []
    fit = learner.fit

    def fit_with_verifier(loss: BatchFunction, *args: Any, **kwargs: Any) -> None:
        verifiers.append(StaticLossVerifier(loss))
        fit(verifiers[-1], *args, **kwargs)

    learner.fit = fit_with_verifier
    train_tasks(learner, data, 2)
    _require(any(verifier.comparison_count for verifier in verifiers), "it takes no gradient step")


CHECKS: dict[str, Check] = {
    "It learns six colours": check_accuracy,
    "A prediction depends on its own image alone": check_batch_independence,
    "Opened after a task, it predicts and learns on as if it had not stopped": (
        check_resume_after_task
    ),
    "Stopped after any step, it ends with the numbers of an unbroken run": check_resume_inside_task,
    "It stays finite in fp16, on a task smaller than a batch, and opens in fp32": check_fp16,
    "Its loss and logits use no tensor that would be left behind by a GPU": check_device_placement,
    "Its blocks compile without a graph break, and to the same results": check_compilation,
    "Exported, it gives the same probabilities": check_export,
}
"""The checks of every method, by the name under which `iprompt.check` returns them."""
STATIC_STEP_CHECK = "Its training step can be replayed as a CUDA graph"


def select_checks(learner_class: type[BaseLearner]) -> dict[str, Check]:
    """Return the checks that apply to `learner_class`, by name."""
    if issubclass(learner_class, GradientLearner) and learner_class.has_static_step:
        return CHECKS | {STATIC_STEP_CHECK: check_static_step}
    return CHECKS


@preserve_rng_state()
def run_checks(method: str, settings: Mapping[str, Any]) -> dict[str, str | None]:
    """Return the failure message of each check of `method`, or None where it passes."""
    with tempfile.TemporaryDirectory() as directory:
        weights_file = Path(directory) / "vit.safetensors"
        write_weights(weights_file)
        fixture = LearnerFixture(factory.resolve_model_name(method), weights_file, settings)
        learner, _ = fixture.create_learner()  # invalid settings raise here, and only once
        checks = select_checks(type(learner))
        return {name: run_check(check, fixture) for name, check in checks.items()}


def run_check(check: Check, fixture: LearnerFixture) -> str | None:
    """Return None if `check` passes, and else its error with the line in the method's file."""
    try:
        check(fixture)
    except Exception as error:  # the method's code may raise any exception
        frames = traceback.extract_tb(error.__traceback__)
        locations = [
            f"{frame.filename}, line {frame.lineno}"
            for frame in frames
            if frame.filename == fixture.method
        ]
        return "\n".join([*str(error).strip().splitlines()[:8], *locations[-1:]]) or repr(error)
    return None


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def _require_same_final_state(first: BaseLearner, second: BaseLearner, data: DataManager) -> None:
    _require(train_tasks(first, data) == train_tasks(second, data), "the accuracies differ")
    assert_close(first.state(), second.state(), atol=0, rtol=0)


def _clone_state(state: State) -> State:
    return {key: value.clone() for key, value in state.items()}


def _get_test_images(learner: BaseLearner) -> Tensor:
    loaders = learner.get_context().evaluator.get_loaders(learner.count_started_tasks())
    return torch.cat([batch.images for loader in loaders for batch in loader])


@torch.no_grad()
def _compute_logits(learner: BaseLearner, images: Tensor) -> Tensor:
    return learner.logits(Batch(images, torch.zeros(len(images), dtype=torch.int64)))

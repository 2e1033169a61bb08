"""Runs our learner along the trace of a PILOT run, and measures where the two differ.

Each of our stages takes PILOT's weights and batches for a few steps, and then its final weights.
Everything between the stages, and the test, is our own.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import groupby, islice
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from backbone.task_rows import find_task_rows
from benchmarks.parity.optimizers import describe_optimizer
from benchmarks.parity.parameter_mapping import MappedTensors, map_tensors
from utils.engine.learner import BaseLearner, GradientLearner
from utils.engine.loader import Batch, BatchFunction, Loader
from utils.engine.settings import Schedule
from utils.engine.training.train_step import TrainStep


class TraceFollower:
    """Replaces the stages of `learner` with the `stages` that `record_trace` wrote."""

    def __init__(self, learner: BaseLearner, stages: list[dict[str, Any]]) -> None:
        self.loss_errors: list[float] = []
        """The relative error of each step's loss."""
        self.gradient_errors: list[float] = []
        """The largest relative error of any tensor's gradient in each step."""
        self.optimizer_mismatches: list[str] = []
        """A description of each stage whose optimizer or learning rates differ from PILOT's."""
        self._learner = learner
        self._stages = iter(stages)

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Follow the trace, without augmentation and dropout, in this context."""
        learner = self._learner
        task_loader = learner.task_loader
        replacements: dict[str, Any] = {
            "task_loader": lambda _, *args, **kwargs: task_loader(
                *args, **kwargs | {"augmented": 0}
            )
        }
        if isinstance(learner, GradientLearner):
            for name, follow in (("fit", self._fit), ("fit_replicated", self._fit_replicated)):
                replacements[name] = staticmethod(partial(follow, getattr(learner, name)))
        with ExitStack() as patches:
            patches.enter_context(patch.multiple(type(learner), **replacements))
            patches.enter_context(patch.object(F, "dropout", lambda inputs, *_: inputs))
            yield

    def _fit(
        self,
        fit: Any,
        loss: BatchFunction,
        loader: Loader,
        schedule: Schedule | None = None,
        network: nn.Module | None = None,
    ) -> None:
        """Run `fit` without updates to record its optimizer, and then follow PILOT's stage."""
        optimizers = []

        def record_optimizer(train_step: TrainStep, _: Batch) -> Tensor:
            optimizers.append(describe_optimizer(train_step.optimizer))
            return torch.zeros(())

        with patch.object(TrainStep, "step", record_optimizer):
            fit(loss, loader, schedule, network)
        if optimizers:
            self._follow_stage(loss, network or self._learner.get_network(), optimizers)

    def _fit_replicated(
        self,
        fit_replicated: Any,
        loss: BatchFunction,
        epochs: Iterable[tuple[float, Iterable[Batch]]],
        network: nn.Module,
        weight_decay: float,
    ) -> None:
        """Run one batch of each epoch to record the optimizer, and then follow PILOT's stage."""
        optimizers = []
        short_epochs = ((learning_rate, islice(batches, 1)) for learning_rate, batches in epochs)
        with register_optimizer_step_pre_hook(
            lambda optimizer, *_: optimizers.append(describe_optimizer(optimizer))
        ):
            fit_replicated(loss, short_epochs, network, weight_decay)
        if optimizers:
            self._follow_stage(loss, network, optimizers)

    def _follow_stage(
        self, compute_loss: BatchFunction, trained_module: nn.Module, optimizers: list[list[str]]
    ) -> None:
        stage = next(self._stages)
        actual = [description for description, _ in groupby(optimizers)]
        expected = [description for description, _ in groupby(stage["optimizers"])]
        if actual != expected:
            self.optimizer_mismatches.append(f"{actual} against {expected}")
        is_network = hasattr(trained_module, "backbone")
        network = trained_module if is_network else self._learner.get_network()
        map_to_ours = partial(map_tensors, network=network, new_classes=self._learner.new_classes)
        load_weights(map_to_ours(stage["untrained_weights"]), network)
        trained_module.train()
        for index, step in enumerate(stage["steps"]):
            load_weights(map_to_ours(step["weights"]), network)
            network.zero_grad()
            # An epoch is one batch. The first is not step 0, because PILOT's weights are perturbed.
            batch = Batch(step["inputs"], step["labels"], epoch=index, step=int(index == 0))
            loss = compute_loss(batch)
            loss.backward()
            self.loss_errors.append(abs(loss.item() / step["loss"].item() - 1))
            errors = compute_gradient_errors(map_to_ours(step["gradients"]), trained_module)
            self.gradient_errors.append(max(errors))
        network.zero_grad()
        trained_module.eval()
        load_weights(map_to_ours(stage["final_weights"]), network)


@torch.no_grad()
def load_weights(weights: MappedTensors, network: nn.Module) -> None:
    """Copy `weights` into `network`, including the frozen rows of its `TaskRows`."""
    for parameter, index, values in weights:
        parameter[index] = values
    for task_rows in find_task_rows(network):
        task_rows.frozen_weight.copy_(task_rows.weight)


def compute_gradient_errors(pilot_gradients: MappedTensors, module: nn.Module) -> Iterator[float]:
    """Yield the relative error of each gradient in `module`, and 1 for each that it lacks."""
    actual = {p: p.grad for p in module.parameters() if p.grad is not None}
    expected = {parameter: torch.zeros_like(parameter) for parameter in actual}
    for parameter, index, values in pilot_gradients:
        if parameter in expected:
            expected[parameter][index] = values
        elif values.any():
            yield 1.0
    # Some gradients, such as that of the attention keys' bias, are only rounding errors.
    epsilon = 1e-3 * max(gradient.norm() for gradient in expected.values())
    for parameter, gradient in actual.items():
        difference = gradient - expected[parameter]
        yield float(difference.norm() / (expected[parameter].norm() + epsilon))

"""One training stage: a loop over epochs that can be stopped after any step and resumed."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from backbone.flop_counter import FlopCounter, count_flops
from utils.engine import ranks
from utils.engine.checkpoint.rng_state import get_rng_state, set_rng_state
from utils.engine.checkpoint.serialization import State
from utils.engine.checkpoint.snapshots import SnapshotManager
from utils.engine.checkpoint.state import LearnerStateSerializer
from utils.engine.loader import Loader
from utils.engine.settings import Schedule
from utils.engine.training.inference import show_progress
from utils.engine.training.train_step import TrainStep, compute_mean_loss

log = logging.getLogger("iprompt.detail")


@dataclass
class Stage:
    """Trains `network` on `loader` for the epochs of `schedule`."""

    network: nn.Module
    loader: Loader
    schedule: Schedule
    train_step: TrainStep
    task_index: int
    rng: np.random.Generator
    """The learner's generator, from which the loss may draw."""
    serializer: LearnerStateSerializer
    snapshots: SnapshotManager
    on_epoch: Callable[[float, float, int], None]
    """Receives each epoch's mean loss, learning rate and number of samples."""

    _epoch_losses: list[float] = field(default_factory=list)
    _step_losses: list[Tensor] = field(default_factory=list)
    _epoch_rng_state: Any = None
    """The state of the loader's generator before it drew the current epoch."""
    _flop_counter: FlopCounter = field(default_factory=FlopCounter)

    def run(self) -> None:
        """Train to the end of the schedule, from this stage's snapshot if it has one."""
        snapshot = self.snapshots.begin_stage()
        state = self.serializer.restore_snapshot(snapshot, self.network) if snapshot else None
        self.network.train()
        # Ranks draw dropout masks for different samples, but must draw equal numbers afterwards.
        with (
            torch.random.fork_rng(devices=[], enabled=ranks.get_world_size() > 1),
            count_flops() as self._flop_counter,
        ):
            if state:
                self._load_state_dict(state)
            while not self._is_finished:
                self._run_epoch()
        self.train_step.release_cuda_graph()
        self.network.eval()
        self.snapshots.store_snapshot(self._create_snapshot)

    @property
    def _is_finished(self) -> bool:
        return len(self._epoch_losses) == len(self.schedule.rates)

    def _run_epoch(self) -> None:
        epoch = len(self._epoch_losses)
        epoch_count = len(self.schedule.rates)
        first_step = len(self._step_losses)
        if first_step:
            batches = self.loader.iterate_epoch(first_step, self._epoch_rng_state)
        else:
            self._epoch_rng_state = self.loader.get_rng_state()
            batches = self.loader.iterate_epoch()
        label = f"Epoch {epoch + 1} of {epoch_count}"
        for batch in show_progress(batches, label, len(self.loader) - first_step):
            step = len(self._step_losses)
            learning_rate = self.schedule.get_learning_rate(epoch, step / len(self.loader))
            self.train_step.set_learning_rate(learning_rate)
            self._step_losses.append(self.train_step.step(replace(batch, epoch=epoch, step=step)))
            self.snapshots.maybe_save_snapshot(self._create_snapshot)
        label = f"Task {self.task_index}, epoch {epoch + 1}"
        loss = compute_mean_loss(self._step_losses, self.loader.batch_sizes, label)
        self._step_losses = []
        self._record_epoch(loss)
        log.info("Task %d, Epoch %d/%d => Loss %.3f", self.task_index, epoch + 1, epoch_count, loss)

    def _record_epoch(self, loss: float) -> None:
        learning_rate = self.schedule.rates[len(self._epoch_losses)]
        self._epoch_losses.append(loss)
        self.on_epoch(loss, learning_rate, len(self.loader.labels))

    def _create_snapshot(self) -> State:
        return self.serializer.create_snapshot(self._state_dict())

    def _state_dict(self) -> dict[str, Any]:
        return {
            "network": self.network,
            "epoch_losses": self._epoch_losses,
            "step_losses": [loss.item() for loss in self._step_losses],
            "epoch_start": self._epoch_rng_state,
            "flops": self._flop_counter.flops,
            "optimizer": {} if self._is_finished else self.train_step.state_dict(),
            "generators": [self.loader.get_rng_state(), self.rng.bit_generator.state],
            "random": get_rng_state(self.loader.device),
        }

    def _load_state_dict(self, state: dict[str, Any]) -> None:
        for loss in state["epoch_losses"]:
            self._record_epoch(loss)
        self._step_losses = list(torch.tensor(state["step_losses"], device=self.loader.device))
        self._epoch_rng_state = state["epoch_start"]
        self._flop_counter.flops = state["flops"]
        self.train_step.load_state_dict(state["optimizer"])
        for rng, rng_state in zip((self.loader.rng, self.rng), state["generators"], strict=True):
            if rng:
                rng.bit_generator.state = rng_state
        set_rng_state(state["random"], self.loader.device)

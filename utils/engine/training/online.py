"""Training on a stream, where one optimizer runs through all evaluation periods."""

from collections.abc import Callable, Iterator

import numpy as np

from utils.engine.checkpoint.serialization import State
from utils.engine.loader import Batch, Loader
from utils.engine.training.inference import show_progress
from utils.engine.training.train_step import TrainStep, compute_mean_loss

OPTIMIZER_PREFIX = ".optimizer."


class OnlineTrainer:
    """Takes `repeat_count` steps on each batch, each with new random crops."""

    def __init__(self, train_step: TrainStep, repeat_count: int) -> None:
        self._train_step = train_step
        self._repeat_count = repeat_count

    def train_period(
        self, loader: Loader, known_class_count: int, on_classes: Callable[[int], None], label: str
    ) -> float:
        """Train on `loader` in order, and return the mean loss.

        Labels are numbered in order of appearance. Before each batch, `on_classes` receives the
        number of classes that have appeared, which starts at `known_class_count`.
        """
        batch_sizes = np.repeat(loader.batch_sizes, self._repeat_count).tolist()
        batches = self._repeat_batches(loader, known_class_count, on_classes)
        losses = [self._train_step.step(b) for b in show_progress(batches, label, len(batch_sizes))]
        return compute_mean_loss(losses, batch_sizes, label)

    def state_dict(self) -> State:
        """Return the optimizer's state, which a checkpoint between periods must include."""
        state = self._train_step.state_dict()
        return {OPTIMIZER_PREFIX + key: value for key, value in state.items()}

    def load_state_dict(self, state: State) -> None:
        """Load the optimizer's entries of the checkpoint `state`."""
        keys = [key for key in state if key.startswith(OPTIMIZER_PREFIX)]
        self._train_step.load_state_dict({k.removeprefix(OPTIMIZER_PREFIX): state[k] for k in keys})

    def _repeat_batches(
        self, loader: Loader, known_class_count: int, on_classes: Callable[[int], None]
    ) -> Iterator[Batch]:
        class_counts = np.maximum.accumulate(loader.labels.clip(min=known_class_count - 1)) + 1
        epochs = [iter(loader) for _ in range(self._repeat_count)]
        for end, *views in zip(np.cumsum(loader.batch_sizes), *epochs, strict=True):
            on_classes(int(class_counts[end - 1]))
            yield from views

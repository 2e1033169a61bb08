"""The device, data, loaders, evaluator and snapshots that a learner is given."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Self

import torch

from backbone.vit import ViT
from utils.engine import ranks
from utils.engine.checkpoint.snapshots import SnapshotManager
from utils.engine.device import resolve_device
from utils.engine.loader import DataSource, LoaderFactory, TaskData
from utils.engine.loader.transforms import Transform
from utils.engine.settings import LearnerSettings
from utils.engine.training.compilation import configure_dynamo
from utils.engine.training.evaluator import Evaluator
from utils.engine.training.metrics import Accuracy

TEST_CACHE_FRACTION = 0.25
"""The fraction of `cache_gb` for decoded test images. Training images get the rest."""


@dataclass
class LearnerContext:
    """Everything that a learner uses but does not save. The trainer also reads results from it."""

    device: torch.device
    data: TaskData
    loader_factory: LoaderFactory
    evaluator: Evaluator
    snapshots: SnapshotManager
    train_cache_bytes: float
    is_compiled: bool = False
    on_epoch: Callable[[float, float], None] | None = None
    """Receives each epoch's mean loss and learning rate."""
    trained_sample_count: int = 0
    """The number of samples in all epochs of the current task."""
    loaded_sample_count: int = 0
    """The number of samples in the current task's most recent loader."""
    accuracies: dict[str, Accuracy] = field(default_factory=dict)
    """The result of the latest evaluation, by classifier name."""

    @classmethod
    def create(
        cls,
        settings: LearnerSettings,
        vit: ViT,
        data_source: DataSource | None = None,
        snapshots: SnapshotManager | None = None,
    ) -> Self:
        """Return a context for `settings`. Without `data_source`, the learner can only predict."""
        device = resolve_device(settings.device)
        data = TaskData(data_source, settings)
        snapshots = snapshots or SnapshotManager()
        loader_factory = LoaderFactory(
            Transform.from_settings(settings, vit),
            settings.batch_size,
            device,
            settings.num_workers,
            ranks.get_rank(),
            ranks.get_world_size(),
            snapshots.maybe_save_snapshot,
        )
        cache_bytes = 1e9 * settings.cache_gb
        evaluator = Evaluator(data, loader_factory, TEST_CACHE_FRACTION * cache_bytes)
        train_cache_bytes = (1 - TEST_CACHE_FRACTION) * cache_bytes
        return cls(device, data, loader_factory, evaluator, snapshots, train_cache_bytes)

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Select the GPU and apply the compiler's options for the duration of this context."""
        with ExitStack() as stack:
            if self.device.type == "cuda":
                stack.enter_context(torch.cuda.device(self.device))
            if self.is_compiled:
                stack.enter_context(configure_dynamo())
            yield

    def record_epoch(self, loss: float, learning_rate: float, sample_count: int) -> None:
        """Count an epoch of `sample_count` samples, and pass its results to `on_epoch`."""
        self.trained_sample_count += sample_count
        if self.on_epoch:
            self.on_epoch(loss, learning_rate)

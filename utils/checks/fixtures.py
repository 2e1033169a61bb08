"""A small random ViT and six classes of colored noise, so that the checks download nothing."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from safetensors.torch import save_file

from utils import factory
from utils.data.image_set import ImageSet, Split
from utils.data_manager import DataManager
from utils.engine.checkpoint.snapshots import SnapshotManager
from utils.engine.learner import BaseLearner, LearnerContext
from utils.engine.training.metrics import Accuracy

FIXTURE_SETTINGS = {
    "dataset": "folder",
    "backbone_type": "test_vit",
    "img_size": 32,
    "init_cls": 2,
    "increment": 2,
    "seed": 1,
    "tuned_epoch": 2,
    "batch_size": 4,
    "device": "cpu",
    "precision": "fp32",
}
KEY_ALIASES = {
    "tuned_epoch": [
        *("init_epoch", "epochs", "init_epochs", "later_epochs"),
        *("boosting_epochs", "compression_epochs"),
    ],
    "init_lr": ["lrate", "lr", "later_lr"],
}
"""The other names that PILOT's methods use for the same setting."""


def create_fixture_args(method: str, **overrides: Any) -> dict[str, Any]:
    """Return the settings of `method` for the checks. An override also sets its `KEY_ALIASES`."""
    learner_class = factory.learner_class(method)
    args = FIXTURE_SETTINGS | {"model_name": method} | learner_class.toy_settings | overrides
    declared_keys = learner_class.get_settings_class().model_fields.keys()
    for key, aliases in KEY_ALIASES.items():
        if key in args:
            args |= dict.fromkeys({key, *aliases} & declared_keys, args.pop(key))
    return args


def write_weights(path: Path) -> None:
    """Write random ViT weights that are large enough for the blocks to affect the features."""
    torch.manual_seed(0)
    model: Any = timm.create_model("test_vit", img_size=32)
    for parameter in model.blocks.parameters():
        parameter.data *= 5 if parameter.ndim == 2 else 1
    save_file(model.state_dict(), path)


def create_colored_noise(images_per_class: int, seed: int) -> Split:
    """Return six classes of 32 x 32 images, each with its own color."""
    labels = np.repeat(np.arange(6), images_per_class)
    colors = 200 * ((labels[:, None] + 1) >> np.arange(3) & 1)
    noise = np.random.default_rng(seed).integers(0, 50, (len(labels), 32, 32, 3))
    return Split((colors[:, None, None] + noise).astype(np.uint8), labels)


def train_tasks(learner: BaseLearner, data: DataManager, task_count: int | None = None) -> Accuracy:
    """Train `task_count` more tasks, or all remaining ones, and return the last accuracy."""
    for _ in range(task_count or data.nb_tasks - learner.count_started_tasks()):
        learner.incremental_train(data)
        accuracy, _ = learner.eval_task()
        learner.after_task()
    return accuracy


@dataclass(frozen=True)
class LearnerFixture:
    """Creates learners of `method` on the ViT in `weights_file`. `settings` override all others."""

    method: str
    weights_file: Path
    settings: Mapping[str, Any] = field(default_factory=dict)

    def create_learner(
        self, snapshots: SnapshotManager | None = None, **overrides: Any
    ) -> tuple[BaseLearner, DataManager]:
        """Return a learner with its context, and its data manager."""
        overrides = {"backbone_weights": str(self.weights_file), **overrides, **self.settings}
        args = create_fixture_args(self.method, **overrides)
        train = create_colored_noise(7, seed=0)
        images = ImageSet(list("abcdef"), train, create_colored_noise(3, seed=1), "generated")
        data = DataManager("folder", True, 1, args["init_cls"], args["increment"], args, images)
        counts = {"nb_classes": data.nb_classes, "nb_tasks": data.nb_tasks}
        learner = factory.get_model(self.method, args | counts)
        vit = learner.get_network().backbone
        learner.set_context(LearnerContext.create(learner.settings, vit, data, snapshots))
        return learner, data

"""The base class of all learners: PILOT's interface for callers, and hooks for methods."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, get_type_hints

import numpy as np
import torch
from torch import Tensor, nn

from backbone.feature_cache import get_or_compute
from backbone.flop_counter import count_parameters
from backbone.heads import LinearHead
from backbone.network import Network
from backbone.task_rows import commit_all_rows
from utils.engine.checkpoint import verification
from utils.engine.checkpoint.rng_state import seed_all
from utils.engine.checkpoint.serialization import State
from utils.engine.checkpoint.state import LearnerStateSerializer
from utils.engine.device import resolve_device
from utils.engine.learner.context import LearnerContext
from utils.engine.loader import Batch, BatchFunction, DataSource, LabeledImages, Loader
from utils.engine.loader.base import Sampling
from utils.engine.settings import LearnerSettings
from utils.engine.training import compilation
from utils.engine.training.inference import run_inference
from utils.engine.training.metrics import Accuracy
from utils.system.errors import UserError

log = logging.getLogger("iprompt.detail")

MAIN_SCORE = "CNN"
"""PILOT's name for the classifier that a method predicts with."""
NME_SCORE = "NME"
"""PILOT's name for the nearest-mean-of-exemplars classifier."""

ENGINE_ATTRIBUTES = frozenset(
    {
        *("args", "settings", "_network", "_cur_task", "_known_classes", "_total_classes"),
        *("_context", "_rng", "_serializer", "_online_trainer", "_frozen_parameter_count"),
    }
)
"""The attributes that the base classes rebuild. A checkpoint holds all others."""


class BaseLearner(ABC):
    """A method annotates `settings` with its own class, and overrides the hooks that it needs."""

    title: ClassVar[str] = ""
    """The method's name in tables. The default is the name of its file."""
    masks_logits: ClassVar[bool] = False
    """Whether the loss includes only the current task's classes."""
    runs_online: ClassVar[bool] = False
    """Whether the method can train on a stream without task boundaries."""
    learns_domains: ClassVar[bool] = False
    """Whether every task may contain the same classes, in the images of another domain."""
    extendable: ClassVar[bool] = False
    """Whether a finished run can learn another task without the earlier images."""
    takes_known_classes: ClassVar[bool] = False
    """Whether that task may contain more images of known classes."""
    keeps_features: ClassVar[bool] = False
    """Whether `logits` uses `frozen_features`, so that each test image is encoded only once."""
    logit_scale: ClassVar[float] = 1.0
    """The factor on the logits before the softmax that gives a prediction's confidence."""
    head_init_std: ClassVar[float | None] = None
    """The std of a `LinearHead`'s weights under `head_init=random`. None means 1 / sqrt(width)."""
    toy_settings: ClassVar[dict[str, Any]] = {}
    """Overrides for `iprompt.check`, where a default does not fit its small ViT."""

    settings: LearnerSettings
    _network: Network

    def __init__(self, args: Mapping[str, Any]) -> None:
        self.args = args
        self.settings = self.get_settings_class().parse(args)
        self._cur_task = -1
        self._known_classes = 0
        self._total_classes = 0
        self._seed_generators()
        self._network = self.build_network(self.settings)
        self._network.to(resolve_device(self.settings.device))
        self._network.eval()
        trainable_count = count_parameters(self._network, trainable=True)
        self._frozen_parameter_count = count_parameters(self._network) - trainable_count
        self._context = LearnerContext.create(self.settings, self._network.backbone)
        self.sums: dict[str, Tensor] = {}
        """Running statistics. A checkpoint holds them, like any other attribute of a method."""

    # Hooks

    @classmethod
    @abstractmethod
    def build_network(cls, settings: Any) -> Network:
        """Return the initial network. Raise `UserError` if `settings` do not fit the ViT."""

    def grow(self) -> None:  # noqa: B027
        """Add the modules of task `_cur_task`. Loading a checkpoint calls this without any data."""

    def begin_task(self) -> None:  # noqa: B027
        """Prepare the network for task `_cur_task`."""

    @abstractmethod
    def train_task(self) -> None:
        """Learn the classes in `new_classes`."""

    def end_task(self) -> None:  # noqa: B027
        """Finish the task, after its training and before its evaluation."""

    def logits(self, batch: Batch) -> Tensor:
        """Return the test scores [B, classes]. The columns of unseen classes are ignored."""
        return self._network(batch.images)["logits"]

    def compute_eval_scores(self, batch: Batch) -> dict[str, Tensor]:
        """Return the test scores of each classifier by name. `MAIN_SCORE` is required."""
        return {MAIN_SCORE: self.logits(batch)}

    def compute_token_maps(self, images: Tensor) -> tuple[Tensor, Tensor] | None:
        """Return each image token's best prompt and its importance, both [B, N], for reports."""
        return None

    def state(self) -> State:
        """Return the tensors that a checkpoint holds."""
        return self._serializer.state_dict()

    def count_exemplar_bytes(self) -> int:
        """Return the size of the stored exemplars, of which a checkpoint holds only indices."""
        return 0

    @classmethod
    def validate_scenario(cls, settings: Any, task_sizes: Sequence[int]) -> None:
        """Raise `UserError` if the method cannot learn tasks of `task_sizes` under `settings`."""
        if settings.online and not cls.runs_online:
            raise UserError(
                f"{settings.method_name} cannot run online, because it needs task "
                'boundaries; remove "stream" or choose another learner'
            )
        if settings.domains and not cls.learns_domains:
            raise UserError(
                f"{settings.method_name} cannot learn domains, because it needs new classes in "
                'every task; remove "domains" or choose another learner'
            )
        if not settings.online and cls.masks_logits and 1 in task_sizes:
            raise UserError(
                f"task {task_sizes.index(1) + 1} of {len(task_sizes)} has one class, and under the "
                'logit mask such a task learns nothing: choose "init_cls" and "increment", or '
                '"task_sizes", so that every task has at least 2'
            )

    # PILOT's interface

    def incremental_train(self, data_manager: DataSource) -> None:
        """Train on the next task of `data_manager`."""
        if not self._context.data.task_sizes:
            vit = self._network.backbone
            self.set_context(LearnerContext.create(self.settings, vit, data_manager))
        context = self._context
        context.trained_sample_count = 0
        context.loaded_sample_count = 0
        with context.activate():
            self._train_next_task()
        self._serializer.validate_network_modules()
        context.trained_sample_count = context.trained_sample_count or context.loaded_sample_count

    def eval_task(self) -> tuple[Accuracy, Accuracy | None]:
        """Return the accuracy on all classes so far, and the nearest-mean accuracy or None."""
        context = self._context
        self._network.eval()
        with context.activate():
            accuracies = context.evaluator.evaluate(self.compute_eval_scores, self._cur_task + 1)
        context.accuracies = accuracies
        return accuracies[MAIN_SCORE], accuracies.get(NME_SCORE)

    def after_task(self) -> None:
        """Mark the current task's classes as known."""
        self._known_classes = self._total_classes

    # Helpers for methods

    @property
    def _device(self) -> torch.device:
        return self._context.device

    @property
    def new_classes(self) -> slice:
        """The current task's classes. On a stream or on domains, all classes that have appeared."""
        start = 0 if self.settings.repeats_classes else self._known_classes
        return slice(start, self._total_classes)

    def get_task_sizes(self) -> list[int]:
        """Return the number of new classes in each task up to the current one."""
        return self._context.data.task_sizes[: self._cur_task + 1]

    def get_task_row_slice(self, row_count: int) -> slice:
        """Return the current task's rows of a pool. The tasks' sizes differ by at most one row."""
        task_count = self.settings.nb_tasks
        start = self._cur_task * row_count // task_count
        return slice(start, (self._cur_task + 1) * row_count // task_count)

    def get_class_samples(self, classes: slice) -> LabeledImages:
        """Return the training images of `classes`, sorted by class."""
        return self._context.data.get_class_samples(classes, "train")

    def task_images(self) -> LabeledImages:
        """Return the current task's training images, as pixels or paths, and their labels."""
        return self._context.data.get_task(self._cur_task).train

    def task_loader(
        self,
        images: LabeledImages | tuple[Tensor, Tensor] | None = None,
        shuffle: bool = True,
        augmented: float = 1.0,
        balance: bool = True,
    ) -> Loader:
        """Return a training loader.

        Args:
            images: Images or features, and their labels. The default is `task_images()`.
            shuffle: Draw a new order for each epoch.
            augmented: The fraction of images with a random crop. The rest get the test transform.
            balance: Sample the new classes equally often if the `balance` setting asks for that.
        """
        data, labels = images or self.task_images()
        self._context.loaded_sample_count = len(data)
        first_balanced_label = None
        if balance and self.settings.resolved_balance:
            first_balanced_label = 0 if self.settings.domains else self._known_classes
        sampling = Sampling(self._rng, shuffle, augmented, first_balanced_label)
        has_several_epochs = self.count_epochs(self._cur_task, len(data)) > 1
        cache_bytes = self._context.train_cache_bytes if has_several_epochs else 0
        return self._context.loader_factory.create_loader(data, labels, sampling, cache_bytes)

    def create_eval_loader(self, images: LabeledImages) -> Loader:
        """Return a loader of `images` in order, under the test transform."""
        return self._context.loader_factory.create_loader(*images)

    def task_features(
        self, images: LabeledImages | None = None, compute_features: BatchFunction | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the features and labels of `images` under the test transform.

        The defaults are `task_images()` and the network's "features" output.
        """
        loader = self.create_eval_loader(images or self.task_images())
        self._context.loaded_sample_count = len(loader.labels)
        features = run_inference(compute_features or self._compute_features, loader)
        return features, torch.from_numpy(loader.labels).to(self._device)

    def frozen_features(self, batch: Batch) -> Tensor:
        """Return a test batch's features from its cache. The network must no longer change them."""
        return get_or_compute(batch.memo, "features", lambda: self._compute_features(batch))

    def compile_if_enabled[Module: nn.Module](self, network: Module) -> Module:
        """Compile the blocks of `network` if the run is compiled, and return `network`."""
        if self._context.is_compiled:
            compilation.compile_blocks(network)
        return network

    # Interface for the trainer and for trained models

    @classmethod
    def get_settings_class(cls) -> type[LearnerSettings]:
        """Return the class that `settings` is annotated with."""
        return get_type_hints(cls)["settings"]

    def get_network(self) -> Network:
        """Return the network that `build_network` created."""
        return self._network

    def get_context(self) -> LearnerContext:
        """Return the current context."""
        return self._context

    def set_context(self, context: LearnerContext) -> None:
        """Use `context` for training, validate its scenario, and compile the network if enabled."""
        self._context = context
        self.validate_scenario(self.settings, context.data.task_sizes)
        if self.settings.compile == "auto":
            tasks = range(len(context.data.task_sizes))
            flops = sum(map(self.estimate_forward_passes, tasks)) * self._network.backbone.flops
            context.is_compiled = compilation.should_compile(context.device, flops)
        else:
            context.is_compiled = self.settings.compile
        self.compile_if_enabled(self._network)

    def count_started_tasks(self) -> int:
        """Return the number of tasks that the learner has started, finished or restored."""
        return self._cur_task + 1

    def count_epochs(self, task_index: int, image_count: int) -> int:
        """Return the number of epochs in the main stage of a task with `image_count` images."""
        return 0

    def estimate_forward_passes(self, task_index: int) -> int:
        """Return a lower bound of a task's training work, in forward passes of one image.

        A backward pass counts as one pass, or as two if the ViT's weights are trainable.
        """
        image_count = len(self._context.data.get_task(task_index).train[1])
        passes_per_epoch = 2 if self._network.backbone.frozen else 3
        return image_count * max(1, passes_per_epoch * self.count_epochs(task_index, image_count))

    def count_trained_parameters(self) -> int:
        """Return the number of parameters that any task trained, including those frozen since."""
        added_count = count_parameters(self._network) - self._frozen_parameter_count
        return max(count_parameters(self._network, trainable=True), added_count)

    def compute_probabilities(self, batch: Batch) -> Tensor:
        """Return the probabilities [B, classes so far]."""
        return (self.logit_scale * self.logits(batch)[:, : self._total_classes]).softmax(1)

    def start_next_task(self) -> None:
        """Advance to the next task, and run `grow` and `begin_task`."""
        self._advance_task(self._context.data.task_sizes[self._cur_task + 1])
        log.info("Learning on %d-%d", self._known_classes, self._total_classes)
        self._prepare_network()

    def create_checkpoint(self) -> State:
        """Return `state()` and the reference logits that `load_checkpoint` verifies."""
        vit = self._network.backbone
        return self.state() | verification.record_reference_logits(self._compute_logits, vit)

    def load_checkpoint(self, task_sizes: Sequence[int], state: State, pad: bool = False) -> None:
        """Rebuild the modules of the finished tasks of `task_sizes`, then load and verify `state`.

        With `pad`, stored tensors that are smaller than this learner's are padded with zeros.
        """
        for class_count in [self.settings.nb_classes] if self.settings.online else task_sizes:
            self._advance_task(class_count)
            self._grow_network()
            self._known_classes = self._total_classes
        self._cur_task = len(task_sizes) - 1
        self._known_classes = sum(task_sizes)
        self._total_classes = sum(task_sizes)
        self._serializer.load_state_dict(state, self.state, pad)
        verification.verify_logits(self._compute_logits, self._network.backbone, state)

    @cached_property
    def _serializer(self) -> LearnerStateSerializer:
        """Created at its first use, which follows the `__init__` of the subclass."""
        return LearnerStateSerializer(self, self.get_network, ENGINE_ATTRIBUTES, self._device)

    def _train_next_task(self) -> None:
        self.start_next_task()
        self.train_task()
        commit_all_rows(self._network)
        self.end_task()

    def _advance_task(self, new_class_count: int) -> None:
        self._cur_task += 1
        self._total_classes = self._known_classes + new_class_count
        self._seed_generators()

    def _seed_generators(self) -> None:
        """Seed each task separately, so a resumed run draws the numbers of an uninterrupted one."""
        self._rng = np.random.default_rng([self.settings.seed, self._cur_task + 1])
        seed_all(int(self._rng.integers(2**63)))

    def _prepare_network(self) -> None:
        self._serializer.validate_trainable()
        self._grow_network()
        with self._serializer.track_per_task():
            self.begin_task()
        head = getattr(self._network, "fc", None)
        if self.settings.head_init == "random" and isinstance(head, LinearHead):
            head.randomize_rows(slice(self._known_classes, self._total_classes), self.head_init_std)

    def _grow_network(self) -> None:
        with self._serializer.track_restorable():
            self.grow()
        self._network.to(self._device)
        self._network.eval()

    def _compute_features(self, batch: Batch) -> Tensor:
        return self._network(batch.images)["features"]

    @torch.no_grad()
    def _compute_logits(self, images: Tensor) -> Tensor:
        labels = torch.zeros(len(images), dtype=torch.int64, device=self._device)
        with compilation.force_eager():
            logits = self.logits(Batch(images.to(self._device), labels, is_full=False))
        return logits[:, : self._total_classes]

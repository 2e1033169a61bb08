"""The base class of learners that take gradient steps."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from backbone.task_rows import commit_all_rows
from utils.engine import ranks
from utils.engine.checkpoint.serialization import State
from utils.engine.learner.base import BaseLearner
from utils.engine.loader import Batch, BatchFunction, Loader
from utils.engine.settings import GradientSettings, Schedule, TrainSettings
from utils.engine.training.online import OnlineTrainer
from utils.engine.training.stage import Stage
from utils.engine.training.train_step import SGD_MOMENTUM, TrainStep

log = logging.getLogger("iprompt.detail")


class GradientLearner(BaseLearner):
    """Minimizes `loss` on each task. The default loss is the masked cross-entropy."""

    masks_logits = True
    learns_domains = True
    has_static_step: ClassVar[bool] = False
    """Whether a GPU may replay the losses as CUDA graphs. Subclasses do not inherit this.

    From a stage's second step on, its loss must run the same operators with the same scalar
    arguments, must not read a tensor's values in Python, and must update tensors only in place.
    """

    settings: GradientSettings

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.has_static_step = vars(cls).get("has_static_step", False)

    def __init__(self, args: Mapping[str, Any]) -> None:
        super().__init__(args)
        self._online_trainer: OnlineTrainer | None = None

    # Hooks

    def loss(self, batch: Batch) -> Tensor:
        """Return the mean training loss of `batch`."""
        return self.masked_cross_entropy(self._network(batch.images)["logits"], batch.labels)

    def train_task(self) -> None:
        self.fit(self.loss, self.task_loader())

    def learning_rates(self) -> Mapping[Any, float]:
        """Return the peak learning rate of each module or parameter that has its own."""
        return {}

    def after_step(self) -> None:
        """Run without gradients after each update, as for a moving average or a projection."""

    def schedule(self, task: int, image_count: int) -> Schedule:
        """Return the default schedule of `fit` in the task with index `task`."""
        return self.settings.schedule(task)

    # Helpers for methods

    def masked_cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the cross-entropy among `new_classes`."""
        return F.cross_entropy(self.mask_logits(logits, labels), labels - self.new_classes.start)

    def mask_logits(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the columns `new_classes` of `logits`, with the `online_mask` applied."""
        if self.settings.online_mask == "batch":
            one_hot = labels[:, None] == torch.arange(logits.shape[1], device=labels.device)
            logits = logits.masked_fill(ranks.batch_mean(one_hot.float()) == 0, -torch.inf)
        return logits[:, self.new_classes]

    def compute_head_loss(self, batch: Batch) -> Tensor:
        """Return the default loss with gradients only for the network's head, `fc`."""
        with torch.no_grad():
            features = self._compute_features(batch)
        return self.masked_cross_entropy(self._network.get_submodule("fc")(features), batch.labels)

    def fit(
        self,
        loss: BatchFunction,
        loader: Loader,
        schedule: Schedule | None = None,
        network: nn.Module | None = None,
    ) -> None:
        """Run one resumable stage with a new optimizer.

        Args:
            loss: Returns the mean loss of a batch.
            loader: The batches of each epoch.
            schedule: The default is that of the current task.
            network: The module to train. The default is the whole network.
        """
        schedule = schedule or self.schedule(self._cur_task, len(loader.labels))
        network = self._network if network is None else network
        if not schedule.rates:
            return
        train_step = self._create_train_step(loss, network, schedule)
        if self.has_static_step and self.settings.cuda_graph:
            train_step.enable_cuda_graph(self._serializer.list_mutable_tensors)
        Stage(
            network=network,
            loader=loader,
            schedule=schedule,
            train_step=train_step,
            task_index=self._cur_task,
            rng=self._rng,
            serializer=self._serializer,
            snapshots=self._context.snapshots,
            on_epoch=self._context.record_epoch,
        ).run()

    def fit_replicated(
        self,
        loss: BatchFunction,
        epochs: Iterable[tuple[float, Iterable[Batch]]],
        network: nn.Module,
        weight_decay: float,
    ) -> None:
        """Train `network` by SGD on `epochs`, which yields each epoch's learning rate and batches.

        This is for stages of a few seconds. Every rank runs all batches, and a resumed run repeats
        the whole stage.
        """
        optimizer = torch.optim.SGD(
            network.parameters(), momentum=SGD_MOMENTUM, weight_decay=weight_decay, fused=True
        )
        for learning_rate, batches in epochs:
            optimizer.param_groups[0]["lr"] = learning_rate
            for batch in batches:
                loss(batch).backward()
                optimizer.step()
                optimizer.zero_grad()
            self._context.snapshots.maybe_save_snapshot()

    # Interface for the trainer

    @classmethod
    def get_settings_class(cls) -> Any:
        """Return the annotated class, or `TrainSettings` if the method annotates none."""
        settings_class = super().get_settings_class()
        return TrainSettings if settings_class is GradientSettings else settings_class

    def count_epochs(self, task_index: int, image_count: int) -> int:
        if self.settings.online:
            return self.settings.online_iter
        return len(self.schedule(task_index, image_count).rates)

    def create_checkpoint(self) -> State:
        optimizer_state = self._online_trainer.state_dict() if self._online_trainer else {}
        return super().create_checkpoint() | optimizer_state

    def load_checkpoint(self, task_sizes: Sequence[int], state: State, pad: bool = False) -> None:
        super().load_checkpoint(task_sizes, state, pad)
        if self.settings.online:
            self._online_trainer = self._create_online_trainer()
            self._online_trainer.load_state_dict(state)

    def _train_next_task(self) -> None:
        if self.settings.online:
            self._train_next_period()
        else:
            super()._train_next_task()

    def _train_next_period(self) -> None:
        """Train on the next period of a stream, which the method's hooks see as one task."""
        self._advance_task(self._context.data.task_sizes[self._cur_task + 1])
        if not self._online_trainer:
            self._total_classes = self.settings.nb_classes
            self._prepare_network()
            commit_all_rows(self._network)
            self._online_trainer = self._create_online_trainer()

        def set_class_count(class_count: int) -> None:
            self._total_classes = class_count

        loader = self.task_loader(shuffle=False)
        label = f"Period {self._cur_task}"
        self._network.train()
        loss = self._online_trainer.train_period(
            loader, self._known_classes, set_class_count, label
        )
        self._network.eval()
        sample_count = len(loader.labels) * self.settings.online_iter
        self._context.record_epoch(loss, self.settings.init_lr, sample_count)
        log.info("%s, %d classes => Loss %.3f", label, self._total_classes, loss)

    def _create_online_trainer(self) -> OnlineTrainer:
        settings = self.settings
        schedule = Schedule(settings.optimizer, settings.weight_decay, [settings.init_lr])
        train_step = self._create_train_step(self.loss, self._network, schedule)
        train_step.set_learning_rate(settings.init_lr)
        return OnlineTrainer(train_step, settings.online_iter)

    def _create_train_step(
        self, loss: BatchFunction, network: nn.Module, schedule: Schedule
    ) -> TrainStep:
        rate_factors = {
            parameter: learning_rate / max(schedule.rates)
            for target, learning_rate in self.learning_rates().items()
            for parameter in (target.parameters() if isinstance(target, nn.Module) else [target])
        }
        return TrainStep(
            loss,
            network.parameters(),
            schedule.optimizer,
            schedule.weight_decay,
            self._network.backbone.dtype,
            rate_factors,
            self.after_step,
        )

"""The optimizer and schedule settings, under the key names that PILOT's methods use."""

from typing import Literal, Self

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from utils.engine.settings.learner import LearnerSettings
from utils.engine.settings.schedule import (
    Schedule,
    get_coda_cosine_rate,
    get_cosine_rate,
    get_step_rate,
    list_step_rates,
)

OptimizerName = Literal["adam", "adamw", "sgd"]


class GradientSettings(LearnerSettings):
    """The settings of a learner that takes gradient steps. A stream reads only these keys."""

    optimizer: OptimizerName = "adam"
    init_lr: PositiveFloat = 0.001
    weight_decay: NonNegativeFloat = 0.0

    def schedule(self, task: int) -> Schedule:
        """Return the schedule of the task with index `task`."""
        raise NotImplementedError


class ScheduleSettings(GradientSettings):
    """The shape of the schedule, under the keys of PILOT's prompt methods."""

    scheduler: Literal["cosine", "constant", "steplr"] = "cosine"
    min_lr: NonNegativeFloat = 1e-5
    """The final learning rate of "cosine"."""
    init_milestones: list[PositiveInt] = []
    """The epochs at which "steplr" multiplies the learning rate by `init_lr_decay`."""
    init_lr_decay: PositiveFloat = 0.1

    def get_learning_rate(self, epoch: int, base_rate: float, epoch_count: int) -> float:
        """Return the rate of the zero-based `epoch` in a stage that starts at `base_rate`."""
        if self.scheduler == "cosine":
            return get_cosine_rate(epoch, base_rate, epoch_count, min(self.min_lr, base_rate))
        milestones = self.init_milestones if self.scheduler == "steplr" else []
        return get_step_rate(epoch, base_rate, milestones, self.init_lr_decay)

    def create_schedule(self, base_rate: float, epoch_count: int) -> Schedule:
        """Return a schedule of `epoch_count` epochs that starts at `base_rate`."""
        rates = [self.get_learning_rate(i, base_rate, epoch_count) for i in range(epoch_count)]
        return Schedule(self.optimizer, self.weight_decay, rates)


class TrainSettings(ScheduleSettings):
    """The same schedule for every task."""

    tuned_epoch: PositiveInt = 20

    def schedule(self, task: int) -> Schedule:
        return self.create_schedule(self.init_lr, self.tuned_epoch)


class CodaCosineSettings(TrainSettings):
    """For the methods whose "cosine" is the schedule of CODA-Prompt."""

    def get_learning_rate(self, epoch: int, base_rate: float, epoch_count: int) -> float:
        if self.scheduler == "cosine":
            return get_coda_cosine_rate(epoch, base_rate, epoch_count)
        return super().get_learning_rate(epoch, base_rate, epoch_count)


class LrateSettings(GradientSettings):
    """For the methods whose learning rate in all tasks is PILOT's `lrate`."""

    optimizer: OptimizerName = "sgd"
    weight_decay: NonNegativeFloat = 5e-4
    epochs: PositiveInt = 20
    lrate: PositiveFloat = 0.001
    init_lr: PositiveFloat | None = None  # type: ignore[assignment]

    @model_validator(mode="after")
    def _reject_init_lr(self) -> Self:
        if self.init_lr not in (self.lrate, None):
            raise ValueError(f'{self.method_name} does not read "init_lr"; its rate is "lrate"')
        return self


class SteppedSettings(LrateSettings):
    """A step decay of `lrate` in every task."""

    milestones: list[PositiveInt] = []
    """The epochs at which the learning rate is multiplied by `lrate_decay`."""
    lrate_decay: PositiveFloat = 0.1

    def schedule(self, task: int) -> Schedule:
        rates = list_step_rates(self.lrate, self.epochs, self.milestones, self.lrate_decay)
        return Schedule(self.optimizer, self.weight_decay, rates)

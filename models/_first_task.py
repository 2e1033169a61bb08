"""The base of methods that tune the ViT on the first task and solve the classifier afterwards."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from pydantic import NonNegativeInt
from torch import Tensor

from backbone.network import HeadNetwork
from backbone.timm_models import PILOT_NAME
from utils.engine.learner import GradientLearner
from utils.engine.settings import Schedule, TrainSettings
from utils.system.errors import UserError


class FirstTaskSettings(TrainSettings):
    tuned_epoch: NonNegativeInt = 20
    """The number of epochs of the first task. 0 disables tuning."""

    def schedule(self, task: int) -> Schedule:
        return Schedule(self.optimizer, 0.0, []) if task else super().schedule(task)


class FirstTaskLearner(GradientLearner):
    """Tunes the network through the cosine head `fc`, which evaluation does not use."""

    extendable = takes_known_classes = keeps_features = True
    pilot_suffix: ClassVar[str] = "_adapter"
    """PILOT's `backbone_type` suffix for this method's tuner. Other tuners' are rejected."""
    settings: FirstTaskSettings
    _network: HeadNetwork[Any]

    @abstractmethod
    def update_classifier(self, features: Tensor, labels: Tensor) -> None:
        """Update the classifier with the `features` [N, F] and `labels` of the current task."""

    @classmethod
    def validate_scenario(cls, settings: Any, task_sizes: Sequence[int]) -> None:
        super().validate_scenario(
            settings, [task_sizes[0], *(max(2, size) for size in task_sizes[1:])]
        )
        match = PILOT_NAME.fullmatch(settings.backbone_type)
        if match and match["tuner"] in {"_adapter", "_ssf", "_vpt"} - {cls.pilot_suffix}:
            raise UserError(
                f'"backbone_type" ends in {match["tuner"]}, but {settings.method_name} has no such '
                "tuner; remove that suffix"
            )

    def train_task(self) -> None:
        if self._cur_task == 0:
            self._network.fc.init_random_rows(self.new_classes)
            super().train_task()
        self.update_classifier(*self.task_features())

"""I-Prompt: a task trains its slice of the pools and the head, under the logit mask (Eq. 10)."""

from typing import Any

from pydantic import Field, PositiveInt
from torch import Tensor

from backbone.task_rows import get_extended_pool_size, get_pool_size
from backbone.vit_iprompt import IPromptNet
from backbone.vit_weights import load_vit
from utils.engine.learner import GradientLearner
from utils.engine.settings import Layers, TrainSettings


class PoolSettings(TrainSettings):
    size: PositiveInt = 100
    """The number of rows in each block's pool. It is raised to the task count if that is larger."""
    length: int = Field(default=2, gt=0, multiple_of=2)
    """The number of prompts in a row: half for k and half for v."""
    prompt_layers: Layers = [0, 1, 2, 3, 4]

    def grown(self) -> dict[str, Any]:
        return {"size": get_extended_pool_size(self.size, self.nb_tasks)}


class Settings(PoolSettings):
    token_importance: bool = True
    """Whether to apply Eq. 9. If false, the feature is the CLS token."""
    sum_before_norm: bool = True
    """Whether Eq. 9 sums the tokens before the ViT's final norm or after it."""


class Learner(GradientLearner):
    title = "I-Prompt"
    has_static_step = True
    runs_online = extendable = True
    settings: Settings
    network_class = IPromptNet
    _network: IPromptNet

    @classmethod
    def build_network(cls, settings: Settings) -> IPromptNet:
        size = get_pool_size(settings.size, settings.nb_tasks)
        return cls.network_class(
            load_vit(settings),
            settings.nb_classes,
            settings.prompt_layers,
            size,
            settings.length,
            settings.token_importance,
            settings.sum_before_norm,
        )

    def begin_task(self) -> None:
        self._network.init_task_rows(self.get_task_row_slice(self._network.size), self.new_classes)

    def compute_token_maps(self, images: Tensor) -> tuple[Tensor, Tensor] | None:
        outputs = self._network(images)
        if "importance" not in outputs:
            return None
        return outputs["cosines"].argmax(-1), outputs["importance"]

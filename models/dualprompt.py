"""DualPrompt: task t trains expert t and pulls its key towards the task's queries."""

from typing import Self

from pydantic import NonNegativeFloat, PositiveInt, model_validator

from backbone.task_rows import get_pool_size
from backbone.vit import ViT
from backbone.vit_dualprompt import DualPromptNet, PrefixSpec
from backbone.vit_weights import load_vit
from utils.engine.learner import QueryLearner
from utils.engine.settings import Layers, TrainSettings


class PromptSettings(TrainSettings):
    use_g_prompt: bool = True
    g_prompt_layer_idx: Layers = [0, 1]
    g_prompt_length: PositiveInt = 5
    e_prompt_layer_idx: Layers = [2, 3, 4]
    length: PositiveInt = 5
    """The number of tokens in an expert prefix."""
    size: PositiveInt = 10
    """The number of expert slots."""

    @model_validator(mode="after")
    def _validate_disjoint_layers(self) -> Self:
        if self.use_g_prompt and {*self.g_prompt_layer_idx} & {*self.e_prompt_layer_idx}:
            raise ValueError('"g_prompt_layer_idx" and "e_prompt_layer_idx" must not overlap')
        return self

    def get_prefix_specs(self, vit: ViT) -> tuple[PrefixSpec, PrefixSpec]:
        """Return the general and the expert prefix specifications, validated against `vit`."""
        general_layers = self.g_prompt_layer_idx if self.use_g_prompt else []
        vit.validate_layers("g_prompt_layer_idx", general_layers)
        vit.validate_layers("e_prompt_layer_idx", self.e_prompt_layer_idx)
        return (
            PrefixSpec(general_layers, self.g_prompt_length),
            PrefixSpec(self.e_prompt_layer_idx, self.length),
        )


class Settings(PromptSettings):
    pull_constraint_coeff: NonNegativeFloat = 0.1


class Learner(QueryLearner):
    title = "DualPrompt"
    has_static_step = True
    head_init_std = 0.02
    runs_online = extendable = True
    settings: Settings
    network_class = DualPromptNet
    _network: DualPromptNet

    @classmethod
    def build_network(cls, settings: Settings) -> DualPromptNet:
        vit = load_vit(settings)
        size = get_pool_size(settings.size, settings.nb_tasks)
        return cls.network_class(
            vit,
            settings.nb_classes,
            size,
            *settings.get_prefix_specs(vit),
            settings.pull_constraint_coeff,
            not settings.online,
        )

    def begin_task(self) -> None:
        if self.settings.online:
            self._network.init_all_slots()
        else:
            self._network.init_task_rows(self._cur_task, self.new_classes)

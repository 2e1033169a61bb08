"""CODA-Prompt: each task adds orthonormal components to the pool and trains only those."""

from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat, PositiveInt

from backbone.task_rows import get_extended_pool_size, get_pool_size
from backbone.vit_coda_prompt import CodaPromptNet
from backbone.vit_weights import load_vit
from utils.engine.learner import QueryLearner
from utils.engine.settings import CodaCosineSettings, Layers
from utils.system import limits

PromptLength = Annotated[int, Field(gt=0, le=limits.MAX_VALUE_BY_KEY["length"], multiple_of=2)]


class Settings(CodaCosineSettings):
    prompt_param: tuple[PositiveInt, PromptLength, NonNegativeFloat] = Field(
        default=(100, 8, 0.0), strict=False
    )
    """The pool size, the tokens per component, and the weight of the orthogonality penalty."""
    prompt_layers: Layers = [0, 1, 2, 3, 4]

    def grown(self) -> dict[str, Any]:
        size, *rest = self.prompt_param
        return {"prompt_param": [get_extended_pool_size(size, self.nb_tasks), *rest]}


class Learner(QueryLearner):
    title = "CODA-Prompt"
    has_static_step = True
    head_init_std = 0.02
    extendable = True
    settings: Settings
    _network: CodaPromptNet

    @classmethod
    def build_network(cls, settings: Settings) -> CodaPromptNet:
        vit = load_vit(settings)
        vit.validate_layers("prompt_layers", settings.prompt_layers)
        size, length, mu = settings.prompt_param
        return CodaPromptNet(
            vit,
            settings.nb_classes,
            settings.prompt_layers,
            get_pool_size(size, settings.nb_tasks),
            length,
            mu,
        )

    def begin_task(self) -> None:
        self._network.init_task_rows(self.get_task_row_slice(self._network.size), self.new_classes)

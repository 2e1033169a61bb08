"""L2P: one pool for all tasks, with keys pulled towards the queries that select them."""

from typing import Self

from pydantic import NonNegativeFloat, PositiveInt, model_validator

from backbone.vit_l2p import L2PNet
from backbone.vit_weights import load_vit
from utils.engine.learner import QueryLearner
from utils.engine.ranks import batch_mean
from utils.engine.settings import TrainSettings


class Settings(TrainSettings):
    size: PositiveInt = 10
    """The number of prompts in the pool."""
    length: PositiveInt = 5
    """The number of tokens in a prompt."""
    top_k: PositiveInt = 5
    """The number of prompts selected for each image."""
    batchwise_prompt: bool = True
    """In training only, give every image the prompts that its batch selects most often."""
    pull_constraint_coeff: NonNegativeFloat = 0.1

    @model_validator(mode="after")
    def _validate_top_k(self) -> Self:
        if self.top_k > self.size:
            raise ValueError(f'"top_k" is {self.top_k}, but the pool\'s "size" is {self.size}')
        return self


class Learner(QueryLearner):
    title = "L2P"
    has_static_step = True
    head_init_std = 0.02
    runs_online = extendable = True
    settings: Settings
    _network: L2PNet

    @classmethod
    def build_network(cls, settings: Settings) -> L2PNet:
        return L2PNet(
            load_vit(settings),
            settings.nb_classes,
            settings.size,
            settings.length,
            settings.top_k,
            settings.batchwise_prompt,
            settings.pull_constraint_coeff,
            batch_mean,
        )

    def begin_task(self) -> None:
        self._network.fc.open(self.new_classes)

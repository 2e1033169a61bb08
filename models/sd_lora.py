"""SD-LoRA (Wu et al., ICLR 2025): earlier LoRAs keep their directions, with trainable magnitudes.

Shapes: D the width, K blocks, T tasks, R the rank.
"""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from backbone.task_rows import get_task_capacity, pad_parameter
from backbone.vit import ViT
from backbone.vit_lora import LoRANet
from backbone.vit_weights import load_vit
from utils.engine.learner import GradientLearner
from utils.engine.settings import TrainSettings

INITIAL_MAGNITUDE = 0.8


class Settings(TrainSettings):
    rank: PositiveInt = 10


class DecoupledNet(LoRANet):
    """LoRA on q and v, with one trainable magnitude per task."""

    def __init__(self, vit: ViT, class_count: int, task_count: int, rank: int) -> None:
        super().__init__(vit, class_count, task_count * rank, "qv")
        self.magnitudes = nn.Parameter(torch.zeros(task_count))

    def get_factors(self) -> tuple[Tensor, Tensor]:
        down, up = super().get_factors()
        up_by_task = up.unflatten(0, (len(self.magnitudes), -1))
        return down, (self.magnitudes[:, None, None, None, None] * up_by_task).flatten(0, 1)

    @torch.no_grad()
    def normalize_rows(self, rows: slice) -> None:
        """Normalize `rows` of both factors to unit norm, per block and separately for q and v."""
        for factor in (self.down.weight[rows], self.up.weight[rows]):
            factor /= factor.norm(dim=(0, 3), keepdim=True).clamp(min=1e-12)


class Learner(GradientLearner):
    title = "SD-LoRA"
    has_static_step = True
    extendable = True
    settings: Settings
    _network: DecoupledNet

    @classmethod
    def build_network(cls, settings: Settings) -> DecoupledNet:
        return DecoupledNet(
            load_vit(settings),
            settings.nb_classes,
            get_task_capacity(0, settings.nb_tasks),
            settings.rank,
        )

    def grow(self) -> None:
        task_capacity = get_task_capacity(self._cur_task, self.settings.nb_tasks)
        self._network.grow_factors(self.settings.rank * task_capacity)
        self._network.magnitudes = pad_parameter(self._network.magnitudes, [task_capacity])

    def begin_task(self) -> None:
        network = self._network
        rank = self.settings.rank
        rows = slice(self._cur_task * rank, (self._cur_task + 1) * rank)
        if self._cur_task:
            network.normalize_rows(slice(rows.start - rank, rows.start))
        initial_rows = torch.empty(network.down.weight[rows].shape).uniform_(-1, 1)
        network.down.open(rows, initial_rows / network.backbone.width**0.5)
        network.up.open(rows)
        network.magnitudes.data.fill_(INITIAL_MAGNITUDE)
        network.fc.open(self.new_classes)

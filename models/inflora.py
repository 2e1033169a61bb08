"""InfLoRA (Liang and Li, CVPR 2024): each task's LoRA is orthogonal to earlier tasks' inputs.

Shapes: D the width, K blocks.
"""

from collections.abc import Mapping
from typing import Any

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from backbone.task_rows import get_task_capacity
from backbone.tuners import LoRA
from backbone.vit_lora import LoRANet
from backbone.vit_weights import load_vit
from utils.engine.learner import GradientLearner
from utils.engine.loader import Batch
from utils.engine.settings import CodaCosineSettings
from utils.engine.training.inference import run_inference_with_mean
from utils.system.errors import UserError


class Settings(CodaCosineSettings):
    init_lr: PositiveFloat = 5e-4
    rank: PositiveInt = 10
    lamb: float = Field(default=0.95, gt=0, lt=1)
    lame: float = Field(default=1.0, gt=0, le=1)
    """The protected fraction of a task's input energy moves from `lamb` towards this value."""


class InputMomentRecorder(LoRA):
    """Records the second moment of the input to the k and v projections."""

    def attention_norm(self, h: Tensor) -> Tensor:
        rows = h.flatten(0, 1).float()
        self.moment = rows.T @ rows / len(rows)
        return h


def compute_residual_directions(moments: Tensor, projectors: Tensor) -> tuple[Tensor, Tensor]:
    """Return the singular vectors (as columns) and energies of `moments` outside `projectors`."""
    residual = (moments - projectors @ moments).double()
    energies, directions = torch.linalg.eigh(residual @ residual.mT)
    return directions.flip(-1).float(), energies.flip(-1).clamp(min=0).float()


def update_gpm_projector(moments: Tensor, projectors: Tensor, threshold: float) -> Tensor:
    """Return `projectors` extended by DualGPM to cover `threshold` of the energy of `moments`."""
    directions, energies = compute_residual_directions(moments, projectors)
    remaining_energy = energies.flip(1).cumsum(1).flip(1) / moments.square().sum((1, 2))[:, None]
    is_selected = remaining_energy > 1 - threshold
    if not projectors.any():  # the first task selects one direction fewer, but at least one
        is_selected = torch.cat(
            [is_selected[:, :1], is_selected[:, 2:], torch.zeros_like(is_selected[:, :1])], 1
        )
    return projectors + (directions * is_selected[:, None]) @ directions.mT


class Learner(GradientLearner):
    title = "InfLoRA"
    has_static_step = True
    extendable = True
    toy_settings = {"rank": 4}
    settings: Settings
    _network: LoRANet

    def __init__(self, args: Mapping[str, Any]) -> None:
        super().__init__(args)
        vit = self._network.backbone
        self.gpm_projectors = torch.zeros(len(vit.blocks), vit.width, vit.width)
        """[K, D, D] projectors onto the input subspaces of earlier tasks, kept on the CPU."""

    @classmethod
    def build_network(cls, settings: Settings) -> LoRANet:
        vit = load_vit(settings)
        if settings.rank > vit.width:
            raise UserError(f'"rank" is {settings.rank}, which exceeds the ViT width {vit.width}')
        network = LoRANet(
            vit, settings.nb_classes, settings.rank * get_task_capacity(0, settings.nb_tasks), "kv"
        )
        network.down.requires_grad_(False)
        return network

    def grow(self) -> None:
        task_capacity = get_task_capacity(self._cur_task, self.settings.nb_tasks)
        self._network.grow_factors(self.settings.rank * task_capacity)

    def train_task(self) -> None:
        settings = self.settings
        network = self._network
        rows = self.get_task_row_slice(settings.rank * settings.nb_tasks)
        moments = self.compute_input_moments()
        directions, _ = compute_residual_directions(moments, self.gpm_projectors)
        directions = directions[..., : settings.rank]
        network.down.open(rows, directions.permute(2, 0, 1)[:, :, None] / 3**0.5)
        network.up.open(rows)
        network.fc.open(self.new_classes)
        super().train_task()
        threshold = (
            settings.lamb + (settings.lame - settings.lamb) * self._cur_task / settings.nb_tasks
        )
        moments = self.compute_input_moments()
        self.gpm_projectors = update_gpm_projector(moments, self.gpm_projectors, threshold)

    def compute_input_moments(self) -> Tensor:
        """Return each block's input second moment [K, D, D] over the task's augmented images."""

        def record_moments(batch: Batch) -> tuple[Tensor, Tensor]:
            tuners: Any = self._network.create_tuners(InputMomentRecorder)
            self._network.backbone(batch.images, tuners)
            return batch.labels, torch.stack([tuner.moment for tuner in tuners.values()])

        return run_inference_with_mean(record_moments, self.task_loader(shuffle=False))[1].cpu()

"""LAE (Gao et al., ICCV 2023): an ensemble of a trainable prefix and its moving average."""

from copy import deepcopy
from dataclasses import replace

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from backbone.heads import LinearHead
from backbone.tuners import QKV, Tuner, Tuners, prepend_prefix
from backbone.vit import ViT
from backbone.vit_classifier import Classifier
from backbone.vit_weights import load_vit
from utils.engine.learner import GradientLearner
from utils.engine.loader import Batch
from utils.engine.settings import Layers, TrainSettings


class Settings(TrainSettings):
    pet_length: PositiveInt = 10
    prompt_layers: Layers = [0, 1, 2, 3, 4]
    ema_decay: float = Field(default=0.9999, ge=0, le=1)
    num_freeze_epochs: NonNegativeInt = 3
    """The number of initial epochs that train only the head, at most `tuned_epoch` - 1."""

    @property
    def head_epochs(self) -> int:
        """The number of epochs that train only the head."""
        return min(self.num_freeze_epochs, self.tuned_epoch - 1)


class CalibratedPrefix(Tuner):
    """A prefix whose attention weights are renormalized, so it trains as fast as an adapter."""

    def __init__(self, width: int, length: int) -> None:
        super().__init__()
        self.prefix = nn.Parameter(0.01 * torch.rand(1, 2, length, width))
        self.scales = nn.Parameter(torch.ones(2, 1, 1))

    def qkv(self, h: Tensor, q: Tensor, k: Tensor, v: Tensor) -> QKV:
        return q, *prepend_prefix(self.scales * self.prefix, k, v)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        length = self.prefix.shape[2]
        token_output = super().attend(q, k, F.pad(v[:, :, length:], (0, 0, length, 0)))
        return token_output + super().attend(q, k[:, :, :length], v[:, :, :length])


class LAENet(Classifier[LinearHead]):
    """A classifier with prefixes in `tuners` and their moving average in `averaged`."""

    tuners: Tuners

    def __init__(self, vit: ViT, class_count: int, prefixes: Tuners) -> None:
        super().__init__(vit, LinearHead(vit.width, class_count), prefixes)
        self.averaged = deepcopy(prefixes).requires_grad_(False)


class Learner(GradientLearner):
    title = "LAE"
    has_static_step = True
    head_init_std = 0.001
    extendable = True
    settings: Settings
    _network: LAENet

    @classmethod
    def build_network(cls, settings: Settings) -> LAENet:
        vit = load_vit(settings)
        vit.validate_layers("prompt_layers", settings.prompt_layers)
        prefixes = {
            i: CalibratedPrefix(vit.width, settings.pet_length) for i in settings.prompt_layers
        }
        return LAENet(vit, settings.nb_classes, Tuners(prefixes))

    def begin_task(self) -> None:
        self._network.fc.open(self.new_classes)

    def train_task(self) -> None:
        settings = self.settings
        loader = self.task_loader()
        schedule = settings.schedule(self._cur_task)
        head_epochs = settings.head_epochs
        self.fit(
            self.compute_head_loss,
            loader,
            replace(schedule, rates=schedule.rates[:head_epochs]),
            self._network.fc,
        )
        self.fit(self.loss, loader, replace(schedule, rates=schedule.rates[head_epochs:]))

    def after_step(self) -> None:
        network = self._network
        update_average = get_ema_multi_avg_fn(self.settings.ema_decay)
        update_average([*network.averaged.parameters()], [*network.tuners.parameters()], None)

    def logits(self, batch: Batch) -> Tensor:
        """Return the maximum of the log-probabilities under the two sets of prefixes."""
        network = self._network
        vit = self._network.backbone
        x = vit.embed(batch.images)
        features = [
            vit.apply_final_norm(vit.walk(x, tuners)[:, 0])
            for tuners in (network.tuners, network.averaged)
        ]
        return network.fc(torch.stack(features))[..., : self._total_classes].log_softmax(2).amax(0)

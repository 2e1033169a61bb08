"""EASE: each task trains new adapters, and a class is scored in the subspaces of all tasks."""

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from backbone.adapter import create_adapters
from backbone.heads import compute_class_means
from backbone.vit_ease import EASENet
from backbone.vit_weights import load_vit
from utils.engine.learner import GradientLearner
from utils.engine.loader import Batch
from utils.engine.settings import Schedule, ScheduleSettings


class Settings(ScheduleSettings):
    init_epochs: PositiveInt = 20
    later_epochs: PositiveInt = 20
    later_lr: PositiveFloat | None = None
    """The learning rate after the first task. The default is `init_lr`."""
    ffn_num: PositiveInt = 64
    alpha: NonNegativeFloat = 0.1
    """The total weight of the other tasks' subspaces, relative to that of a class's own task."""

    def schedule(self, task: int) -> Schedule:
        if task == 0:
            return self.create_schedule(self.init_lr, self.init_epochs)
        return self.create_schedule(self.later_lr or self.init_lr, self.later_epochs)


class Learner(GradientLearner):
    title = "EASE"
    has_static_step = True
    learns_domains = False
    extendable = True
    logit_scale = 25.0
    settings: Settings
    _network: EASENet

    @classmethod
    def build_network(cls, settings: Settings) -> EASENet:
        vit = load_vit(settings)
        return EASENet(
            vit, create_adapters(vit, settings.ffn_num), settings.nb_classes, settings.alpha
        )

    def grow(self) -> None:
        vit = self._network.backbone
        task_adapters = self._network.adapters
        if self._cur_task:
            task_adapters.requires_grad_(False)
            task_adapters.append(create_adapters(vit, self.settings.ffn_num))

    def begin_task(self) -> None:
        self._network.add_classes(self.new_classes)
        self._network.fc.init_random_rows(self.new_classes)
        self._network.fc.scale.data.fill_(1)

    def end_task(self) -> None:
        network = self._network
        subspace_count = self._cur_task + 1
        means = compute_class_means(*self.task_features()).unflatten(1, (subspace_count, -1))
        network.prototypes[self.new_classes, :subspace_count] = means
        network.synthesize_old_prototypes(self._total_classes)

    def logits(self, batch: Batch) -> Tensor:
        return self._network(batch.images, batch.memo)["logits"]

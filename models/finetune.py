"""The lower bound: full fine-tuning on each task, with no protection against forgetting."""

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from backbone.heads import LinearHead
from backbone.vit_classifier import Classifier
from backbone.vit_weights import load_vit
from utils.engine.learner import GradientLearner
from utils.engine.settings import GradientSettings, LearnerSettings, OptimizerName, Schedule
from utils.engine.settings.schedule import list_step_rates


class Settings(GradientSettings):
    """PILOT's keys. Those with "init" apply to the first task, and the rest to later tasks."""

    optimizer: OptimizerName = "sgd"
    init_epoch: PositiveInt = 20
    init_weight_decay: NonNegativeFloat = 5e-4
    init_milestones: list[PositiveInt] = []
    init_lr_decay: PositiveFloat = 0.1
    epochs: PositiveInt = 20
    lrate: PositiveFloat = 0.001
    weight_decay: NonNegativeFloat = 2e-4
    milestones: list[PositiveInt] = []
    lrate_decay: PositiveFloat = 0.1

    def schedule(self, task: int) -> Schedule:
        if task == 0:
            learning_rates = list_step_rates(
                self.init_lr, self.init_epoch, self.init_milestones, self.init_lr_decay
            )
            return Schedule(self.optimizer, self.init_weight_decay, learning_rates)
        learning_rates = list_step_rates(self.lrate, self.epochs, self.milestones, self.lrate_decay)
        return Schedule(self.optimizer, self.weight_decay, learning_rates)


class FullFinetuneMixin:
    """Builds a ViT with a linear head, in which every parameter is trainable."""

    @classmethod
    def build_network(cls, settings: LearnerSettings) -> Classifier[LinearHead]:
        vit = load_vit(settings, frozen=False)
        return Classifier(vit, LinearHead(vit.width, settings.nb_classes))


class Learner(FullFinetuneMixin, GradientLearner):
    title = "Finetune"
    has_static_step = True
    runs_online = extendable = True
    settings: Settings
    _network: Classifier[LinearHead]

    def begin_task(self) -> None:
        self._network.fc.open(self.new_classes)

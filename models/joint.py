"""The upper bound: full fine-tuning on all classes at once.

It trains during the first task, and is then evaluated on the seen classes like any learner. It
therefore fits any comparison, and its Last-Acc does not depend on the partition into tasks.
"""

import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor

from backbone.heads import LinearHead
from backbone.vit_classifier import Classifier
from models.finetune import FullFinetuneMixin
from utils.engine.learner import GradientLearner
from utils.engine.loader import Batch
from utils.engine.settings import OptimizerName, TrainSettings


class Settings(TrainSettings):
    optimizer: OptimizerName = "sgd"
    weight_decay: NonNegativeFloat = 5e-4


class Learner(FullFinetuneMixin, GradientLearner):
    title = "Joint training"
    has_static_step = True
    keeps_features = True
    masks_logits = False
    settings: Settings
    _network: Classifier[LinearHead]

    def train_task(self) -> None:
        if self._cur_task == 0:
            all_samples = self.get_class_samples(slice(0, self.settings.nb_classes))
            self.fit(self.loss, self.task_loader(all_samples))

    def loss(self, batch: Batch) -> Tensor:
        return F.cross_entropy(self._network(batch.images)["logits"], batch.labels)

    def logits(self, batch: Batch) -> Tensor:
        return self._network.fc(self.frozen_features(batch))

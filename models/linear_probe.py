"""Linear probing: only the head is trained, on the frozen ViT and under the logit mask."""

from torch import Tensor

from backbone.heads import LinearHead
from backbone.vit_classifier import Classifier
from backbone.vit_weights import load_vit
from utils.engine.learner import GradientLearner
from utils.engine.loader import Batch
from utils.engine.settings import TrainSettings


class Learner(GradientLearner):
    title = "Linear probing"
    has_static_step = True
    runs_online = extendable = keeps_features = True
    settings: TrainSettings
    _network: Classifier[LinearHead]

    @classmethod
    def build_network(cls, settings: TrainSettings) -> Classifier[LinearHead]:
        vit = load_vit(settings)
        return Classifier(vit, LinearHead(vit.width, settings.nb_classes))

    def begin_task(self) -> None:
        self._network.fc.open(self.new_classes)

    def logits(self, batch: Batch) -> Tensor:
        return self._network.fc(self.frozen_features(batch))

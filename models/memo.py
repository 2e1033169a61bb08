"""MEMO: DER in which the branches share all blocks but the last."""

from backbone.vit_branches import SharedTrunkNet
from backbone.vit_weights import load_vit
from models import der


class Learner(der.Learner):
    title = "MEMO"
    has_static_step = True

    @classmethod
    def build_network(cls, settings: der.Settings) -> SharedTrunkNet:
        return SharedTrunkNet(load_vit(settings, frozen=False), settings.nb_classes)

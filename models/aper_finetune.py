"""APER with full fine-tuning of a copy of the ViT."""

from backbone.vit_aper import APERNet
from backbone.vit_weights import load_vit
from models._first_task import FirstTaskSettings
from models.aper_adapter import APER


class Learner(APER):
    title = "APER (finetune)"
    has_static_step = True
    pilot_suffix = ""

    @classmethod
    def build_network(cls, settings: FirstTaskSettings) -> APERNet:
        return APERNet(
            load_vit(settings, frozen=False), settings.nb_classes, None, load_vit(settings)
        )

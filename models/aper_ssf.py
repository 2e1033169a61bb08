"""APER with SSF (Lian et al., NeurIPS 2022), which scales and shifts the ViT's activations."""

from timm.layers import Mlp

from backbone.vit_aper import SSFNet
from backbone.vit_weights import load_vit
from models._first_task import FirstTaskSettings
from models.aper_adapter import APER
from utils.system.errors import UserError


class Learner(APER):
    title = "APER (SSF)"
    has_static_step = True
    pilot_suffix = "_ssf"

    @classmethod
    def build_network(cls, settings: FirstTaskSettings) -> SSFNet:
        vit = load_vit(settings)
        if not isinstance(vit.blocks[0].mlp, Mlp):
            raise UserError(
                f'"backbone_type": {vit.name} has a gated MLP, and SSF requires an ungated MLP'
            )
        return SSFNet(vit, settings.nb_classes)

"""APER with VPT (Jia et al., ECCV 2022): prompt tokens at the first block or at every block."""

from typing import Literal

from pydantic import PositiveInt

from backbone.tuners import Tuners
from backbone.vit_aper import APERNet, PromptTokens
from backbone.vit_weights import load_vit
from models._first_task import FirstTaskSettings
from models.aper_adapter import APER


class Settings(FirstTaskSettings):
    vpt_type: Literal["shallow", "deep"] = "deep"
    prompt_token_num: PositiveInt = 5


class Learner(APER):
    title = "APER (VPT)"
    has_static_step = True
    pilot_suffix = "_vpt"
    settings: Settings

    @classmethod
    def build_network(cls, settings: Settings) -> APERNet:
        vit = load_vit(settings)
        block_indices = range(len(vit.blocks) if settings.vpt_type == "deep" else 1)
        prompts = Tuners({i: PromptTokens(vit, settings.prompt_token_num) for i in block_indices})
        return APERNet(vit, settings.nb_classes, prompts)

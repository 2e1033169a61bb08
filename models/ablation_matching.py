"""Table 6, semantic matching only: I-Prompt's matching weights a prefix, and CLS is the feature."""

from typing import Literal

from backbone.vit_ablation import MatchingNet
from models import iprompt


class Settings(iprompt.Settings):
    token_importance: Literal[False] = False


class Learner(iprompt.Learner):
    title = "Semantic matching alone"
    has_static_step = True
    settings: Settings
    network_class = MatchingNet

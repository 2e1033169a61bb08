"""Table 6, token-level prompting only: the baseline's prompt is added to the image tokens."""

from typing import Literal

from backbone.vit_ablation import TokenLevelNet
from models import ablation_baseline


class Settings(ablation_baseline.Settings):
    use_g_prompt: Literal[False] = False


class Learner(ablation_baseline.Learner):
    title = "Token-level prompting alone"
    has_static_step = True
    settings: Settings
    network_class = TokenLevelNet

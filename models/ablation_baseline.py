"""The baseline of Table 6: DualPrompt without G-prompts, at the blocks that I-Prompt uses."""

from models import dualprompt
from utils.engine.settings import Layers


class Settings(dualprompt.Settings):
    use_g_prompt: bool = False
    e_prompt_layer_idx: Layers = [0, 1, 2, 3, 4]


class Learner(dualprompt.Learner):
    title = "Ablation baseline"
    has_static_step = True
    settings: Settings

"""Each of I-Prompt's two components in isolation, in our interpretation of the paper's Table 6."""

import torch
import torch.nn.functional as F
from torch import Tensor

from backbone.tuners import QKV, Tuner, prepend_prefix
from backbone.vit_dualprompt import DualPromptNet
from backbone.vit_iprompt import IPromptNet, PromptPool


class AdditivePrompt(Tuner):
    """Adds `prompt` [B, 2, L, D], summed over L, to the k and v of every image token."""

    def __init__(self, prompt: Tensor, num_prefix_tokens: int) -> None:
        super().__init__()
        self.prompt = prompt
        self.num_prefix_tokens = num_prefix_tokens

    def qkv(self, h: Tensor, q: Tensor, k: Tensor, v: Tensor) -> QKV:
        k_prompt, v_prompt = self.prompt.sum(2, keepdim=True).to(k.dtype).unbind(1)
        is_image = torch.arange(k.shape[1], device=k.device)[:, None] >= self.num_prefix_tokens
        return q, k + is_image * k_prompt, v + is_image * v_prompt


class TokenLevelNet(DualPromptNet):
    """The task-selected prompt is added to every image token's k and v."""

    def sample_initial_expert(self) -> Tensor:
        """Return unit-norm prompts like I-Prompt's. DualPrompt's would dominate the tokens."""
        expert = super().sample_initial_expert()
        return F.normalize(expert.flatten(1)).view_as(expert)

    def encode_with_experts(self, x: Tensor, experts: Tensor) -> Tensor:
        vit = self.backbone
        prompts = zip(self.expert_layers, experts.unbind(), strict=True)
        tuners = {i: AdditivePrompt(prompt, vit.num_prefix_tokens) for i, prompt in prompts}
        return vit.apply_final_norm(vit.walk(x, tuners)[:, 0])


class PrefixPool(PromptPool):
    """Combines the pool into one prefix, weighted by the image tokens' mean cosines."""

    def apply_prompts(self, cosines: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        prompts = self.prompts()
        prefix = torch.einsum("bm,m...->b...", cosines.to(prompts.dtype).mean(1), prompts)
        return prepend_prefix(prefix, k, v)


class MatchingNet(IPromptNet):
    """I-Prompt's network, with a prefix instead of token-level prompts."""

    pool_class = PrefixPool

"""MVP (Moon et al., ICCV 2023): each slot of the pool has a key, a prompt and a logit mask.

Shapes: B images, D the width, M slots, L tokens in a prompt, C classes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from backbone.heads import LinearHead
from backbone.network import HeadNetwork
from backbone.vit import ViT
from backbone.vit_dualprompt import PrefixSpec


class MVPNet(HeadNetwork[LinearHead]):
    counts: Tensor
    """The number of times that training has selected each slot."""

    def __init__(
        self, vit: ViT, class_count: int, size: int, general: PrefixSpec, expert: PrefixSpec
    ) -> None:
        super().__init__()
        self.backbone = vit
        self.general_layers = general.layers
        self.expert_layers = expert.layers
        initial_prompts = torch.randn(len(general.layers), 1, general.length, vit.width)
        self.general = nn.Parameter(initial_prompts, requires_grad=bool(general.layers))
        self.experts = nn.Parameter(torch.randn(len(expert.layers), size, expert.length, vit.width))
        self.keys = nn.Parameter(torch.randn(size, vit.width))
        self.masks = nn.Parameter(torch.full((size, class_count), -1.0))
        self.register_buffer("counts", torch.zeros(size))
        self.fc = LinearHead(vit.width, class_count)

    def project_prompts(self, layer: int, prompts: Tensor) -> Tensor:
        """Return the prefixes [M, 2, L, D] that are equivalent to `prompts` [M, L, D] at `layer`.

        Tokens that are dropped after one block act only through their keys and values, so the pool
        is projected once and no extra tokens pass through the MLP.
        """
        block = self.backbone.blocks[layer]
        _, k, v = block.attn.qkv(block.norm1(prompts.to(self.backbone.dtype))).chunk(3, dim=-1)
        return torch.stack([k, v], dim=1)

    def forward(self, images: Tensor, query: Tensor | None = None) -> dict[str, Tensor]:
        vit = self.backbone
        x = vit.embed(images)
        if query is None:  # CLS before the last block
            query = vit.walk(x, depth=len(vit.blocks) - 1)[:, 0].float()
        distances = 1 - F.normalize(query) @ F.normalize(self.keys).T  # [B, M]
        selected_slots = (distances * (1 + self.counts)).argmin(1, keepdim=True)
        slots = torch.arange(len(self.keys), device=x.device)
        selection = (slots == selected_slots).float()  # [B, M]

        prefixes = {
            layer: self.project_prompts(layer, prompts)
            for layer, prompts in zip(self.general_layers, self.general.unbind(), strict=True)
        }
        for layer, prompts in zip(self.expert_layers, self.experts.unbind(), strict=True):
            pool = self.project_prompts(layer, prompts)
            prefixes[layer] = torch.einsum("bm,m...->b...", selection.to(pool.dtype), pool)
        features = vit.encode(x, prefixes)[:, 0]
        mask = 2 * (selection @ self.masks).sigmoid()  # [B, C]
        return {
            "logits": self.fc(features) * mask,
            "features": features,
            "query": query,
            "mask": mask,
            "selection": selection,
            "distances": distances,
        }

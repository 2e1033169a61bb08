"""L2P (Wang et al., CVPR 2022): the prompts with the nearest keys are prepended to the input.

Shapes: B images, D the width, M prompts in the pool, each of L tokens, K of them selected.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from backbone.query_net import QueryNet, sample_uniform
from backbone.vit import ViT


class L2PNet(QueryNet):
    def __init__(
        self,
        vit: ViT,
        class_count: int,
        size: int,
        length: int,
        top_k: int,
        is_batchwise: bool,
        pull_weight: float,
        batch_mean: Callable[[Tensor], Tensor],
    ) -> None:
        """`batch_mean` averages over the global batch, which may span several processes."""
        super().__init__(vit, class_count)
        self.batch_mean = batch_mean
        self.top_k = top_k
        self.vote = is_batchwise
        self.pull = pull_weight
        self.prompts = nn.Parameter(sample_uniform(size, length, vit.width))
        self.keys = nn.Parameter(sample_uniform(size, vit.width))

    def select_prompts(self, cosines: Tensor) -> Tensor:
        """Return prompt indices [B, K] for `cosines` [B, M]. Batchwise voting is training-only."""
        indices = cosines.topk(self.top_k).indices
        if not (self.training and self.vote):
            return indices
        votes = self.batch_mean(torch.zeros_like(cosines).scatter(1, indices, 1.0))
        vote_ranks = (votes[:, None] > votes).sum(1)
        tie_break = self.batch_mean(cosines) / 4
        return (vote_ranks + tie_break).topk(self.top_k).indices.expand_as(indices)

    def forward_with_prompts(self, x: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
        vit = self.backbone
        cosines = F.normalize(query) @ F.normalize(self.keys).T
        indices = self.select_prompts(cosines.detach())
        # A matrix product replaces indexing, whose gradient is nondeterministic.
        slots = torch.arange(len(self.keys), device=indices.device)
        selection = (indices[..., None] == slots).to(query.dtype)
        prompts = (
            torch.einsum("bkm,mld->bkld", selection, self.prompts).flatten(1, 2) + vit.cls_position
        )
        x = torch.cat([prompts.to(x.dtype), x], dim=1)  # attention is permutation-equivariant
        features = vit.encode(x, keep=slice(0, prompts.shape[1])).mean(1)
        return features, -self.pull * cosines.gather(1, indices).sum(1).mean()

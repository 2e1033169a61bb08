"""DualPrompt (Wang et al., ECCV 2022): a general prefix, and an expert prefix for each task.

Shapes: B images, D the width, M slots, L tokens in a prefix; a 2 stands for key and value.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from backbone.block import ALL
from backbone.query_net import QueryNet, sample_uniform
from backbone.task_rows import TaskRows
from backbone.vit import ViT


@dataclass(frozen=True)
class PrefixSpec:
    """The block indices and the token count of one kind of prefix."""

    layers: Sequence[int]
    length: int

    def get_shape(self, width: int) -> tuple[int, ...]:
        """Return the shape [blocks, 2, L, D] of the prefixes for a ViT of `width`."""
        return len(self.layers), 2, self.length, width


class DualPromptNet(QueryNet):
    slot: Tensor
    """The slot index of the current task."""

    def __init__(
        self,
        vit: ViT,
        class_count: int,
        size: int,
        general: PrefixSpec,
        expert: PrefixSpec,
        pull_weight: float,
        has_task_labels: bool,
    ) -> None:
        super().__init__(vit, class_count)
        self.general_layers = general.layers
        self.expert_layers = expert.layers
        self.pull = pull_weight
        self.knows_task = has_task_labels
        self.general = (
            nn.Parameter(sample_uniform(*general.get_shape(vit.width))) if general.layers else None
        )
        self.experts = TaskRows(size, *expert.get_shape(vit.width))
        self.keys = TaskRows(size, vit.width)
        self.register_buffer("slot", torch.tensor(0))

    def init_task_rows(self, slot: int, classes: slice) -> None:
        """Make `slot` and the head's `classes` trainable. The expert copies the previous slot's."""
        rows = slice(slot, slot + 1)
        experts = self.experts().detach()
        self.experts.open(rows, experts[slot - 1] if slot else self.sample_initial_expert())
        self.keys.open(rows, sample_uniform(self.backbone.width))
        self.slot.fill_(slot)
        self.fc.open(classes)

    def init_all_slots(self) -> None:
        """Initialize all slots and make them trainable, for streams without task boundaries."""
        keys = sample_uniform(*self.keys.weight.shape)
        self.keys.open(ALL, keys)
        self.experts.open(ALL, torch.stack([self.sample_initial_expert() for _ in keys]))
        self.slot.fill_(len(keys) - 1)

    def sample_initial_expert(self) -> Tensor:
        """Return random initial values for one expert."""
        return sample_uniform(*self.experts.weight.shape[1:])

    def forward_with_prompts(self, x: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
        cosines = F.normalize(query) @ F.normalize(self.keys()).T  # [B, M]
        slots = torch.arange(cosines.shape[1], device=x.device)
        # Without a task label, select the nearest trained key.
        nearest = cosines.masked_fill(slots > self.slot, -torch.inf).argmax(1, keepdim=True)
        selected_slots = self.slot.view(1, 1) if self.training and self.knows_task else nearest
        selection = (slots == selected_slots).to(query.dtype)
        experts = torch.einsum("bm,me...->eb...", selection, self.experts())  # [blocks, B, 2, L, D]
        features = self.encode_with_experts(x, experts)
        return features, -self.pull * (selection * cosines).sum(1).mean()

    def encode_with_experts(self, x: Tensor, experts: Tensor) -> Tensor:
        """Return the CLS feature of tokens `x`, with `experts` and the general prefixes applied."""
        prefixes = dict(zip(self.expert_layers, experts.unbind(), strict=True))
        if self.general is not None:
            prefixes.update(zip(self.general_layers, self.general[:, None].unbind(), strict=True))
        return self.backbone.encode(x, prefixes)[:, 0]

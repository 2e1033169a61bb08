"""Maps PILOT's trained tensors, or their gradients, to the parameters of our networks."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

ADAPTER = r"(?:backbone\.blocks\.(\d+)\.adaptmlp|backbone\.cur_adapter\.(\d+))\.(down|up)_proj"
SSF_SITES = {"_1": "norm1", "_2": "norm2", "attn._2": "proj", "mlp._1": "fc1", "mlp._2": "fc2"}
CODA_PARTS = {"p": "prompts", "k": "keys", "a": "attention"}
RENAMES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (r"^backbones\.\d+\.|^TaskAgnosticExtractor\.", "backbone."),
    (r"^AdaptiveExtractors\.\d+\.last_block", "backbone.blocks.LAST"),
    (r"^AdaptiveExtractors\.\d+\.norm", "backbone.norm"),
    (r"^backbone\.(cls_token|pos_embed|patch_embed\.proj)", r"backbone.stem.\1"),
    (ADAPTER, r"TUNERS.\1\2.\3"),
    (r"^(backbone\.head|proxy_fc|fc\.heads\.\d+\.0)\.", "fc."),
    (r"^(aux_fc|fe_fc)\.", "auxiliary."),
    (r"^(fc|auxiliary)\.(weight|bias)$", r"\1.\2.weight"),
    (r"^fc\.sigma", "fc.scale"),
    (r"^backbone\.patch_embed\.ssf_(scale|shift)_1", r"patches.\1"),
    (r"^backbone\.ssf_(scale|shift)_1", r"norm.\1"),
    (
        r"^backbone\.blocks\.(\d+)\.(\w+\.|)ssf_(scale|shift)(_\d)",
        lambda m: f"tuners.{m[1]}.{SSF_SITES.get(m[2] + m[4], 'QKV')}.{m[3]}",
    ),
    (r"^backbone\.prompt\.prompt$", "prompts"),
    (r"^backbone\.prompt\.prompt_key", "keys"),
    (r"^backbone\.g_prompt", "general"),
    (r"^backbone\.e_prompt\.prompt_key", "keys.weight"),
    (r"^prompt\.e_(.)_(\d)", lambda m: f"pools.{m[2]}.{CODA_PARTS[m[1]]}.weight"),
    (r"^pets\.", "tuners."),
    (r"^pets_emas\.", "averaged."),
]
MappedTensors = Iterator[tuple[nn.Parameter, Any, Tensor]]
"""One of our parameters, an index into it, and PILOT's values for that index."""


def map_tensors(
    pilot_tensors: Mapping[str, Tensor], network: Any, new_classes: slice
) -> MappedTensors:
    """Yield the destination in `network` of each of `pilot_tensors` that has one."""
    parameters = dict(network.named_parameters())
    adapter_names = [name for name in parameters if name.endswith(".0.down.weight")] or [""]
    for pilot_name, tensor in pilot_tensors.items():
        for name, index, values in _split_tensor(pilot_name, tensor, new_classes):
            name = name.replace("LAST", str(len(network.backbone.blocks) - 1))
            name = name.replace("TUNERS", adapter_names[-1].removesuffix(".0.down.weight"))
            if name not in parameters:  # FOSTER's teacher and RanPAC store these outside `fc`
                name = name.removeprefix("fc.").removesuffix(".weight")
            if name not in parameters:
                continue
            shape = parameters[name][index].shape
            if values.numel() == shape.numel():
                values = values.reshape(shape)
            elif index == ():  # PILOT's head has rows only for the classes so far
                index = tuple(map(slice, values.shape))
            yield parameters[name], index, values


def _split_tensor(
    pilot_name: str, tensor: Tensor, new_classes: slice
) -> Iterator[tuple[str, Any, Tensor]]:
    """Yield our parameter's name, an index into it, and the values, for each part of `tensor`."""
    name = pilot_name
    for pattern, replacement in RENAMES:
        name = re.sub(pattern, replacement, name)
    if head := re.match(r"fc\.heads\.(\d+)", pilot_name):
        first_row = int(head[1]) * len(tensor)
        yield name, slice(first_row, first_row + len(tensor)), tensor
    elif pilot_name == "proxy_fc.weight":
        yield name, new_classes, tensor
    elif "QKV" in name:
        for letter, chunk in zip("qkv", tensor.chunk(3), strict=True):
            yield name.replace("QKV", letter), (), chunk
    elif pilot_name.endswith("Prompt_Tokens"):
        for block_index, prompt in enumerate(tensor):
            yield f"tuners.{block_index}.prompt", (), prompt
    elif prefix := re.fullmatch(r"(\w+\.\d+)\.(key|val)\.(tokens|scaler\.scale)", name):
        key_value_index = int(prefix[2] == "val")
        if prefix[3] == "tokens":
            yield f"{prefix[1]}.prefix", (0, key_value_index), tensor
        else:
            yield f"{prefix[1]}.scales", key_value_index, tensor
    elif pilot_name == "backbone.e_prompt.prompt":
        yield "experts.weight", (), torch.movedim(tensor, 2, 0)
    else:
        yield name, (), tensor

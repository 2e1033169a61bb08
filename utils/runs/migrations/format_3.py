"""Converts a state of format 1 or 2 to format 3."""

import re
from typing import Any

import torch

from utils.engine.checkpoint.serialization import (
    LAYOUT_KEY,
    State,
    encode_layout,
)
from utils.engine.checkpoint.state import INCLUDES_BACKBONE_KEY, LEARNER_KEY
from utils.engine.training.online import OPTIMIZER_PREFIX

STATISTICS_PREFIX = f"{LEARNER_KEY}.statistics."
BLOCK_RENAMES = {
    "qkv.norm": "norm1",
    "qkv.linear": "attn.qkv",
    "attend.proj": "attn.proj",
    "attend.q_norm": "attn.q_norm",
    "attend.k_norm": "attn.k_norm",
    "attend.out_norm": "attn.norm",
    "attend": "",
}
"""Old and new names of a block's submodules. Format 2 split each block into two modules."""


def migrate_to_format_3(
    state: State, model_name: str, class_count: int, images_per_class: float
) -> State:
    """Return `state` with format 3's keys and layout.

    Formats 1 and 2 stored no image count per class, so each class gets `images_per_class`.
    """
    if LAYOUT_KEY in state:
        return state
    state = {_rename_block_key(key): value for key, value in state.items()}
    statistics: State = {}

    def create_counts(
        row_count: int, image_count: float = class_count * images_per_class
    ) -> torch.Tensor:
        return (torch.arange(row_count) < class_count).double() * image_count / class_count

    if "gaussian.means" in state:
        if "gaussian.count" not in state:
            state |= _migrate_gaussian_to_format_2(state, class_count * images_per_class)
        statistics = {name: state.pop(f"gaussian.{name}") for name in ("means", "axes")}
        statistics["packed"] = state.pop("gaussian.scatter")
        statistics["counts"] = create_counts(
            len(statistics["means"]), float(state.pop("gaussian.count"))
        )
        state["moments"] = _create_isotropic_moments(state, float(statistics["counts"].sum()))
        state[f"{LEARNER_KEY}.doubts"] = torch.zeros(len(statistics["means"]))
    elif {"ridge", "sums.G", "sums.Q"} <= state.keys():
        gram = state.pop("sums.G")
        sums = state.pop("sums.Q").T
        means = sums / images_per_class
        statistics = {
            "counts": create_counts(len(sums)),
            "means": means,
            "packed": gram - means.T @ sums,
        }
    elif model_name == "simplecil":
        means = state["fc.weight.weight"]
        statistics = {"counts": create_counts(len(means)), "means": means}
    if statistics:
        means = statistics["means"]
        statistics["counts"] = statistics["counts"].to(means.dtype)
        statistics.setdefault("axes", means.new_zeros(len(means), 0, means.shape[1]))
        statistics.setdefault("packed", means.new_zeros(0, means.shape[1]))
    sums_names = [key.removeprefix("sums.") for key in state if key.startswith("sums.")]
    layout: dict[str, list[Any]] = {f"{LEARNER_KEY}.sums": ["dict", sums_names]}
    if any(key.startswith("backbone.") for key in state):
        layout[INCLUDES_BACKBONE_KEY] = ["value", True]
    for old, new in {"sums.": f"{LEARNER_KEY}.sums.", "optimizer.": OPTIMIZER_PREFIX}.items():
        state = {re.sub(f"^{re.escape(old)}", new, key): value for key, value in state.items()}
    state |= {STATISTICS_PREFIX + name: value for name, value in statistics.items()}
    return state | {LAYOUT_KEY: encode_layout(layout)}


def _rename_block_key(key: str) -> str:
    for old, new in BLOCK_RENAMES.items():
        key = re.sub(rf"(blocks\.\d+\.){old}\.", rf"\g<1>{new}{'.' * bool(new)}", key)
    return key


def _create_isotropic_moments(state: State, image_count: float) -> torch.Tensor:
    """Return isotropic second moments for the keys, which formats 1 and 2 did not store."""
    widths = [value.shape[1] for key, value in state.items() if key.endswith(".keys.weight")]
    return torch.stack([image_count / width * torch.eye(width) for width in widths])


def _migrate_gaussian_to_format_2(state: State, image_count: float) -> State:
    """Return format 2's head tensors. Format 1's logits were smaller by a factor `image_count`."""
    class_count, feature_count = state["gaussian.means"].shape
    return {
        "gaussian.count": torch.tensor(image_count),
        "gaussian.weight": image_count * state["gaussian.weight"],
        "gaussian.bias": image_count * state["gaussian.bias"],
        "gaussian.axes": torch.zeros(class_count, 0, feature_count),
        "gaussian.curvature": torch.zeros(class_count, 0, feature_count),
        "gaussian.offset": torch.zeros(class_count, 0),
    }

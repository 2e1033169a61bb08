"""Loads a timm ViT's weights from a training script's checkpoint, without executing its code."""

import pickle
from argparse import Namespace
from pathlib import Path, PosixPath
from typing import Any

import numpy as np
import torch
from safetensors.torch import load
from timm.models import vision_transformer

WRAPPER_KEYS = ("model", "state_dict", "model_state_dict", "teacher")
PATCH_EMBEDDING_KEY = "patch_embed.proj.weight"
HEAD_PREFIXES = ("head", "pre_logits", "fc.", "classifier.", "decoder_")
NUMPY_SCALAR = np.float64().__reduce__()[0]
SAFE_GLOBALS: list[Any] = [
    Namespace,
    PosixPath,
    np.dtype,
    *(type(np.dtype(type_code)) for type_code in ("f2", "f4", "f8", "i4", "i8", "?")),
    *((NUMPY_SCALAR, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
]
"""The types that scripts save with the weights: arguments, and metrics from NumPy 1 or 2."""


def load_weights(model: Any, path: Path) -> None:
    """Load the .npz, .safetensors or PyTorch file at `path` into `model`, without its head."""
    if path.suffix == ".npz":
        model.load_pretrained(str(path))
        return
    state = load(path.read_bytes()) if path.suffix == ".safetensors" else _load_pickle(path)
    # This renames other libraries' keys, and resizes the position and patch embeddings.
    state = vision_transformer.checkpoint_filter_fn(_extract_vit_state(state), model)
    model.load_state_dict({k: v for k, v in state.items() if not k.startswith(HEAD_PREFIXES)})


def _load_pickle(path: Path) -> Any:
    """Return the contents of the PyTorch file at `path`, allowing only safe types."""
    try:
        with torch.serialization.safe_globals(SAFE_GLOBALS):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:  # torch's message recommends unsafe loading
        raise ValueError(
            "it is not a file of tensors and plain values; save only the model's state_dict()"
        ) from error


def _extract_vit_state(state: Any) -> dict[str, Any]:
    """Return the ViT's entries of `state`, without enclosing dicts and without their key prefix."""
    if not isinstance(state, dict):
        raise ValueError(f"it contains a {type(state).__name__}, not a state_dict()")
    for wrapper_key in WRAPPER_KEYS:
        if isinstance(state.get(wrapper_key), dict):
            return _extract_vit_state(state[wrapper_key])
    state = {key.replace("_orig_mod.", ""): value for key, value in state.items()}
    prefixes = [
        key.removesuffix(PATCH_EMBEDDING_KEY) for key in state if key.endswith(PATCH_EMBEDDING_KEY)
    ]
    if len(prefixes) > 1:
        raise ValueError(f"it contains several ViTs, with prefixes {prefixes}; save only one")
    prefix = prefixes[0] if prefixes else ""
    return {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}

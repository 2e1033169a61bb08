"""Builds the ViT that `backbone_type` names, with exactly those weights."""

from pathlib import Path
from typing import Any

import timm
import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache

from backbone.timm_models import (
    TIMM_HAS_TAGS,
    BackboneSettings,
    create_timm_model,
    get_default_image_size,
    resolve_timm_name,
    validate_architecture,
)
from backbone.vit import ViT
from backbone.vit_files import load_weights
from utils.system.errors import UserError

HUB_FILE_NAMES = ("model.safetensors", "open_clip_model.safetensors")


def load_vit(settings: BackboneSettings, frozen: bool = True) -> ViT:
    """Return the ViT of `settings`. Its weights are trainable unless `frozen`."""
    name = resolve_timm_name(settings.backbone_type)
    weights_file = settings.backbone_weights
    if weights_file and not Path(weights_file).expanduser().is_file():
        raise UserError(f'"backbone_weights": there is no file {weights_file}')
    img_size = settings.img_size or get_default_image_size(name)
    # Random weights must not depend on the seed, because checkpoints omit a frozen ViT.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        if not settings.pretrained:
            model = create_timm_model(name, img_size, pretrained=False)
        elif weights_file:
            model = _load_from_file(name, img_size, weights_file)
        else:
            model = _load_from_hub(name, img_size)
    validate_architecture(model, name, settings.img_size)
    return ViT(model, name, settings.get_compute_dtype(), frozen)


def _load_from_hub(name: str, img_size: int | None) -> Any:
    """Return timm's model `name`. Weights in the Hugging Face cache load without a request."""
    try:
        file = _find_cached_weights(name)
        if not TIMM_HAS_TAGS:
            file = file or hf_hub_download(f"timm/{name}", HUB_FILE_NAMES[0])
            return _load_from_file(name, img_size, file)
        source = {"file": file, "custom_load": False} if file else None
        return create_timm_model(name, img_size, pretrained=True, pretrained_cfg_overlay=source)
    except Exception as error:  # timm, the hub client and its HTTP library share no base class
        raise UserError(
            f"could not get the weights of {name} ({str(error).splitlines()[0]}); save "
            f'model.safetensors from huggingface.co/timm/{name} and name it in "backbone_weights"'
        ) from error


def _find_cached_weights(name: str) -> str | None:
    config = timm.models.get_pretrained_cfg(name) if TIMM_HAS_TAGS else None
    repository = config.hf_hub_id if config and config.hf_hub_id else f"timm/{name}"
    files = (try_to_load_from_cache(repository, file_name) for file_name in HUB_FILE_NAMES)
    return next((file for file in files if isinstance(file, str)), None)


def _load_from_file(name: str, img_size: int | None, file: str) -> Any:
    model = create_timm_model(name, img_size, pretrained=False)
    try:
        load_weights(model, Path(file).expanduser())
    except Exception as error:  # each file format has its own exception types
        reason = " ".join(str(error).split())[:200]
        raise UserError(f'"backbone_weights": {file} does not hold a {name} ({reason})') from error
    return model

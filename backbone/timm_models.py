"""Resolves `backbone_type` to a timm model, and validates that the model is a plain ViT."""

import re
from typing import Any, Protocol

import timm
import torch
from timm.models import vision_transformer

from utils.system.errors import UserError, format_suggestion

PILOT_NAME = re.compile(
    r"(vit_base_patch16_224|pretrained_vit_b16_224)(?P<in21k>_in21k)?"
    r"(?P<tuner>_l2p|_dualprompt|_coda_prompt|_adapter|_ssf|_vpt|_ease|_mos|_lae|_memo)?"
)
NOT_PLAIN_MESSAGE = '"backbone_type": {} is not a plain ViT: {}'
POOLING_NAMES = {"avg": "average", "map": "attention"}
DEFAULT_IMAGE_SIZE = 224
# The plugin runs with PILOT's timm 0.6, which has no weight tags.
TIMM_HAS_TAGS = not timm.__version__.startswith("0.6.")


class BackboneSettings(Protocol):
    """The part of a learner's settings that selects the ViT."""

    @property
    def backbone_type(self) -> str: ...

    @property
    def backbone_weights(self) -> str | None: ...

    @property
    def pretrained(self) -> bool: ...

    @property
    def img_size(self) -> int | None: ...

    def get_compute_dtype(self) -> torch.dtype: ...


def resolve_timm_name(backbone_type: str) -> str:
    """Return `backbone_type` as `architecture.tag`.

    PILOT's names resolve to the weights that PILOT loads, which are no longer timm's defaults.
    """
    if match := PILOT_NAME.fullmatch(backbone_type):
        return "vit_base_patch16_224.augreg_in21k" + ("" if match["in21k"] else "_ft_in1k")
    architecture, _, tag = backbone_type.partition(".")
    if not timm.is_model(architecture):
        suggestion = format_suggestion(architecture, timm.list_models("*it*"))
        raise UserError(f'"backbone_type": timm has no model "{architecture}"{suggestion}')
    if not timm.models.is_model_in_modules(architecture, ["vision_transformer", "deit"]):
        reason = "timm builds it as another kind of model"
        raise UserError(NOT_PLAIN_MESSAGE.format(architecture, reason))
    if not TIMM_HAS_TAGS:
        return backbone_type
    tagged_names = timm.list_models(architecture + ".*", include_tags=True)
    if tag and backbone_type not in tagged_names:
        suggestion = format_suggestion(backbone_type, tagged_names)
        raise UserError(f'"backbone_type": timm has no weights "{backbone_type}"{suggestion}')
    config = timm.models.get_pretrained_cfg(backbone_type)
    return f"{architecture}.{config.tag}" if config and config.tag else architecture


def validate_new_backbone(settings: BackboneSettings) -> None:
    """Raise `UserError` unless timm has weights for the ViT and its features are the class token.

    `load_vit` omits this check, so that a stored run on another kind of ViT still loads.
    """
    name = resolve_timm_name(settings.backbone_type)
    with torch.device("meta"):
        model = create_timm_model(name, None, pretrained=False)
    if model.global_pool != "token":
        pooling = POOLING_NAMES.get(model.global_pool, model.global_pool)
        reason = f"its features come from {pooling} pooling, and every method reads the class token"
        raise UserError(NOT_PLAIN_MESSAGE.format(name, reason))
    if hasattr(model, "dist_token"):
        reason = "its features mix in a distillation token, and every method reads the class token"
        raise UserError(NOT_PLAIN_MESSAGE.format(name, reason))
    validate_architecture(model, name, settings.img_size)
    needs_download = settings.pretrained and not settings.backbone_weights
    if needs_download and not timm.is_model_pretrained(name):
        raise UserError(
            f'"backbone_type": timm has no weights for {name}; name a file in "backbone_weights"'
        )


def get_default_image_size(name: str) -> int | None:
    """Return 224 if the weights `name` end with a high-resolution training phase, and else None.

    Such weights, like DINOv2's, have an input size of at least 448 that is not in their name.
    """
    config = timm.models.get_pretrained_cfg(name) if TIMM_HAS_TAGS else None
    size = config.input_size[-1] if config else 0
    is_high_resolution = size >= 2 * DEFAULT_IMAGE_SIZE and f"_{size}" not in name
    return DEFAULT_IMAGE_SIZE if is_high_resolution else None


def create_timm_model(name: str, img_size: int | None, pretrained: bool, **options: Any) -> Any:
    """Return timm's model `name` without a head. `options` are passed to `timm.create_model`."""
    if img_size:
        options["img_size"] = img_size
    name = name if TIMM_HAS_TAGS else name.partition(".")[0]
    return timm.create_model(name, pretrained=pretrained, num_classes=0, **options)


def validate_architecture(model: Any, name: str, img_size: int | None) -> None:
    """Raise `UserError` if `ViT` cannot run timm's `model` on images of `img_size` pixels."""
    if model.cls_token is None:
        raise UserError(NOT_PLAIN_MESSAGE.format(name, "it has no class token"))
    if not all(
        type(block) is vision_transformer.Block
        and type(block.attn) is vision_transformer.Attention
        and getattr(block.attn, "gate", None) is None
        for block in model.blocks
    ):
        reason = "its blocks are not plain attention, then an MLP"
        raise UserError(NOT_PLAIN_MESSAGE.format(name, reason))
    if all(isinstance(norm, torch.nn.Identity) for norm in (model.norm, model.fc_norm)):
        raise UserError(NOT_PLAIN_MESSAGE.format(name, "it has no final norm"))
    patch_size = model.patch_embed.patch_size[0]
    if img_size and img_size % patch_size:
        raise UserError(
            f'"img_size" should be a multiple of the patch size {patch_size}, got {img_size}'
        )

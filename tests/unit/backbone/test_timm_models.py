"""Tests for the resolution and validation of `backbone_type`."""

import re

import pytest
import timm
from model_helpers import mark_slow_except
from timm_helpers import assert_features_match_timm, create_settings, shrink_timm_models

from backbone.timm_models import resolve_timm_name, validate_new_backbone
from backbone.vit_weights import load_vit
from utils.system.errors import UserError

REJECTION_REASONS = {
    "_gap_|^aimv2|^beit3|^eva_|_rpn_|^test_vit[24]": "average pooling",
    "siglip|_map_|^test_vit3": "attention pooling",
    "distilled": "distillation token",
    "_18x2_|_xp_": "blocks are not plain",
    "radio|intern300m": "no final norm",
}
"""The expected error text for each pattern of model names."""
MODEL_NAMES = mark_slow_except(
    timm.list_models(module=["vision_transformer", "deit"]),
    "vit_base_patch16_224",
    "vit_base_patch32_clip_224",
    "vit_small_patch14_reg4_dinov2",
    "deit3_small_patch16_224",
    "deit_tiny_distilled_patch16_224",
    "vit_small_patch16_18x2_224",
    "test_vit2",
    "test_vit3",
)


@pytest.fixture(autouse=True)
def _small_timm_models(monkeypatch):
    shrink_timm_models(monkeypatch)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_backbone_matches_timm_features_or_is_rejected_with_reason(name):
    reasons = [reason for pattern, reason in REJECTION_REASONS.items() if re.search(pattern, name)]
    if reasons:
        with pytest.raises(UserError, match=f"{name}.* is not a plain ViT: .*{reasons[0]}"):
            validate_new_backbone(create_settings(name))
    else:
        validate_new_backbone(create_settings(name, pretrained=False))
        vit = load_vit(create_settings(name))
        assert_features_match_timm(vit, name, vit.img_size)


@pytest.mark.parametrize(
    ("name", "requested_size", "expected_size"),
    [
        ("vit_small_patch14_dinov2", None, 224),
        ("vit_small_patch14_dinov2", 518, 518),
        ("vit_small_patch14_reg4_dinov2.lvd142m", None, 224),
        ("vit_small_patch16_384", None, 384),
        ("vit_base_patch32_clip_448", None, 448),
        ("flexivit_small", None, 240),
    ],
)
def test_image_size_is_requested_size_or_model_default(name, requested_size, expected_size):
    assert load_vit(create_settings(name, img_size=requested_size)).img_size == expected_size


@pytest.mark.parametrize(
    ("name", "tag"),
    [
        ("vit_base_patch16_224", "augreg_in21k_ft_in1k"),
        ("pretrained_vit_b16_224", "augreg_in21k_ft_in1k"),
        ("vit_base_patch16_224_coda_prompt", "augreg_in21k_ft_in1k"),
        ("pretrained_vit_b16_224_in21k_adapter", "augreg_in21k"),
        ("vit_base_patch16_224.mae", "mae"),
    ],
)
def test_pilot_names_resolve_to_pilot_weights(name, tag):
    assert resolve_timm_name(name) == f"vit_base_patch16_224.{tag}"

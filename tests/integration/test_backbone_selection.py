"""Tests for the validation of `backbone_type` in new runs and in stored runs."""

import pytest
import torch
from helpers import results
from timm_helpers import create_settings, shrink_timm_models

from backbone import vit_weights
from backbone.vit_weights import load_vit
from main import main
from utils.experiment import plan
from utils.runs.stored import StoredRun


@pytest.fixture(autouse=True)
def _small_timm_models(monkeypatch):
    shrink_timm_models(monkeypatch)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("deit_tiny_distilled_patch16_224", "distillation token"),
        ("vit_base_patch16_radio_v3", "no final norm"),
        ("vit_large_patch32_224.orig_in21k_x", "timm has no weights"),
        ("vit_giant_patch14_224", "timm has no weights for"),
    ],
)
def test_unsupported_backbone_is_rejected_before_weights_load(
    name, reason, config, run_failing_command, monkeypatch
):
    monkeypatch.setattr(vit_weights, "_load_from_hub", lambda *_: pytest.fail("loaded weights"))
    config_file = config(backbone_type=name, backbone_weights=None, img_size=224)
    error = run_failing_command("--config", config_file)
    assert name in error
    assert reason in error


@pytest.mark.parametrize(
    ("name", "img_size"),
    [
        pytest.param("vit_small_patch14_dinov2", 518, marks=pytest.mark.slow),
        pytest.param("deit_tiny_distilled_patch16_224", 224, marks=pytest.mark.slow),
        ("eva_large_patch14_196", 196),
    ],
)
def test_stored_run_keeps_its_backbone_and_image_size(name, img_size, config, monkeypatch):
    """The run is trained without the validation and the default size that new runs get."""
    overrides = {"backbone_type": name, "backbone_weights": None, "img_size": None, "init_cls": 6}
    with monkeypatch.context() as patch:
        patch.setattr(plan, "validate_new_backbone", lambda _settings: None)
        patch.setattr(vit_weights, "get_default_image_size", lambda _name: None)
        assert main(["--config", config(model_name="simplecil", **overrides)]) == 0
        expected_vit = load_vit(create_settings(name))
    ((directory, record),) = results().items()
    assert record["config"]["img_size"] is None
    assert record["protocol"]["img_size"] == img_size
    vit = StoredRun.find(directory).load_learner({})._network.backbone
    assert vit.img_size == img_size
    images = torch.randn(1, 3, img_size, img_size)
    torch.testing.assert_close(vit(images), expected_vit(images))

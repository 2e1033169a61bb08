"""Tests for `load_vit` with a local file and with the Hugging Face cache."""

import pytest
import torch
from data_helpers import run_file_server
from huggingface_hub import constants, hf_hub_url
from safetensors.torch import save_file
from timm_helpers import create_settings, create_timm_vit

from backbone.vit_weights import load_vit
from utils.system.errors import UserError


@pytest.fixture
def hub_server(tmp_path, monkeypatch):
    """Yield an empty loopback server that replaces the hub. The hub's cache is `tmp_path`."""
    with run_file_server(monkeypatch) as server:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
        assert hf_hub_url("timm/test_vit", "model.safetensors").startswith(server.url)
        yield server


def test_local_weights_load_at_any_image_size(tmp_path):
    model = create_timm_vit(img_size=160)
    path = str(tmp_path / "vit.safetensors")
    save_file(model.state_dict() | {"head.bias": torch.zeros(9)}, path)
    images = torch.randn(2, 3, 160, 160)
    vit = load_vit(create_settings("test_vit", backbone_weights=path))
    torch.testing.assert_close(vit(images), model(images), atol=1e-4, rtol=0)
    assert load_vit(create_settings("test_vit", backbone_weights=path, img_size=32)).grid == (2, 2)
    with pytest.raises(UserError, match="does not hold a vit_tiny"):
        load_vit(create_settings("vit_tiny_patch16_224", backbone_weights=path))


def test_cached_hub_weights_load_without_request_and_match_timm(hub_server, tmp_path):
    model = create_timm_vit(img_size=160)
    repository = tmp_path / "models--timm--test_vit.r160_in1k"
    commit_hash = "0" * 40
    snapshot = repository / "snapshots" / commit_hash
    snapshot.mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit_hash)
    head = {"head.weight": torch.zeros(1000, 64), "head.bias": torch.zeros(1000)}
    save_file(model.state_dict() | head, snapshot / "model.safetensors")

    vit = load_vit(create_settings("test_vit"))

    assert hub_server.requested_paths == []
    images = torch.randn(2, 3, 160, 160)
    torch.testing.assert_close(vit(images), model(images), atol=1e-4, rtol=0)


def test_uncached_hub_weights_are_requested_and_failure_names_setting(hub_server):
    with pytest.raises(UserError, match=r'test_vit\.r160_in1k .*"backbone_weights"'):
        load_vit(create_settings("test_vit"))
    assert "/timm/test_vit.r160_in1k/resolve/main/model.safetensors" in hub_server.requested_paths

"""Tests for loading `backbone_weights` from the checkpoint formats of training scripts."""

import re
from argparse import Namespace
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
import timm
import torch
from timm_helpers import assert_features_match_timm, create_settings, shrink_timm_models

from backbone.vit_weights import load_vit
from utils.system.errors import UserError


def add_prefix(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def create_dino_checkpoint(state):
    """Return a checkpoint in DINO's layout, with `state` as the teacher and a zero student."""
    head = {"head.mlp.0.weight": torch.ones(3, 48)}
    student = {key: torch.zeros_like(value) for key, value in state.items()}
    return {
        "student": add_prefix("module.", add_prefix("backbone.", student) | head),
        "teacher": add_prefix("backbone.", state) | head,
        "args": Namespace(arch="vit_small", output_dir=Path("out")),
        "optimizer": {"param_groups": [{"lr": np.float64(0.1)}]},
        "epoch": np.int64(3),
    }


CHECKPOINT_FACTORIES = {
    "parallel": lambda state: add_prefix("module.", state | {"head.weight": torch.ones(9, 48)}),
    "compiled": lambda state: add_prefix("_orig_mod.module.", state),
    "compiled blocks": lambda state: {
        re.sub(r"^(blocks\.\d\.)", r"\1_orig_mod.", key): value for key, value in state.items()
    },
    "lightning": lambda state: {
        "state_dict": add_prefix("backbone.", state) | {"probe.bias": torch.ones(9)}
    },
    "deit": lambda state: {"model": state | {"fc.bias": torch.ones(9)}, "epoch": 3},
    "named": lambda state: {"model": "a ViT", "model_state_dict": state},
    "dino": create_dino_checkpoint,
}


@pytest.fixture
def state(monkeypatch):
    shrink_timm_models(monkeypatch)
    return timm.create_model("test_vit", pretrained=True, num_classes=0, img_size=32).state_dict()


def load_vit_from_file(path):
    return load_vit(create_settings("test_vit", backbone_weights=str(path), img_size=32))


@pytest.mark.parametrize("layout", CHECKPOINT_FACTORIES)
def test_weights_load_from_common_checkpoint_layouts(layout, state, tmp_path):
    torch.save(CHECKPOINT_FACTORIES[layout](state), tmp_path / "w.pth")
    assert_features_match_timm(load_vit_from_file(tmp_path / "w.pth"), "test_vit", 32)


def test_weights_load_from_checkpoint_saved_with_numpy_1(state, tmp_path):
    torch.save(create_dino_checkpoint(state), tmp_path / "new.pth")
    with ZipFile(tmp_path / "new.pth") as source, ZipFile(tmp_path / "old.pth", "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"numpy._core", b"numpy.core"))
    assert_features_match_timm(load_vit_from_file(tmp_path / "old.pth"), "test_vit", 32)


@pytest.mark.parametrize(
    ("create_checkpoint", "reason"),
    [
        (lambda state: torch.nn.Linear(1, 1), "not a file of tensors and plain values"),
        (lambda state: list(state.values()), "contains a list"),
        (
            lambda state: add_prefix("online.", state) | add_prefix("target.", state),
            "several ViTs.*online.*target",
        ),
        (
            lambda state: {key: state[key] for key in state if key != "norm.bias"},
            "Missing.*norm.bias",
        ),
        (lambda state: state | {"blocks.2.norm1.bias": torch.ones(48)}, "Unexpected.*blocks.2"),
        (lambda state: state | {"norm.bias": torch.ones(7)}, "size mismatch for norm.bias"),
    ],
)
def test_incompatible_checkpoint_raises_one_line_error(create_checkpoint, reason, state, tmp_path):
    torch.save(create_checkpoint(state), tmp_path / "w.pth")
    with pytest.raises(UserError, match=f"^.*w.pth does not hold a test_vit.*{reason}.*$"):
        load_vit_from_file(tmp_path / "w.pth")

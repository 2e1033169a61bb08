"""Device selection on emulated machines, including GPUs that the torch build cannot use."""

import os

import pytest
import torch

from utils.engine.device import resolve_device, validate_training_device
from utils.engine.settings import LearnerSettings
from utils.system.errors import UserError


@pytest.fixture
def emulate_gpu(monkeypatch, tmp_path):
    """Return a function that emulates one GPU for a torch build of CUDA 13 and sm_75 or later."""

    def emulate(capability, driver="580.65.06", architectures=("sm_75", "sm_90", "compute_120")):
        script = tmp_path / "nvidia-smi"
        script.write_text(
            f"#!/bin/sh\necho 'Test GPU, {capability[0]}.{capability[1]}, {driver}'\n"
        )
        script.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: driver >= "580")
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: list(architectures))

    return emulate


@pytest.mark.parametrize(("major", "precision"), [(9, "bf16"), (7, "fp16"), (6, "fp32")])
def test_auto_selects_the_gpu_and_its_precision(major, precision, emulate_gpu):
    emulate_gpu((major, 0), architectures=["sm_50", "sm_90"])
    settings = LearnerSettings.parse({"model_name": "iprompt"})
    assert resolve_device(settings.device) == torch.device("cuda", 0)
    assert settings.resolve_precision() == precision


def test_auto_selects_mps_in_fp32(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    settings = LearnerSettings.parse({"model_name": "iprompt"})
    assert (resolve_device(settings.device).type, settings.resolve_precision()) == ("mps", "fp32")


@pytest.mark.parametrize("device", ["auto", "0"])
@pytest.mark.parametrize(
    ("capability", "driver", "advice"),
    [
        ((8, 0), "535.104.05", "whl/cu126"),
        ((7, 0), "580.65.06", "whl/cu126"),
        ((12, 0), "570.86.10", "whl/cu128"),
        ((8, 6), "470.57.02", "update the NVIDIA driver to version 525"),
    ],
)
def test_unusable_gpu_is_an_error_that_names_the_fix(
    device, capability, driver, advice, emulate_gpu
):
    emulate_gpu(capability, driver)
    with pytest.raises(UserError, match=f"{advice}.*--set device=cpu"):
        validate_training_device([device])


def test_unusable_gpu_is_ignored_if_the_user_excludes_it(emulate_gpu, monkeypatch):
    emulate_gpu((8, 0), "535.104.05")
    validate_training_device(["cpu"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    validate_training_device(["auto"])
    assert resolve_device(["auto"]).type == "cpu"


@pytest.mark.parametrize("command", [["--config", "iprompt_inr"], ["sweep", "iprompt_inr"]])
def test_unusable_gpu_stops_a_command_before_any_download(
    command, emulate_gpu, run_failing_command, tmp_path, monkeypatch
):
    emulate_gpu((8, 0), "535.104.05")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("utils.data.sources.REMOTES", {})
    assert "cannot use the Test GPU with driver 535" in run_failing_command(*command)
    assert [path.name for path in tmp_path.iterdir()] == ["nvidia-smi"]

"""Selection of each process's device."""

import pytest
import torch

from utils.engine.device import resolve_device
from utils.engine.settings import LearnerSettings
from utils.system.errors import UserError


@pytest.mark.parametrize(
    ("device", "local_rank_and_size", "expected"),
    [
        (["2", "0"], None, "cuda:2"),
        (["2", "0"], (1, 2), "cuda:0"),
        (["auto"], (2, 3), "cuda:2"),
        (["cpu"], (1, 2), "cpu"),
        (["0"], (1, 2), None),
        (["1", "1"], None, None),
        (["0", "cpu"], None, None),
    ],
)
def test_resolve_device_assigns_each_process_a_distinct_gpu(
    device, local_rank_and_size, expected, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr("utils.engine.device.validate_gpu_architecture", lambda index: None)
    for name, value in zip(
        ("LOCAL_RANK", "LOCAL_WORLD_SIZE"), local_rank_and_size or (), strict=False
    ):
        monkeypatch.setenv(name, str(value))
    settings = LearnerSettings.parse({"model_name": "iprompt", "device": device})
    if expected:
        assert str(resolve_device(settings.device)) == expected
    else:
        with pytest.raises(UserError, match="its own CUDA GPU"):
            resolve_device(settings.device)

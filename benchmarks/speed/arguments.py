"""Builds the configs and command lines that the parts pass to their workers."""

import argparse
import json
from typing import Any

TOOLBOX_WORKER = "speed.toolbox_worker"
PILOT_WORKER = "speed.pilot_worker"


def get_shared_overrides(options: argparse.Namespace) -> dict[str, Any]:
    """Return the settings that both the toolbox and PILOT get."""
    return {"pretrained": False, "device": options.device, "batch_size": options.batch_size}


def create_train_argv(config: str, overrides: dict[str, Any]) -> list[str]:
    """Return the arguments of `main.py` that train `config` with `overrides` from scratch."""
    assignments = [f"{key}={json.dumps(value)}" for key, value in overrides.items()]
    return ["--config", config, "--fresh", "--set", *assignments]

"""The settings that every learner has."""

from pathlib import PurePath
from typing import Any, Literal

import torch
from pydantic import PositiveInt

from utils.engine.device import DTYPES, get_default_precision, resolve_device
from utils.engine.settings.protocol import ProtocolSettings
from utils.engine.settings.runtime import RuntimeSettings


class LearnerSettings(ProtocolSettings, RuntimeSettings):
    """The settings of a learner that takes no gradient steps."""

    model_name: str
    """The name of a file in models/, or the path of a Python file."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    batch_size: PositiveInt = 128
    head_init: Literal["zero", "random"] = "zero"
    """The initial weights of a new class in a `LinearHead`. PILOT's are random."""

    # The trainer sets these keys, as in PILOT.
    nb_classes: PositiveInt = 1
    nb_tasks: PositiveInt = 1
    config: str | None = None

    @property
    def method_name(self) -> str:
        """`model_name` without its directory and suffix."""
        return PurePath(self.model_name).stem

    def resolve_precision(self) -> str:
        """Return `precision`, with "auto" resolved for this process's device."""
        if self.precision != "auto":
            return self.precision
        return get_default_precision(resolve_device(self.device))

    def get_compute_dtype(self) -> torch.dtype:
        """Return the dtype in which the ViT computes."""
        return DTYPES[self.resolve_precision()]

    def grown(self) -> dict[str, Any]:
        """Return the settings to override when `extend` adds a task to a finished run."""
        return {}

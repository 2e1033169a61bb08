"""The settings that control where and how a run executes."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, field_validator

from utils.engine.settings.base import StrictSettings
from utils.system import limits


class RuntimeSettings(StrictSettings):
    """None of these keys is part of a run's identity."""

    prefix: str = "run"
    """Prefix of the names of the log file and the run directory."""
    output_dir: str = "logs"
    device: list[str] = Field(default=["auto"], min_length=1, max_length=limits.MAX_DEVICES)
    compile: bool | Literal["auto"] = "auto"
    """Use `torch.compile`. "auto" uses it if the run is long enough to amortize compilation."""
    cuda_graph: bool = True
    """Replay the training step as a CUDA graph if the method supports that."""
    num_workers: NonNegativeInt | None = None
    """Number of threads that decode and crop image files. The default is one per core, up to 8."""
    cache_gb: NonNegativeFloat = 8.0
    """Memory limit for decoded image files."""
    checkpoint_minutes: NonNegativeFloat = 10.0
    """Interval between snapshots inside a task."""
    print_forget: bool = True
    tensorboard: bool = False
    keep_images: bool = False
    """Store six test images for the report even if the data set is not a public one."""

    @field_validator("device", mode="before")
    @classmethod
    def _convert_to_names(cls, value: object) -> list[str]:
        return [str(device) for device in (value if isinstance(value, list) else [value])]

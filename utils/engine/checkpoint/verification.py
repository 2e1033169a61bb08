"""Verifies a loaded model against the logits of fixed synthetic images in its checkpoint."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from backbone.vit import ViT
from utils.engine.checkpoint.serialization import State
from utils.system.errors import UserError

LOGITS_KEY = ".probe"
TOLERANCE_KEY = ".probe_tolerance"
IMAGE_COUNT = 5
TOLERANCE_BY_DTYPE = {torch.float32: 0.01, torch.float16: 0.1, torch.bfloat16: 0.1}
"""Limits of `compute_relative_error`. A GPU may run an fp32 convolution in TF32."""
ADVICE = (
    "The method's code or the backbone weights changed after training; "
    "restore them or retrain with --fresh"
)

LogitFunction = Callable[[Tensor], Tensor]
"""Maps images on the CPU to the logits of the classes seen so far."""


def record_reference_logits(compute_logits: LogitFunction, vit: ViT) -> State:
    """Return the checkpoint entries that `verify_logits` compares with."""
    logits = compute_logits(create_reference_images(vit.img_size))
    return {
        LOGITS_KEY: logits.float().nan_to_num(0, 0, 0).cpu(),
        TOLERANCE_KEY: torch.tensor(TOLERANCE_BY_DTYPE[vit.dtype]),
    }


def verify_logits(compute_logits: LogitFunction, vit: ViT, state: Mapping[str, Tensor]) -> None:
    """Raise `UserError` if the logits differ from those in `state`. Formats 1 and 2 have none."""
    if LOGITS_KEY not in state:
        return
    try:
        current = record_reference_logits(compute_logits, vit)
    except (RuntimeError, AttributeError, IndexError, KeyError, TypeError) as error:
        if "out of memory" in str(error):
            raise
        raise UserError(f"checkpoint verification failed ({error}). {ADVICE}") from None
    relative_error = compute_relative_error(state[LOGITS_KEY], current[LOGITS_KEY])
    tolerance = float(max(state[TOLERANCE_KEY], current[TOLERANCE_KEY]))
    if not relative_error <= tolerance:
        raise UserError(
            f"checkpoint verification failed: the relative logit error is {relative_error:.2g} "
            f"(tolerance {tolerance:.2g}). {ADVICE}"
        )


def compute_relative_error(expected: Tensor, actual: Tensor) -> float:
    """Return the median image's RMS logit error, relative to the spread of `expected` [N, C].

    The median ignores an image for which rounding selects another prompt.
    """
    if expected.shape != actual.shape:
        return 1.0
    centered = expected - expected.mean(1, keepdim=True)
    # With few classes the spread can be near zero, while rounding errors scale with the logits.
    scale = centered.square().mean().sqrt() + 0.1 * expected.square().mean().sqrt() + 1e-6
    return float((actual - expected).square().mean(1).sqrt().median() / scale)


def create_reference_images(size: int) -> Tensor:
    """Return sinusoidal images [IMAGE_COUNT, 3, size, size]. Stored runs depend on these values."""
    n = torch.arange(IMAGE_COUNT * 3.0).view(IMAGE_COUNT, 3, 1, 1)
    x = torch.linspace(0, 1, size)
    y = x[:, None]
    waves = torch.sin((2 + n) * x + (1 + 5 * n % 7) * y + n) + torch.cos((3 + 7 * n % 11) * x * y)
    return waves / 2

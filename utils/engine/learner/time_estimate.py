"""Estimates a run's duration from the time of one small batch."""

import torch

from utils.engine.device import get_synchronized_time
from utils.engine.learner.base import BaseLearner
from utils.engine.training.compilation import force_eager

CPU_BATCH_SIZE = 4
MIN_ESTIMATED_FLOPS = 1e13
"""Any CPU finishes less work than this in a few minutes."""


def estimate_remaining_seconds(learner: BaseLearner) -> float | None:
    """Return a lower bound of the time for the remaining tasks, or None if they are short."""
    context = learner.get_context()
    task_count = len(context.data.task_sizes)
    pass_count = 0
    for index in range(learner.count_started_tasks(), task_count):
        evaluation_count = 1 if learner.keeps_features else task_count - index
        pass_count += learner.estimate_forward_passes(index)
        pass_count += evaluation_count * len(context.data.get_task(index).test[1])
    if pass_count * learner.get_network().backbone.flops < MIN_ESTIMATED_FLOPS:
        return None
    return pass_count * _measure_seconds_per_image(learner) / context.loader_factory.world_size


def format_duration(seconds: float) -> str:
    """Return `seconds` in the largest unit of which there are at least two."""
    for unit, unit_seconds in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.0f} {unit}"
    return f"{seconds:.0f} seconds"


@torch.no_grad()
def _measure_seconds_per_image(learner: BaseLearner) -> float:
    """Time a forward pass of the ViT without tuners, which works before the first task."""
    vit = learner.get_network().backbone
    device = learner.get_context().device
    batch_size = CPU_BATCH_SIZE if device.type == "cpu" else learner.settings.batch_size
    images = torch.ones(batch_size, 3, vit.img_size, vit.img_size, device=device)
    durations = []
    with force_eager():
        for _ in range(2):  # the first pass is a warm-up
            start_time = get_synchronized_time(device)
            vit(images)
            durations.append(get_synchronized_time(device) - start_time)
    return min(durations) / batch_size

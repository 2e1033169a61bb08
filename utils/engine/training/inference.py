"""Runs a function without gradients over all batches of a loader."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from utils.engine import ranks
from utils.engine.loader import Batch, BatchFunction, Loader
from utils.engine.training.compilation import force_eager, force_eager_for_partial_batch
from utils.system.progress import create_progress_bar


@torch.no_grad()
def run_inference(compute_output: BatchFunction, loader: Loader) -> Tensor:
    """Return the outputs for all samples of `loader`, in order and on every rank."""
    outputs = []
    for batch in show_progress(loader, "Inference", len(loader), delay=2):
        with force_eager_for_partial_batch(batch):
            outputs.append(compute_output(batch))
    shard = torch.cat(outputs)
    if loader.options.world_size == 1:
        return shard
    gathered = shard.new_empty(len(loader.labels), *shard.shape[1:])
    for indices, rank_shard in ranks.all_gather_object((loader.shard_indices, shard.cpu())):
        gathered[indices] = rank_shard.to(gathered.device)
    return gathered


def run_inference_with_mean(
    compute_outputs: Callable[[Batch], tuple[Tensor, Tensor]], loader: Loader
) -> tuple[Tensor, Tensor]:
    """Return the per-sample outputs as `run_inference` does, and a mean over all samples.

    `compute_outputs` returns a batch's per-sample outputs, and a mean over its samples.
    """
    total: Any = 0

    def compute_output(batch: Batch) -> Tensor:
        nonlocal total
        output, mean = compute_outputs(batch)
        total += batch.size * batch.all_reduce_mean(mean)
        return output

    with force_eager():  # a single pass does not amortize a compilation
        outputs = run_inference(compute_output, loader)
    return outputs, total / len(loader.labels)


def show_progress(
    batches: Iterable[Batch], label: str, batch_count: int, delay: float = 0
) -> Iterator[Batch]:
    """Yield `batches`, with a progress bar on rank 0 that appears after `delay` seconds."""
    if ranks.get_rank():
        return iter(batches)
    return iter(create_progress_bar(batches, label, batch_count, unit="batch", delay=delay))

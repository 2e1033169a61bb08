"""Stores sample test images with each token's prompt index and importance, for reports."""

import io
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from utils.engine.learner import BaseLearner
from utils.runs.records import TOKEN_MAPS_FILE_NAME, RunRecord
from utils.system.files import write_atomically

log = logging.getLogger("iprompt")

SAMPLE_COUNT = 6
MAX_UNCOMPRESSED_BYTES = 2**27
PUBLIC_DATASET_SIZES = {
    "imagenetr": (200, 30000),
    "imageneta": (200, 7500),
    "cub": (200, 11788),
    "cars": (196, 16185),
}
"""The class and image counts of the public data sets that are read from directories."""


@dataclass(frozen=True)
class TokenMaps:
    images: NDArray[np.uint8]
    labels: NDArray[Any]
    prompts: NDArray[Any]
    importance: NDArray[Any]


def may_store_images(record: RunRecord) -> bool:
    """Return whether the run's data is public or `keep_images` is set.

    The data set's name is not sufficient, because `data_root` can point to any images.
    """
    name = str(record.config.get("dataset"))
    size = len(record.class_names), record.train_images + record.test_images
    return (
        record.config.get("keep_images") is True
        or name == "digits"  # always loaded from scikit-learn
        or (name in ("cifar224", "cifar50") and record.split == "official")  # checksum verified
        or PUBLIC_DATASET_SIZES.get(name) == size
    )


def read_token_maps(record: RunRecord, directory: Path) -> TokenMaps | None:
    """Return the stored maps, or None if they are private, missing or damaged."""
    file = directory / TOKEN_MAPS_FILE_NAME
    if not (may_store_images(record) and file.exists()):
        return None
    try:
        with file.open("rb") as stream, np.load(stream) as stored:
            if sum(member.file_size for member in stored.zip.infolist()) <= MAX_UNCOMPRESSED_BYTES:
                maps = TokenMaps(**stored)
                if _are_maps_valid(maps, len(record.class_names)):
                    return maps
    except Exception:  # zipfile, zlib and NumPy's parser have no common exception class
        log.debug("Could not read %s.", file, exc_info=True)
    log.warning("%s is damaged, so the report leaves its figure out.", file)
    return None


def _are_maps_valid(maps: TokenMaps, class_count: int) -> bool:
    """Return whether the shapes, dtypes and value ranges of `maps` are consistent."""
    image_count, _, _, channel_count = maps.images.shape
    return bool(
        0 < image_count <= SAMPLE_COUNT
        and (channel_count, maps.images.dtype.name, maps.labels.shape)
        == (3, "uint8", (image_count,))
        and maps.prompts.shape == maps.importance.shape == (image_count, *maps.prompts.shape[-2:])
        and maps.labels.dtype.kind == maps.prompts.dtype.kind == "i"
        and 0 <= maps.labels.min() <= maps.labels.max() < class_count
        and 0 <= maps.prompts.min() <= maps.prompts.max() <= 10**6
        and np.isfinite(maps.importance).all()
    )


@torch.no_grad()
def save_token_maps(learner: BaseLearner, record: RunRecord, directory: Path) -> None:
    """Save the maps of the first test image of up to `SAMPLE_COUNT` evenly spaced classes."""
    if not may_store_images(record):
        return
    context = learner.get_context()
    first_images = {
        int(label): loader.data[index]
        for loader in context.evaluator.get_loaders(len(context.data.task_sizes))
        for label, index in zip(*np.unique(loader.labels, return_index=True), strict=True)
    }
    class_indices = np.linspace(
        0, len(first_images) - 1, min(SAMPLE_COUNT, len(first_images))
    ).astype(int)
    labels = np.array(list(first_images))[class_indices]
    local_factory = replace(context.loader_factory, rank=0, world_size=1)
    sample_loader = local_factory.create_loader(
        np.array([first_images[label] for label in labels]), labels
    )
    images = torch.cat([batch.images for batch in sample_loader.iterate_epoch()])
    with torch.compiler.set_stance("force_eager"):
        maps = learner.compute_token_maps(images)
    if maps is None:
        return
    transform = context.loader_factory.transform
    pixels = images.permute(0, 2, 3, 1).cpu().numpy() * transform.std + transform.mean
    prompts, importance = (
        token_map.unflatten(1, learner.get_network().backbone.grid).cpu().numpy()
        for token_map in maps
    )
    buffer = io.BytesIO()
    np.savez_compressed(
        buffer,
        images=(255 * pixels).round().clip(0, 255).astype(np.uint8),
        labels=labels,
        prompts=prompts,
        importance=importance,
    )
    write_atomically(directory / TOKEN_MAPS_FILE_NAME, buffer.getvalue())

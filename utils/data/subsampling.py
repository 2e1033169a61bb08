"""Subsamples the training images for few-shot and long-tailed protocols."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from utils.data.image_set import ImageSet
from utils.engine.settings import ProtocolSettings
from utils.system.errors import UserError, format_truncated_list


def subsample_training_images(
    images: ImageSet, protocol: ProtocolSettings, order: Sequence[int], first_task_size: int
) -> ImageSet:
    """Apply `imbalance` and `shots` to the classes in `order`. `shots` skips the first task."""
    if not (protocol.shots or protocol.imbalance):
        return images
    rng = np.random.RandomState([protocol.data_seed, 1])  # stable across NumPy releases
    class_indices = images.train.get_class_indices(len(order))
    counts = np.array([len(class_indices[label]) for label in order])
    if protocol.imbalance:
        ranks = rng.permutation(len(order)) if protocol.imbalance_shuffled else range(len(order))
        ratios = protocol.imbalance ** (-np.array(ranks) / max(1, len(order) - 1))
        counts = (counts.max() * ratios + 1e-9).astype(int).clip(1, counts)
    if protocol.shots:
        later_classes = zip(order[first_task_size:], counts[first_task_size:], strict=True)
        small_classes = [
            images.class_names[label] for label, count in later_classes if count < protocol.shots
        ]
        if small_classes:
            raise UserError(
                f'"shots" is {protocol.shots}, more than the images of '
                f"{format_truncated_list(small_classes)}"
            )
        counts[first_task_size:] = protocol.shots
    kept_indices = [
        rng.permutation(class_indices[label])[:count]
        for label, count in zip(order, counts, strict=True)
    ]
    return replace(images, train=images.train.take(np.sort(np.concatenate(kept_indices))))

"""Loaders for data that is already in memory: feature tensors, and images of one size."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from utils.engine.loader.base import Draws, Indices, Loader


class FeatureLoader(Loader):
    """Loads the rows of a tensor [N, ...] without a transform."""

    def _load_inputs(self, order: Indices, draws: Draws, spans: list[slice]) -> Iterator[Tensor]:
        features = self.data[torch.from_numpy(order)].to(self.device)
        return (features[span] for span in spans)


class ArrayLoader(Loader):
    """Loads a uint8 array [N, H, W, 3]. It copies a whole epoch to the device and crops there."""

    def _load_inputs(self, order: Indices, draws: Draws, spans: list[slice]) -> Iterator[Tensor]:
        transform = self.transform
        images = torch.from_numpy(self.data[order]).to(self.device)
        if draws is None:
            return self._normalize(transform.center_crop_batch(images[span]) for span in spans)
        shapes = np.tile(images.shape[1:3], (len(images), 1))
        boxes = torch.from_numpy(transform.sample_boxes(shapes, draws)).to(self.device)
        is_augmented = torch.from_numpy(self._get_augmentation_mask()).to(self.device)

        def crop_span(span: slice) -> Tensor:
            crops = transform.crop_batch(images[span], boxes[span])
            if self.augmented_fraction == 1:
                return crops
            center_crops = transform.center_crop_batch(images[span])
            return crops.where(is_augmented[span, None, None, None], center_crops)

        return self._normalize(map(crop_span, spans))

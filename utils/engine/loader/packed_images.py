"""Images of different sizes in one device buffer, which are cropped in batches."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from utils.engine.loader.transforms import Transform

MAX_GROUP_PIXELS = 16_000_000
"""Limits the padded crops that are resized together, and so the temporary memory."""


class PackedImages:
    """Holds uint8 `images` [H, W, 3] on `device`, concatenated row by row."""

    def __init__(self, images: Sequence[NDArray[np.uint8]], device: torch.device) -> None:
        self.shapes = np.array([image.shape[:2] for image in images], np.int64)
        byte_counts = 3 * self.shapes.prod(1)
        self._offsets = byte_counts.cumsum() - byte_counts
        # A padded row of a crop may extend past the end of the last image.
        padding = np.zeros(3 * self.shapes[:, 1].max(), np.uint8)
        pixels = np.concatenate([*(image.reshape(-1) for image in images), padding])
        self._pixels = torch.from_numpy(pixels).to(device)

    def crop(
        self, indices: NDArray[np.int64], boxes: NDArray[np.int64], transform: Transform
    ) -> Tensor:
        """Return the `boxes` of the images `indices`, resized, as uint8 [N, 3, size, size].

        The crops are sorted by height and processed in groups, which keeps the padding small.
        """
        by_height = np.argsort(boxes[:, 2], kind="stable")
        indices = indices[by_height]
        boxes = boxes[by_height]
        row_strides = 3 * self.shapes[indices, 1]
        starts = self._offsets[indices] + boxes[:, 0] * row_strides + 3 * boxes[:, 1]
        relative_boxes = boxes * [0, 0, 1, 1, 1]
        table = np.column_stack([by_height, starts, row_strides, relative_boxes])
        device_table = torch.from_numpy(table).to(self._pixels.device)

        crops = self._pixels.new_empty(len(indices), 3, transform.size, transform.size)
        for group in _split_into_groups(boxes[:, 2:4]):
            height, width = boxes[group, 2:4].max(0).tolist()
            output_indices, start, row_stride = device_table[group, :3].T
            group_boxes = device_table[group, 3:]
            rows = torch.arange(height, device=start.device).minimum(group_boxes[:, 2:3] - 1)
            row_starts = start[:, None] + rows * row_stride[:, None]
            windows = self._pixels.unfold(0, 3 * width, 1)[row_starts].unflatten(2, (width, 3))
            crops[output_indices] = transform.crop_batch(windows, group_boxes).to(torch.uint8)
        return crops


def _split_into_groups(sizes: NDArray[np.int64]) -> Iterator[slice]:
    """Yield consecutive slices of `sizes` [N, 2] that fit in `MAX_GROUP_PIXELS` when padded."""
    start = 0
    while start < len(sizes):
        padded_areas = np.maximum.accumulate(sizes[start:]).prod(1)
        pixel_counts = padded_areas * np.arange(1, len(padded_areas) + 1)
        stop = start + max(1, int((pixel_counts <= MAX_GROUP_PIXELS).sum()))
        yield slice(start, stop)
        start = stop

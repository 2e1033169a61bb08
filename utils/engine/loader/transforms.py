"""torchvision's crop, flip and resize, for single images and for batches.

A batch is cropped and resized on the device by two matrix products. A single image uses torch's
uint8 resize on the host. Both take their boxes from `Transform.sample_boxes`.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from backbone.vit import ViT
from utils.engine.settings import ProtocolSettings

CROP_ATTEMPTS = 10
MIN_ASPECT_RATIO = 3 / 4
MAX_ASPECT_RATIO = 4 / 3
DRAWS_PER_IMAGE = 2 * CROP_ATTEMPTS + 3
"""Uniform random numbers for one box: the areas, the aspect ratios, top, left and flip."""
MAX_RESIZE_ELONGATION = 16
"""If a test image is more elongated than this, only its center window is resized."""


@dataclass(frozen=True)
class Transform:
    """The training and test transforms of a protocol."""

    size: int
    min_area: float
    """The minimum fraction of the image in a training crop."""
    flip: bool
    short_side: int
    """The length to which a test image's short side is resized before the center crop."""
    interpolation: str
    """The resize filter of test images. Training crops are bilinear."""
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def from_settings(cls, protocol: ProtocolSettings, vit: ViT) -> Self:
        """Return the transform of `protocol` for the input size and statistics of `vit`."""
        is_coda = protocol.transforms == "coda"
        return cls(
            size=vit.img_size,
            min_area=0.08 if is_coda else 0.05,
            flip=protocol.resolved_flip,
            short_side=int(vit.img_size / protocol.resolved_crop_pct),
            interpolation="bilinear" if is_coda else "bicubic",
            mean=vit.mean if protocol.normalize else (0.0, 0.0, 0.0),
            std=vit.std if protocol.normalize else (1.0, 1.0, 1.0),
        )

    @property
    def min_source_side(self) -> int:
        """The short side to decode of a large image, so the smallest crop is about `size` wide."""
        return max(3 * self.size, self.short_side)

    def sample_boxes(
        self, shapes: NDArray[np.int64], draws: NDArray[np.float64]
    ) -> NDArray[np.int64]:
        """Return `RandomResizedCrop`'s boxes [N, 5] for images of `shapes` [N, 2].

        A box is (top, left, height, width, flip). `draws` is [N, DRAWS_PER_IMAGE].
        """
        height, width = shapes.T[:, :, None]
        area = height * width * (self.min_area + (1 - self.min_area) * draws[:, :CROP_ATTEMPTS])
        log_range = math.log(MAX_ASPECT_RATIO / MIN_ASPECT_RATIO)
        ratio = MIN_ASPECT_RATIO * np.exp(log_range * draws[:, CROP_ATTEMPTS:-3])
        candidates = np.sqrt(np.stack([area / ratio, area * ratio], -1)).round()
        is_valid = ((candidates > 0) & (candidates <= shapes[:, None])).all(-1)
        has_valid = is_valid.any(1, keepdims=True)
        # Without a valid candidate, the box is the largest central one of an allowed ratio.
        max_sides = np.hstack([width / MIN_ASPECT_RATIO, height * MAX_ASPECT_RATIO]).round()
        first_valid = candidates[np.arange(len(shapes)), is_valid.argmax(1)]
        sides = np.where(has_valid, first_valid, np.minimum(shapes, max_sides))
        corner = np.where(has_valid, draws[:, -3:-1] * (shapes - sides + 1), (shapes - sides) / 2)
        return np.hstack([corner, sides, self.flip & (draws[:, -1:] < 0.5)]).astype(np.int64)

    def crop_image(self, image: NDArray[np.uint8], box: NDArray[np.int64]) -> NDArray[np.uint8]:
        """Return `box` of `image` [H, W, 3], resized to [size, size, 3]."""
        top, left, height, width, flip = box.tolist()
        crop = image[top : top + height, left : left + width]
        resized = _resize_image(crop, self.size, self.size, "bilinear")
        return resized[:, ::-1] if flip else resized

    def center_crop_image(self, image: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Return the test transform of `image` [H, W, 3] as [size, size, 3]."""
        (height, rows), (width, columns) = self._get_center_window(*image.shape[:2])
        if max(height, width) <= MAX_RESIZE_ELONGATION * self.short_side:
            return _resize_image(image, height, width, self.interpolation)[rows, columns]
        y_scale = image.shape[0] / height
        x_scale = image.shape[1] / width
        top_left = columns.start * x_scale, rows.start * y_scale
        box = (*top_left, columns.stop * x_scale, rows.stop * y_scale)
        mode = Image.Resampling[self.interpolation.upper()]
        return np.array(Image.fromarray(image).resize((self.size, self.size), mode, box))

    def crop_batch(self, images: Tensor, boxes: Tensor) -> Tensor:
        """Return `boxes` [B, 5] of uint8 `images` [B, H, W, 3] as floats [B, 3, size, size]."""
        top, left, height, width, flip = boxes.T[:, :, None, None]
        rows = _create_resize_matrix(top, height, images.shape[1], self.size, "bilinear")
        columns = _create_resize_matrix(left, width, images.shape[2], self.size, "bilinear")
        return _resample(images, rows, torch.where(flip > 0, columns.flip(1), columns))

    def center_crop_batch(self, images: Tensor) -> Tensor:
        """Return the test transform of uint8 `images` [B, H, W, 3] as floats [B, 3, size, size]."""
        origin = torch.zeros(1, 1, 1, device=images.device)
        shape = images.shape[1:3]
        rows, columns = (
            _create_resize_matrix(origin, origin + side, side, length, self.interpolation)[
                :, window
            ]
            for side, (length, window) in zip(shape, self._get_center_window(*shape), strict=True)
        )
        return _resample(images, rows, columns)

    def _get_center_window(self, *shape: int) -> list[tuple[int, slice]]:
        """Return each axis's length after the resize, and the slice of the center crop."""
        lengths = [int(self.short_side * side / min(shape)) for side in shape]
        starts = [round((length - self.size) / 2) for length in lengths]
        windows = [slice(start, start + self.size) for start in starts]
        return list(zip(lengths, windows, strict=True))


def _resize_image(
    image: NDArray[np.uint8], height: int, width: int, mode: str
) -> NDArray[np.uint8]:
    planes = torch.from_numpy(np.ascontiguousarray(image))[None].permute(0, 3, 1, 2)
    resized = F.interpolate(planes, (height, width), mode=mode, antialias=True)
    return resized[0].permute(1, 2, 0).numpy()


def _create_resize_matrix(start: Tensor, length: Tensor, side: int, size: int, mode: str) -> Tensor:
    """Return antialiased weights [B, size, side] that resize `length` pixels from `start`."""
    pixels = torch.arange(side, device=start.device) + 0.5
    step = length / size
    centers = start + step * (torch.arange(size, device=start.device)[:, None] + 0.5)
    distance = (pixels - centers).abs() / step.clamp(min=1)
    if mode == "bilinear":
        weights = (1 - distance).clamp(min=0)
    else:  # Keys' cubic kernel with a = -0.5, as in Pillow
        inner = (1.5 * distance - 2.5) * distance * distance + 1
        outer = -0.5 * (distance - 1) * (distance - 2) ** 2
        weights = torch.where(distance < 1, inner, outer * (distance < 2))
    weights = weights * ((pixels > start) & (pixels < start + length))
    return weights / weights.sum(-1, keepdim=True)


def _resample(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Resize horizontally and then vertically, and round after each pass, as Pillow does."""
    planes = images.permute(0, 3, 1, 2).float()
    resized_width = (planes @ columns.mT[:, None]).round_().clamp_(0, 255)
    return (rows[:, None] @ resized_width).round_().clamp_(0, 255)

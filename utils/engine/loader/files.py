"""The loader for image files."""

import os
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from itertools import batched
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from utils.engine.loader.base import Draws, Indices, Loader
from utils.engine.loader.images import read_image
from utils.engine.loader.packed_images import PackedImages
from utils.system.errors import UserError

PREFETCH_BATCHES = 3
DEVICE_CACHE_FRACTION = 1 / 8
"""The fraction of a GPU's free memory that decoded training images may use."""
DEVICE_CROP_CHUNK = 1024
"""The number of images that are cropped at once on the device, whatever the batch size."""


def get_device_cache_bytes(device: torch.device) -> float:
    """Return the memory limit for decoded images on `device`. It is 0 except on a CUDA GPU."""
    if device.type != "cuda":
        return 0
    return DEVICE_CACHE_FRACTION * torch.cuda.mem_get_info(device)[0]


class FileLoader(Loader):
    """Decodes each file once while `cache_bytes` lasts.

    If all images fit on the device, they are cropped there in batches. Otherwise threads crop them
    one by one. Both paths use the same boxes.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.decode_errors: dict[int, str] | None = None
        """If set, it collects the error of each unreadable file, which loads as a black image."""
        self._cache: dict[int, NDArray[np.uint8]] = {}
        self._free_cache_bytes = self.cache_bytes
        self._cache_lock = threading.Lock()
        requested = self.options.thread_count
        self._thread_count = min(8, os.cpu_count() or 1) if requested is None else max(1, requested)

    def _load_inputs(self, order: Indices, draws: Draws, spans: list[slice]) -> Iterator[Tensor]:
        if draws is not None and self._packed_images:
            return self._normalize(self._crop_on_device(self._packed_images, order, draws, spans))
        return self._normalize(self._crop_on_host(order, draws, spans))

    @cached_property
    def _packed_images(self) -> PackedImages | None:
        """All images on the device, or None if they exceed a limit.

        With partial augmentation, image `len(data) + i` is the center crop of image `i`.
        """
        free_bytes = min(self.cache_bytes, get_device_cache_bytes(self.device))
        if not free_bytes:
            return None
        images = []
        with ThreadPoolExecutor(self._thread_count) as pool:
            for image in pool.map(self._decode, range(len(self.data))):
                images.append(image)
                free_bytes -= image.nbytes + 3 * self.transform.size**2 * self._has_center_crops
                if free_bytes < 0:
                    pool.shutdown(cancel_futures=True)
                    return None
            if self._has_center_crops:
                images += list(pool.map(self.transform.center_crop_image, images))
        self._cache.clear()
        return PackedImages(images, self.device)

    @property
    def _has_center_crops(self) -> bool:
        return self.augmented_fraction < 1

    def _crop_on_device(
        self, images: PackedImages, order: Indices, draws: NDArray[np.float64], spans: list[slice]
    ) -> Iterator[Tensor]:
        is_augmented = self._get_augmentation_mask()
        boxes = self.transform.sample_boxes(images.shapes[order], draws)
        boxes[~is_augmented] = 0, 0, self.transform.size, self.transform.size, False
        indices = np.where(is_augmented, order, order + len(self.data))
        batches_per_chunk = max(1, DEVICE_CROP_CHUNK // self.options.batch_size)
        for chunk_spans in batched(spans, batches_per_chunk):
            chunk = slice(chunk_spans[0].start, chunk_spans[-1].stop)
            crops = images.crop(indices[chunk], boxes[chunk], self.transform)
            for batch_crops in crops.split([span.stop - span.start for span in chunk_spans]):
                yield batch_crops.float()

    def _crop_on_host(self, order: Indices, draws: Draws, spans: list[slice]) -> Iterator[Tensor]:
        # On a CPU, prefetching would only take cores from the network.
        prefetch_count = 0 if self.device.type == "cpu" else PREFETCH_BATCHES
        pending: deque[tuple[Tensor, list[Future[None]]]] = deque()
        is_augmented = self._get_augmentation_mask()
        size = self.transform.size
        with ThreadPoolExecutor(self._thread_count) as pool:
            for span in spans:
                count = span.stop - span.start
                pin_memory = self.device.type == "cuda"
                output = torch.empty(count, size, size, 3, dtype=torch.uint8, pin_memory=pin_memory)
                futures = []
                for thread in range(min(self._thread_count, count)):
                    rows = slice(thread, None, self._thread_count)
                    thread_draws = None if draws is None else draws[span][rows]
                    arguments = order[span][rows], thread_draws, is_augmented[span][rows]
                    futures.append(pool.submit(self._crop_into, output.numpy()[rows], *arguments))
                pending.append((output, futures))
                if len(pending) > prefetch_count:
                    yield self._wait_for_batch(*pending.popleft())
            while pending:
                yield self._wait_for_batch(*pending.popleft())

    def _wait_for_batch(self, output: Tensor, futures: list[Future[None]]) -> Tensor:
        for future in futures:
            future.result()
        images = output.to(self.device, non_blocking=output.is_pinned()).permute(0, 3, 1, 2)
        return images.to(torch.float32, memory_format=torch.contiguous_format)

    def _crop_into(
        self,
        output: NDArray[np.uint8],
        indices: Indices,
        draws: Draws,
        is_augmented: NDArray[np.bool_],
    ) -> None:
        for row, index in enumerate(indices.tolist()):
            image = self._decode(index)
            if draws is not None and not is_augmented[row]:
                image = self.transform.center_crop_image(image)
            elif draws is not None:
                shapes = np.array([image.shape[:2]], np.int64)
                boxes = self.transform.sample_boxes(shapes, draws[row : row + 1])
                image = self.transform.crop_image(image, boxes[0])
            output[row] = image

    def _decode(self, index: int) -> NDArray[np.uint8]:
        """Return image `index`: the full image with augmentation, and otherwise its center crop."""
        if index in self._cache:
            return self._cache[index]
        try:
            image = read_image(self.data[index], min_side=self.transform.min_source_side)
        except UserError as error:
            if self.decode_errors is None:
                raise UserError(f"unreadable image: {error}") from None
            self.decode_errors[index] = str(error)
            image = np.zeros((1, 1, 3), np.uint8)
        if not self.augmented_fraction:
            image = self.transform.center_crop_image(image).copy()
        with self._cache_lock:
            if image.nbytes <= self._free_cache_bytes:
                self._free_cache_bytes -= image.nbytes
                self._cache[index] = image
        return image

"""Writes the random images that the benchmarks train on."""

from itertools import cycle
from pathlib import Path

import numpy as np
from PIL import Image

JPEG_DATASET = "vtab"
"""The smallest of PILOT's data sets of image files, whose class counts are fixed."""
JPEG_DIRECTORY = "data/vtab-cil/vtab"
JPEG_CLASS_COUNT = 50


def write_jpeg_dataset(directory: Path, images_per_class: int) -> Path:
    """Write `JPEG_DATASET` below `directory` unless it exists, and return its root.

    The images have ImageNet's size: about 500 x 375 pixels and 100 kB.
    """
    root = directory / JPEG_DIRECTORY
    if root.exists():
        return root
    rng = np.random.default_rng(0)
    for split, count in (("train", images_per_class), ("test", max(1, images_per_class // 5))):
        for label in range(JPEG_CLASS_COUNT):
            class_directory = root / split / f"{label:02}"
            class_directory.mkdir(parents=True)
            for index in range(count):
                size = rng.permutation([500, int(rng.integers(300, 450))]).tolist()
                noise = Image.fromarray(rng.integers(0, 256, (90, 120, 3), dtype=np.uint8))
                image = noise.resize(size, Image.Resampling.BICUBIC)
                image.save(class_directory / f"{index}.jpg", quality=88)
    return root


def write_jpeg_classes(directory: Path, name: str, image_count: int) -> Path:
    """Write `image_count` distinct JPEGs in two classes to `directory / name`, and return that."""
    source_paths = cycle(sorted(write_jpeg_dataset(directory / "sources", 2).glob("train/*/*")))
    for index in range(image_count):
        class_directory = directory / name / f"{name}{index % 2}"
        class_directory.mkdir(parents=True, exist_ok=True)
        with Image.open(next(source_paths)) as image:
            image.paste(Image.effect_noise((16, 16), 80))
            image.save(class_directory / f"{index}.jpg", quality=88)
    return directory / name


def write_noise_dataset(directory: Path, labels: range, images_per_class: int) -> Path:
    """Write 32 x 32 images of `labels` below `directory` unless they exist, and return their root.

    Each class also gets one test image. The root's name lets `dataset=cifar224` read it.
    """
    root = directory / f"noise-{labels.start}-{labels.stop}-{images_per_class}" / "cifar224"
    if root.exists():
        return root
    rng = np.random.default_rng(labels.start)
    for split, count in (("train", images_per_class), ("test", 1)):
        for label in labels:
            class_directory = root / split / f"{label:05}"
            class_directory.mkdir(parents=True)
            for index, pixels in enumerate(rng.integers(0, 256, (count, 32, 32, 3), np.uint8)):
                Image.fromarray(pixels).save(class_directory / f"{index}.png")
    return root

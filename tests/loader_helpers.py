"""Transforms and images for the tests of the loader package."""

from types import SimpleNamespace

import numpy as np

from utils.engine.loader.transforms import Transform
from utils.engine.settings import ProtocolSettings

PIXEL_TOLERANCE = 2
"""The allowed difference between two resize implementations, in levels out of 255."""


def create_transform(img_size=56, **protocol):
    """Return the transform of `protocol` for a ViT whose mean and std differ by channel."""
    vit = SimpleNamespace(img_size=img_size, mean=(0.4, 0.5, 0.6), std=(0.2, 0.3, 0.4))
    return Transform.from_settings(ProtocolSettings.parse(protocol), vit)


def create_noise(*shape):
    """Return seeded uint8 noise [*shape, 3]."""
    return np.random.default_rng(0).integers(0, 256, (*shape, 3), dtype=np.uint8)

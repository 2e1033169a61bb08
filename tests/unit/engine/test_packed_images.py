"""Batched crops of files on the device equal the crops that threads make on the host."""

import numpy as np
import pytest
import torch
from PIL import Image

from utils.engine.loader import LoaderFactory, files, packed_images
from utils.engine.loader.base import Sampling
from utils.engine.loader.transforms import Transform

TRANSFORM = Transform(16, 0.05, True, 18, "bicubic", (0, 0, 0), (1 / 255,) * 3)


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    rng = np.random.default_rng(0)
    for index, shape in enumerate([*rng.integers(5, 90, (20, 2)), (1, 1), (2, 70), (70, 2)]):
        Image.fromarray(rng.integers(0, 256, (*shape, 3), np.uint8)).save(
            directory / f"{index}.png"
        )
    return np.array(sorted(map(str, directory.iterdir())))


@pytest.fixture
def create_loader(paths, monkeypatch):
    def create(device_bytes, cache_bytes=1e9, augmented_fraction=1.0):
        monkeypatch.setattr(files, "get_device_cache_bytes", lambda device: device_bytes)
        sampling = Sampling(np.random.default_rng(1), augmented_fraction=augmented_fraction)
        factory = LoaderFactory(TRANSFORM, 4, torch.device("cpu"))
        return factory.create_loader(paths, np.arange(len(paths)), sampling, cache_bytes)

    return create


def load_epochs(loader):
    batches = [batch for _ in range(3) for batch in loader]
    return torch.cat([b.images for b in batches]), torch.cat([b.labels for b in batches])


@pytest.mark.parametrize("augmented_fraction", [1.0, 0.4])
@pytest.mark.parametrize(("group_pixels", "chunk_size"), [(10**7, 1024), (3000, 9), (1, 1)])
def test_device_crops_equal_host_crops(
    augmented_fraction, group_pixels, chunk_size, create_loader, monkeypatch
):
    monkeypatch.setattr(packed_images, "MAX_GROUP_PIXELS", group_pixels)
    monkeypatch.setattr(files, "DEVICE_CROP_CHUNK", chunk_size)
    expected_images, expected_labels = load_epochs(create_loader(0, 1e9, augmented_fraction))
    loader = create_loader(1e9, 1e9, augmented_fraction)
    images, labels = load_epochs(loader)
    assert loader._packed_images
    assert labels.equal(expected_labels)
    assert (images - expected_images).abs().max() <= 2
    assert (images - expected_images).abs().mean() < 0.05


def test_each_file_is_decoded_once(create_loader, paths, monkeypatch):
    decoded = []
    read_image = files.read_image
    monkeypatch.setattr(files, "read_image", lambda p, **k: decoded.append(p) or read_image(p, **k))
    load_epochs(create_loader(1e9))
    assert sorted(decoded) == list(paths)


@pytest.mark.parametrize(("device_bytes", "cache_bytes"), [(20_000, 1e9), (1e9, 20_000)])
def test_images_over_a_memory_limit_stay_on_the_host(device_bytes, cache_bytes, create_loader):
    expected = load_epochs(create_loader(0))
    loader = create_loader(device_bytes, cache_bytes)
    torch.testing.assert_close(load_epochs(loader), expected, atol=0, rtol=0)
    assert loader._packed_images is None


def test_resumed_epoch_yields_the_remaining_batches(create_loader):
    loader = create_loader(1e9)
    rng_state = loader.get_rng_state()
    expected = torch.cat([batch.images for batch in loader][2:])
    actual = torch.cat([batch.images for batch in loader.iterate_epoch(2, rng_state)])
    torch.testing.assert_close(actual, expected, atol=1, rtol=0)

"""Tests for the sampling, normalization and caching of the array and file loaders."""

import numpy as np
import pytest
import torch
from helpers import create_learner, train_tasks
from loader_helpers import PIXEL_TOLERANCE, create_noise, create_transform
from PIL import Image

from utils.engine.loader import LoaderFactory, files
from utils.engine.loader.base import Sampling

CPU = torch.device("cpu")
IMAGES = create_noise(11, 20, 30)


def create_sampling():
    return Sampling(np.random.default_rng(0))


@pytest.fixture
def image_paths(tmp_path):
    """Return the paths of `IMAGES` as PNG files."""
    paths = [str(tmp_path / f"{index}.png") for index in range(len(IMAGES))]
    for image, path in zip(IMAGES, paths, strict=True):
        Image.fromarray(image).save(path)
    return np.array(paths)


def test_large_image_is_cached_downscaled_with_similar_pixels(tmp_path):
    image = Image.fromarray(create_noise(6, 8)).resize((2000, 1500), Image.Resampling.BICUBIC)
    path = str(tmp_path / "large.jpg")
    image.save(path, quality=95)
    transform = create_transform(normalize=False)
    factory = LoaderFactory(transform, 1, CPU)
    train_loader = factory.create_loader(np.array([path]), np.zeros(1), create_sampling(), 1e9)
    list(train_loader)
    assert train_loader._cache[0].shape == (188, 250, 3)
    (batch,) = factory.create_loader(np.array([path]), np.zeros(1))
    actual = 255 * batch.images[0].permute(1, 2, 0).numpy()
    assert np.abs(actual - transform.center_crop_image(np.array(image))).mean() < 2


@pytest.mark.parametrize(("normalize", "expected"), [(True, [3, 5 / 3, 1]), (False, [1, 1, 1])])
def test_normalization_uses_backbone_mean_and_std(normalize, expected):
    factory = LoaderFactory(create_transform(normalize=normalize), 4, CPU)
    (batch,) = factory.create_loader(np.full((1, 8, 8, 3), 255, np.uint8), np.zeros(1))
    assert batch.images.mean((0, 2, 3)).tolist() == pytest.approx(expected)


@pytest.mark.parametrize("thread_count", [1, 3])
def test_file_and_array_loaders_yield_same_epochs(image_paths, thread_count):
    factory = LoaderFactory(create_transform(normalize=False), 4, CPU, thread_count)
    array_loader = factory.create_loader(IMAGES, np.arange(11), create_sampling())
    file_loader = factory.create_loader(image_paths, np.arange(11), create_sampling())
    orders = []
    for _ in range(2):
        batches = list(array_loader)
        assert [batch.is_full for batch in batches] == [True, True, False]
        for expected, actual in zip(batches, file_loader, strict=True):
            assert torch.equal(actual.labels, expected.labels)
            tolerance = PIXEL_TOLERANCE / 255
            torch.testing.assert_close(actual.images, expected.images, atol=tolerance, rtol=0)
        orders.append(torch.cat([batch.labels for batch in batches]).tolist())
    assert orders[0] != orders[1]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(11))


@pytest.mark.parametrize(
    ("cache_bytes", "read_count"), [(1e6, 11), (5 * IMAGES[0].nbytes, 17), (0, 22)]
)
def test_files_that_fit_cache_are_decoded_once(image_paths, cache_bytes, read_count, monkeypatch):
    read_paths = []
    read_image = files.read_image

    def record_read(path, **options):
        read_paths.append(path)
        return read_image(path, **options)

    monkeypatch.setattr(files, "read_image", record_read)
    factory = LoaderFactory(create_transform(), 4, CPU)
    loader = factory.create_loader(image_paths, np.arange(11), create_sampling(), cache_bytes)
    assert len([*loader, *loader]) == 6
    assert len(read_paths) == read_count


@pytest.mark.parametrize(
    ("protocol", "flipped_fraction"),
    [
        ({"dataset": "cifar224"}, 0.5),
        ({"dataset": "cifar224", "flip": False}, 0),
        ({"dataset": "digits"}, 0),
        ({"dataset": "folder"}, 0),
        ({"dataset": "folder", "flip": True}, 0.5),
    ],
)
def test_flip_defaults_to_true_only_for_natural_image_benchmarks(protocol, flipped_fraction):
    gradients = np.broadcast_to(np.arange(32, dtype=np.uint8)[:, None] * 8, (400, 32, 32, 3))
    factory = LoaderFactory(create_transform(8, **protocol), 400, CPU)
    (batch,) = factory.create_loader(gradients, np.zeros(400), create_sampling())
    is_flipped = batch.images[:, 0, 0, 0] > batch.images[:, 0, 0, -1]
    assert is_flipped.float().mean() == pytest.approx(flipped_fraction, rel=0.15)


@pytest.mark.parametrize("augmented_fraction", [0, 0.5])
@pytest.mark.parametrize("use_files", [False, True])
def test_unaugmented_fraction_gets_test_transform(augmented_fraction, use_files, image_dataset):
    learner, data = create_learner("iprompt_plus", image_dataset, batch_size=14)
    train_tasks(learner, data, task_count=1)
    images, labels = learner.task_images()
    if not use_files:
        images = np.stack([Image.open(path).resize((32, 32)) for path in images])
    (test_batch,) = learner.create_eval_loader((images, labels))
    (batch,) = learner.task_loader((images, labels), shuffle=False, augmented=augmented_fraction)
    is_unaugmented = (batch.images == test_batch.images).flatten(1).all(1)
    assert is_unaugmented.float().mean() == 1 - augmented_fraction


@pytest.mark.parametrize(("balance", "expected_counts"), [(None, [11, 11]), (False, [20, 2])])
def test_new_classes_of_custom_dataset_are_balanced(balance, expected_counts, image_dataset):
    learner, data = create_learner("linear_probe", image_dataset, balance=balance)
    train_tasks(learner, data, task_count=1)
    labels = np.repeat(
        [0, 2, 3], [3, 20, 2]
    )  # class 0 stands for exemplars, which are not balanced
    loader = learner.task_loader((np.zeros((25, 8, 8, 3), np.uint8), labels))
    epoch_labels = np.concatenate([batch.labels for batch in loader])
    assert np.bincount(epoch_labels).tolist() == [3, 0, *expected_counts]

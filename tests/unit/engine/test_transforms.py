"""Tests for `Transform` against torchvision's transforms on PIL images, which PILOT uses."""

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from loader_helpers import PIXEL_TOLERANCE, create_noise, create_transform
from PIL import Image
from scipy.stats import ks_2samp
from torchvision.transforms import InterpolationMode, RandomResizedCrop
from torchvision.transforms import functional as TF

from utils.engine.loader.transforms import DRAWS_PER_IMAGE, MAX_RESIZE_ELONGATION

HYPOTHESIS_SETTINGS = settings(max_examples=40, derandomize=True, deadline=None)


def assert_pixels_close(expected, single_image, batch):
    """Compare a result [H, W, 3] and a result [1, 3, H, W] with the PIL image `expected`."""
    for actual in (single_image, batch[0].permute(1, 2, 0).numpy()):
        assert np.abs(actual.astype(int) - np.asarray(expected)).max() <= PIXEL_TOLERANCE


@HYPOTHESIS_SETTINGS
@given(st.integers(1, 150), st.integers(1, 150), st.integers(0, 999))
def test_random_crop_matches_torchvision(height, width, seed):
    transform = create_transform()
    image = create_noise(height, width)
    draws = np.random.default_rng(seed).random((1, DRAWS_PER_IMAGE))
    boxes = transform.sample_boxes(np.array([[height, width]]), draws)
    *box, flip = boxes[0].tolist()
    expected = TF.resized_crop(Image.fromarray(image), *box, [56, 56])
    expected = TF.hflip(expected) if flip else expected
    batch = transform.crop_batch(torch.from_numpy(image[None]), torch.from_numpy(boxes))
    assert_pixels_close(expected, transform.crop_image(image, boxes[0]), batch)


@HYPOTHESIS_SETTINGS
@given(
    st.integers(8, 150),
    st.integers(8, 150),
    st.sampled_from(
        [
            ("pilot", "cifar224", 64, InterpolationMode.BICUBIC),
            ("coda", "imagenetr", 64, InterpolationMode.BILINEAR),
            ("coda", "cifar224", 56, InterpolationMode.BILINEAR),
        ]
    ),
)
def test_center_crop_matches_torchvision(height, width, case):
    assume(height <= MAX_RESIZE_ELONGATION * width)  # the next test covers taller images
    transforms, dataset, short_side, interpolation = case
    transform = create_transform(transforms=transforms, dataset=dataset)
    image = create_noise(height, width)
    expected = TF.center_crop(TF.resize(Image.fromarray(image), short_side, interpolation), 56)
    batch = transform.center_crop_batch(torch.from_numpy(image[None]))
    assert_pixels_close(expected, transform.center_crop_image(image), batch)


@pytest.mark.parametrize(
    "shape",
    [
        (1, 300),
        (300, 1),
        (9, 400),
        (2000, 100),
        pytest.param(
            (129, 8),
            marks=pytest.mark.xfail(
                reason="Pillow 13.1 orders its two resize passes differently for the center "
                "window, which changes how bicubic overshoot is clipped"
            ),
        ),
    ],
)
def test_center_crop_of_elongated_image_matches_torchvision(shape):
    image = create_noise(*shape)
    expected = TF.center_crop(TF.resize(Image.fromarray(image), 64, InterpolationMode.BICUBIC), 56)
    actual = create_transform().center_crop_image(image)
    assert np.abs(actual - np.asarray(expected, int)).max() <= PIXEL_TOLERANCE


def test_center_crop_of_elongated_image_resizes_only_center_window():
    crop = create_transform(224).center_crop_image(np.full((1, 20000, 3), 77, np.uint8))
    assert crop.base is None  # the fully resized image would take gigabytes
    assert np.array_equal(crop, np.full((224, 224, 3), 77))


@pytest.mark.parametrize("shape", [(32, 32), (375, 500), (20, 400)])
@pytest.mark.parametrize(("transforms", "min_area"), [("pilot", 0.05), ("coda", 0.08)])
def test_box_distribution_matches_torchvision(shape, transforms, min_area):
    torch.manual_seed(0)
    box_count = 2000
    image = torch.empty(3, *shape)
    arguments = image, (min_area, 1), (3 / 4, 4 / 3)
    expected = np.array([RandomResizedCrop.get_params(*arguments) for _ in range(box_count)])
    draws = np.random.default_rng(0).random((box_count, DRAWS_PER_IMAGE))
    shapes = np.tile(shape, (box_count, 1))
    actual = create_transform(transforms=transforms).sample_boxes(shapes, draws)

    def list_marginals(boxes):
        """Return the top, left, height, width and aspect ratio of all boxes."""
        return [*boxes.T[:4], boxes[:, 2] / boxes[:, 3]]

    for samples in zip(list_marginals(actual), list_marginals(expected), strict=True):
        assert ks_2samp(*samples, method="asymp").pvalue > 0.001
    assert actual[:, 4].mean() == pytest.approx(0.5, abs=0.04)

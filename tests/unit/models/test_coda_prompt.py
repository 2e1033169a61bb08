"""Tests for CODA-Prompt's components, penalty and schedule against their definitions."""

import pytest
import torch
import torch.nn.functional as F
from model_helpers import compute_prefixed_features, create_images, create_random_network

from backbone.vit_coda_prompt import ComponentPool
from models import coda_prompt


def test_components_are_weighted_by_cosines_of_attended_query(image_dataset):
    network = create_random_network("coda_prompt", image_dataset)
    images = create_images()
    for image, features in zip(images, network(images)["features"], strict=True):
        query = network.backbone(image[None])
        prefixes = {}
        for index, pool in enumerate(network.pools):
            weights = F.cosine_similarity(query * pool.attention(), pool.keys())
            pairs = zip(weights, pool.prompts(), strict=True)
            prefixes[index] = sum(weight * prompt for weight, prompt in pairs)
        expected = compute_prefixed_features(network.backbone, image, prefixes)
        torch.testing.assert_close(features, expected, atol=1e-4, rtol=0)


def test_orthogonality_penalty_covers_only_initialized_rows():
    pool = ComponentPool(size=4, length=2, width=3)
    for parameter in (pool.prompts, pool.keys, pool.attention):
        parameter.init_orthonormal_rows(slice(0, 1))
        parameter.init_orthonormal_rows(slice(1, 2))
    assert pool.compute_orthogonality_penalty().item() == pytest.approx(0, abs=1e-10)
    pool.keys.open(slice(1, 2), pool.keys()[0].detach())
    # The 2 x 2 Gram matrix of the keys now has ones in both off-diagonal entries.
    assert pool.compute_orthogonality_penalty().item() == pytest.approx(2 / 4)


def test_schedule_is_quarter_cosine_delayed_by_one_epoch():
    def list_rates(epoch_count):
        values = {"model_name": "coda_prompt", "tuned_epoch": epoch_count}
        return coda_prompt.Settings.parse(values).schedule(0).rates

    assert list_rates(1) == [0.001]
    assert list_rates(3) == pytest.approx([0.001, 0.001, 0.0007126], rel=1e-3)  # cos 44.55°
    assert list_rates(20)[-1] == pytest.approx(0.0000974, rel=1e-3)  # cos 84.41°

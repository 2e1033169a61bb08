"""Tests for MVP's forward pass and losses against their definitions."""

import math

import pytest
import torch
import torch.nn.functional as F
from data_helpers import STREAM_SETTINGS
from helpers import create_learner, randomise

from models import mvp
from utils.engine.loader import Batch


@pytest.fixture
def learner(image_dataset):
    """Return MVP with random parameters and selection counts, after four classes."""
    learner, _ = create_learner("mvp", image_dataset, **STREAM_SETTINGS)
    learner._total_classes = 4
    randomise(learner._network).counts.copy_(torch.arange(10) % 3 / 8)
    return learner


def create_batch():
    images = torch.randn(6, 3, 32, 32) + 3 * torch.randn(6, 3, 1, 1)
    return Batch(images, torch.tensor([0, 1, 1, 3, 1, 0]))


@torch.no_grad()
def test_forward_appends_prompt_tokens_per_block_and_masks_logits(learner):
    network = learner._network
    vit = network.backbone
    images = create_batch().images
    for image, logits in zip(images, network(images)["logits"], strict=True):
        x = query = vit.embed(image[None])
        for block in vit.blocks[:-1]:
            query = block(query)
        distances = 1 - F.cosine_similarity(query[:, 0], network.keys)
        index = (distances * (1 + network.counts)).argmin()
        prompts = [*network.general[:, 0], *network.experts[:, index], x[0, :0]]
        for block, prompt in zip(vit.blocks, prompts, strict=True):
            x = block(torch.cat([x, prompt[None]], dim=1))[:, : x.shape[1]]
        expected = network.fc(vit.norm(x[0, 0])) * 2 * network.masks[index].sigmoid()
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


def test_key_loss_matches_worked_example():
    # Orthogonal keys have distance 1. The images select key 0 (mass 1) and key 1 (mass 2).
    distances = torch.tensor([[0.2, 9.0], [9.0, 0.6]])
    loss = mvp.compute_key_loss(torch.eye(2), distances, torch.eye(2), torch.tensor([0.0, 1.0]))
    key_term = (2 + math.e + math.exp(0.5)) / 4
    query_term = (math.exp(0.2) + math.exp(0.3)) / 2
    assert loss.item() == pytest.approx(-math.log(key_term / (key_term + query_term) + 1e-6))


def test_loss_matches_reference_with_per_sample_gradients(learner):
    network = learner._network
    batch = create_batch()
    outputs = network(batch.images)
    weight = network.fc.weight.weight
    counts = network.counts.clone()
    sample_losses = F.cross_entropy(outputs["logits"][:, :4], batch.labels, reduction="none")
    (batch_gradient,) = torch.autograd.grad(sample_losses.mean(), weight, retain_graph=True)
    terms = []
    for index, label in enumerate(batch.labels):
        (gradient,) = torch.autograd.grad(sample_losses[index], weight, retain_graph=True)
        ignore_score = 1 - F.cosine_similarity(gradient[label], batch_gradient[label], dim=0)
        features = outputs["features"][index]
        scaled = features / (1 - F.cosine_similarity(weight[label], features, dim=0) + 0.5)
        loss = F.cross_entropy((network.fc(scaled) * outputs["mask"][index])[:4], label)
        terms.append(0.5 * loss + 0.5 * ignore_score**2 * loss)
    key_term = mvp.compute_key_loss(
        network.keys, outputs["distances"], outputs["selection"], counts
    )
    expected = torch.stack(terms).mean() + key_term
    torch.testing.assert_close(learner.loss(batch), expected, atol=1e-4, rtol=1e-4)
    assert torch.equal(network.counts - counts, outputs["selection"].sum(0))

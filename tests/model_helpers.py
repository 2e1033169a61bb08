"""Inputs and reference implementations that the tests of several methods share."""

import numpy as np
import pytest
import torch
from helpers import create_learner, randomise, train_tasks
from scipy.special import log_softmax, softmax

from backbone.statistics import ClassStatistics


def mark_slow_except(values, *fast_values):
    """Return pytest parameters for `values`, of which all but `fast_values` are marked slow."""
    return [
        value if value in fast_values else pytest.param(value, marks=pytest.mark.slow)
        for value in values
    ]


def create_blobs(samples_per_class=30, width=5):
    """Return the features and sorted labels of four Gaussian classes with a shared covariance."""
    torch.manual_seed(0)
    labels = torch.arange(4).repeat_interleave(samples_per_class)
    noise = torch.randn(len(labels), width) @ torch.randn(width, width)
    return noise + torch.randn(4, width)[labels], labels


def create_statistics(features, labels, rank=0):
    """Return `ClassStatistics` of four classes that contain `features`."""
    statistics = ClassStatistics(features.shape[1], 4, features.device, rank, dtype=features.dtype)
    statistics.add(features, labels)
    return statistics


def assert_statistics_close(actual, expected):
    """Compare counts, means and covariances. The signs of the stored axes are arbitrary."""

    def list_moments(statistics):
        class_covariances = statistics.axes.mT @ statistics.axes
        return [statistics.counts, statistics.means, statistics.scatter, class_covariances]

    torch.testing.assert_close(list_moments(actual), list_moments(expected), atol=0.01, rtol=1e-3)


def create_images():
    """Return six noise images with different mean colors, so that their queries differ."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(6, 3, 32, 32, generator=generator)
    return noise + 3 * torch.randn(6, 3, 1, 1, generator=generator)


def create_random_network(name, image_dataset, **overrides):
    """Return the network of learner `name`, with random values in all trainable parameters."""
    learner, _ = create_learner(name, image_dataset, **overrides)
    return randomise(learner._network)


def get_first_test_batch(learner):
    """Return the first test batch of the first task."""
    return next(iter(learner.get_context().evaluator.get_loaders(1)[0]))


def extract_training_features(learner):
    """Return the features and labels of all training images, without the learner's caches."""
    images, labels = learner.get_class_samples(slice(0, learner.settings.nb_classes))
    inputs = torch.cat([batch.images for batch in learner.create_eval_loader((images, labels))])
    with torch.no_grad():
        return learner._network(inputs)["features"], torch.from_numpy(labels)


def compute_prefixed_features(vit, image, prefixes):
    """Return the class token of `image` by explicit attention.

    `prefixes` maps a block index to the key and value prefixes [2, L, D].
    """
    x = vit.embed(image[None])[0]
    for index, block in enumerate(vit.blocks):
        q, k, v = block.attn.qkv(block.norm1(x)).chunk(3, -1)
        if index in prefixes:
            k = torch.cat([prefixes[index][0], k])
            v = torch.cat([prefixes[index][1], v])
        heads = zip(*(tensor.chunk(block.attn.heads, -1) for tensor in (q, k, v)), strict=True)
        outputs = [
            (queries @ keys.T / queries.shape[1] ** 0.5).softmax(-1) @ values
            for queries, keys, values in heads
        ]
        x = x + block.attn.proj(torch.cat(outputs, -1))
        x = x + block.mlp(block.norm2(x))
    return vit.norm(x[0])


def compute_cross_entropy(logits, labels):
    """Return the mean cross-entropy, computed with SciPy."""
    return -log_softmax(logits, 1)[np.arange(len(labels)), labels].mean()


def compute_soft_cross_entropy(student, teacher, weights=1.0):
    """Return the distillation loss at temperature 2, computed with SciPy."""
    targets = softmax(teacher / 2, 1) * weights
    return -(targets / targets.sum(1, keepdims=True) * log_softmax(student / 2, 1)).sum(1).mean()


def compute_output_arrays(network, batch):
    """Return the outputs of `network` for `batch` as NumPy arrays."""
    return {key: value.detach().numpy() for key, value in network(batch.images).items()}


def start_second_task(name, image_dataset, **overrides):
    """Return a learner about to train classes 2 and 3, and a batch of those and the exemplars."""
    learner, data = create_learner(name, image_dataset, batch_size=64, init_lr=0.01, **overrides)
    train_tasks(learner, data, task_count=1)
    learner.start_next_task()
    return learner, next(iter(learner.task_loader()))

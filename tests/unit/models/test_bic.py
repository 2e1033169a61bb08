"""Tests for BiC's validation split and bias correction."""

import numpy as np
import pytest
import torch
from helpers import create_learner, randomise, train_tasks
from model_helpers import compute_cross_entropy, compute_output_arrays, start_second_task
from scipy.optimize import minimize

from models import bic


def test_fit_correction_minimizes_objective_and_inverts_known_bias():
    rng = np.random.default_rng(0)
    unbiased = 2 * rng.normal(size=(4000, 4))
    labels = (unbiased + rng.gumbel(size=unbiased.shape)).argmax(1)  # samples softmax(unbiased)
    biased = np.hstack([unbiased[:, :2], 2 * unbiased[:, 2:] + 3])

    def compute_objective(parameters):
        scale, shift = parameters
        logits = np.hstack([biased[:, :2], scale * biased[:, 2:] + shift])
        prior = ((scale - 1) ** 2 + shift**2) / 2
        return len(labels) * compute_cross_entropy(logits, labels) + prior

    actual = bic.fit_correction(torch.tensor(biased), torch.tensor(labels), 2)
    expected = minimize(compute_objective, [1, 0], method="Nelder-Mead").x
    assert actual == pytest.approx(expected, abs=1e-3)
    assert actual == pytest.approx((0.5, -1.5), abs=0.1)


def test_correction_uses_held_out_images_and_changes_only_new_logits(image_dataset, monkeypatch):
    learner, batch = start_second_task("bic", image_dataset)
    train_paths = []
    validation_sets = []
    extract_features = learner.task_features

    def record_validation_set(images):
        validation_sets.append(images)
        return extract_features(images)

    monkeypatch.setattr(learner, "fit", lambda _loss, loader: train_paths.extend(loader.data))
    monkeypatch.setattr(learner, "task_features", record_validation_set)
    monkeypatch.setattr(bic, "fit_correction", lambda *_: (0.5, -1.0))
    expected = compute_output_arrays(randomise(learner._network), batch)["logits"]
    expected[:, 2:4] = 0.5 * expected[:, 2:4] - 1
    learner.train_task()
    ((validation_paths, validation_labels),) = validation_sets
    assert np.bincount(validation_labels).tolist() == [2, 2, 2, 2]
    assert len({*train_paths, *validation_paths}) == len(train_paths) + 8 == 28
    actual = compute_output_arrays(learner._network, batch)["logits"]
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_correction_is_skipped_without_held_out_exemplars(image_dataset, monkeypatch):
    monkeypatch.setattr(bic, "fit_correction", lambda *_: pytest.fail("fitted without old classes"))
    learner, data = create_learner("bic", image_dataset, memory_per_class=1)
    assert train_tasks(learner, data)["grouped"]["old"] > 0


def test_validation_split_leaves_one_training_image_per_class():
    labels = np.array([0, 1, 1, 2, 2, 2, 2])
    is_held_out = bic.sample_validation_mask(labels, 2, np.random.default_rng(0))
    assert np.bincount(labels[is_held_out]).tolist() == [0, 1, 2]

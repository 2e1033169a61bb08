"""Tests for RanPAC's first-task tuning and its ridge head."""

import numpy as np
import torch
import torch.nn.functional as F
from helpers import create_learner, train_tasks
from model_helpers import extract_training_features
from sklearn.linear_model import Ridge

from models import ranpac


def test_adapters_freeze_after_first_task_and_head_equals_ridge_fit(image_dataset, monkeypatch):
    monkeypatch.setattr(ranpac, "select_ridge_penalty", lambda *_: 100.0)
    learner, data = create_learner("ranpac", image_dataset, init_lr=0.01)
    network = learner._network
    train_tasks(learner, data, task_count=1)
    first_task_weight = network.adapters["0"].up.weight.detach().clone()
    train_tasks(learner, data, task_count=2)
    assert first_task_weight.any()
    assert torch.equal(network.adapters["0"].up.weight, first_task_weight)
    features, labels = extract_training_features(learner)
    projected = (features @ network.projection).relu().double().numpy()
    ridge = Ridge(100.0, fit_intercept=False).fit(projected, F.one_hot(labels).numpy())
    np.testing.assert_allclose(
        network.compute_ridge_logits(features), ridge.predict(projected), atol=1e-3
    )


def test_ridge_head_works_without_tuning_or_random_projection(image_dataset):
    learner, data = create_learner("ranpac", image_dataset, tuned_epoch=0, use_RP=False)
    assert train_tasks(learner, data)["top1"] > 80


def test_vpt_tuner_trains_only_prompt_tokens_and_temporary_head(image_dataset):
    learner, data = create_learner("ranpac", image_dataset, tuner="vpt", init_lr=0.01)
    network = learner._network
    initial = {name: value.detach().clone() for name, value in network.named_parameters()}
    train_tasks(learner, data, task_count=1)
    changed_names = {
        name for name, value in network.named_parameters() if not torch.equal(value, initial[name])
    }
    prompt_shapes = {f"{index}.prompt": (5, 64) for index in range(len(network.backbone.blocks))}
    tuner_shapes = {name: value.shape for name, value in network.adapters.named_parameters()}
    assert tuner_shapes == prompt_shapes
    prompt_names = {f"adapters.{name}" for name in prompt_shapes}
    assert changed_names == prompt_names | {"fc.weight.weight", "scale"}

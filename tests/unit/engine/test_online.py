"""Tests for training on a stream."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from data_helpers import STREAM_SETTINGS
from helpers import LEARNERS, create_learner, train_tasks
from model_helpers import mark_slow_except

from utils import factory
from utils.engine.loader import Batch

ONLINE_LEARNERS = [name for name in LEARNERS if factory.learner_class(name).runs_online]


def test_stream_is_one_pass_with_repeated_steps_over_seen_classes(image_dataset):
    learner, data = create_learner("iprompt", image_dataset, **STREAM_SETTINGS, online_iter=2)
    steps = []
    begin_task_calls = []
    compute_loss = learner.loss
    begin_task = learner.begin_task
    learner.loss = lambda batch: steps.append((batch, learner.new_classes)) or compute_loss(batch)
    learner.begin_task = lambda: begin_task_calls.append(True) or begin_task()
    train_tasks(learner, data)
    period_samples = (data.get_task(index).train for index in range(data.nb_tasks))
    paths, labels = map(np.concatenate, zip(*period_samples, strict=True))
    assert sorted(paths) == sorted(data.images.train.data)
    expected_names = [data.class_names[label] for label in labels]
    assert [Path(path).parent.name for path in paths] == expected_names
    assert len(begin_task_calls) == 1
    assert len(steps) == 2 * math.ceil(42 / 4)
    step_pairs = zip(steps[::2], steps[1::2], strict=True)
    for index, ((first, classes), (second, _)) in enumerate(step_pairs):
        stop = 4 * index + 4
        assert first.labels.tolist() == second.labels.tolist() == labels[stop - 4 : stop].tolist()
        assert not torch.equal(first.images, second.images)
        assert list(range(6)[classes]) == sorted(set(labels[:stop]))


@pytest.mark.parametrize("name", ["iprompt", "mvp"])
@pytest.mark.parametrize(("mask", "expected_rows"), [("seen", [0, 1, 2, 3]), ("batch", [1, 3])])
def test_online_mask_selects_head_rows_with_gradients(name, mask, expected_rows, image_dataset):
    learner, _ = create_learner(name, image_dataset, **STREAM_SETTINGS, online_mask=mask)
    learner._total_classes = 4
    learner.loss(Batch(torch.randn(3, 3, 32, 32), torch.tensor([3, 1, 3]))).backward()
    gradient = learner._network.fc.weight.weight.grad
    assert gradient.isfinite().all()
    assert gradient.any(1).nonzero().flatten().tolist() == expected_rows


@pytest.mark.parametrize("name", mark_slow_except(ONLINE_LEARNERS, "iprompt", "mvp"))
def test_resumed_learner_equals_uninterrupted_learner(name, image_dataset):
    precision = "fp16" if name == "iprompt" else "fp32"  # fp16 also has a loss scale to restore
    overrides = STREAM_SETTINGS | {"online_iter": 1, "precision": precision}
    uninterrupted, data = create_learner(name, image_dataset, **overrides)
    train_tasks(uninterrupted, data, task_count=2)
    state = {key: value.clone() for key, value in uninterrupted.create_checkpoint().items()}
    expected_accuracy = train_tasks(uninterrupted, data)
    resumed, data = create_learner(name, image_dataset, **overrides)
    resumed.load_checkpoint(data.task_sizes[:2], state)
    assert train_tasks(resumed, data, task_count=data.nb_tasks - 2) == expected_accuracy
    expected_state = uninterrupted.create_checkpoint()
    torch.testing.assert_close(resumed.create_checkpoint(), expected_state, atol=0, rtol=0)

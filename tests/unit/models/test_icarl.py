"""Tests for iCaRL's schedules."""

import pytest
from helpers import create_learner


def test_first_and_later_tasks_use_separate_schedules(image_dataset):
    overrides = {"init_milestones": [1], "milestones": [2], "lrate_decay": 0.5}
    learner, _ = create_learner(
        "icarl", image_dataset, tuned_epoch=3, weight_decay=0.25, **overrides
    )
    settings = learner.settings.model_copy(update={"lrate": 0.01})
    first = settings.schedule(0)
    assert first.weight_decay == 5e-4
    assert first.rates == pytest.approx([1e-3, 1e-4, 1e-4])
    later = settings.schedule(1)
    assert later.weight_decay == 0.25
    assert later.rates == pytest.approx([0.01, 0.01, 0.005])

"""Tests for the learning rate schedules."""

import pytest

from utils.engine.settings import TrainSettings


@pytest.mark.parametrize(
    ("scheduler", "expected_rates"),
    [("cosine", [1, 0.775, 0.325]), ("constant", [1, 1, 1]), ("steplr", [1, 1, 0.1])],
)
def test_scheduler_gives_expected_rate_for_each_epoch(scheduler, expected_rates):
    values = {"tuned_epoch": 3, "init_lr": 1, "min_lr": 0.1, "init_milestones": [2]}
    settings = TrainSettings.parse(values | {"model_name": "iprompt", "scheduler": scheduler})
    assert settings.schedule(0).rates == pytest.approx(expected_rates)

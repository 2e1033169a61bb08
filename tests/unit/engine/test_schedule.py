"""Learning rate schedules."""

from utils.engine.settings import TrainSettings


def test_schedule_computes_each_learning_rate_once(monkeypatch):
    angles = []
    monkeypatch.setattr("math.cos", lambda angle: angles.append(angle) or 1.0)
    TrainSettings(model_name="x", tuned_epoch=50).schedule(0)
    assert len(angles) == 50

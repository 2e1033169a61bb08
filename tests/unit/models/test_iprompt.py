"""Tests for the allocation of I-Prompt's pool rows to tasks."""

from data_helpers import STREAM_SETTINGS
from helpers import create_learner, train_tasks


def test_uneven_pool_uses_all_rows_and_keeps_later_rows_at_zero(image_dataset):
    learner, data = create_learner("iprompt", image_dataset, size=7)
    for used_row_count in (2, 4, 7):
        train_tasks(learner, data, task_count=1)
        expected = [row < used_row_count for row in range(7)]
        for pool in learner._network.pools.values():
            assert pool.prompts().flatten(1).any(1).tolist() == expected


def test_pool_size_can_exceed_embedding_width(image_dataset):
    learner, data = create_learner("iprompt", image_dataset, size=300, tuned_epoch=1)
    train_tasks(learner, data)
    assert learner._network.pools["0"].keys().norm(dim=1).min() > 0.9


def test_all_pool_rows_stay_trainable_on_stream(image_dataset):
    learner, data = create_learner("iprompt", image_dataset, **STREAM_SETTINGS, size=3)
    train_tasks(learner, data, task_count=data.nb_tasks - 1)
    keys = learner._network.pools["0"].keys
    keys_before = keys().detach().clone()
    train_tasks(learner, data, task_count=1)
    assert (keys() != keys_before).any(1).tolist() == [True] * 3

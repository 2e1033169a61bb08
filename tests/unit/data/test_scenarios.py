"""Tests for class orders and task sizes."""

import pytest
from data_helpers import create_index_data_manager, list_training_samples
from helpers import create_learner, train_tasks
from hypothesis import given, settings
from hypothesis import strategies as st

from utils.data.catalogue import create_scenario
from utils.data.scenarios import create_class_order
from utils.engine.settings import ProtocolSettings


def list_task_sizes(protocol, class_count):
    return create_scenario(ProtocolSettings.parse(protocol)).get_task_sizes(class_count)


def test_class_order_matches_pilot():
    assert create_class_order(100, True, 1993)[:10] == [68, 56, 78, 8, 23, 84, 90, 65, 74, 76]
    assert create_class_order(200, True, 1993)[:10] == [168, 136, 51, 9, 183, 101, 171, 99, 42, 159]
    assert create_class_order(4, False, 1993) == [0, 1, 2, 3]


@pytest.mark.parametrize("order", [[4, 0, 3, 1, 2], ["elk", "ant", "dog", "bee", "cat"]])
def test_explicit_class_order_accepts_indices_or_names(order):
    data = create_index_data_manager(class_order=order)
    assert data.class_names == ["elk", "ant", "dog", "bee", "cat"]
    assert list_training_samples(data)[-1] == list(range(32, 48))


@pytest.mark.parametrize(
    ("protocol", "expected_sizes"),
    [
        ({"init_cls": 50, "increment": 25}, [50, 25, 25]),
        ({"init_cls": 40, "increment": 40}, [40, 40, 20]),
        ({"init_cls": 100}, [100]),
        ({"task_sizes": [10, 30, 5, 40, 15]}, [10, 30, 5, 40, 15]),
    ],
)
def test_task_sizes_follow_protocol(protocol, expected_sizes):
    assert list_task_sizes(protocol, 100) == expected_sizes


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.integers(1, 30), st.integers(0, 60), st.integers(0, 2**32 - 1))
def test_random_tasks_cover_all_classes_with_at_least_two_each(task_count, extra_count, seed):
    protocol = {"random_tasks": task_count, "seed": seed}
    class_count = 2 * task_count + extra_count
    sizes = list_task_sizes(protocol, class_count)
    assert len(sizes) == task_count
    assert sum(sizes) == class_count
    assert min(sizes) >= 2
    assert sizes == list_task_sizes(protocol, class_count)


def test_random_task_sizes_depend_on_seed():
    sizes = {tuple(list_task_sizes({"random_tasks": 5, "seed": seed}, 100)) for seed in range(5)}
    assert len(sizes) == 5


@pytest.mark.parametrize("name", ["iprompt_plus", "simplecil", "ranpac"])
def test_closed_form_heads_learn_single_class_tasks(name, image_dataset):
    learner, data = create_learner(name, image_dataset, init_cls=3, increment=1)
    grouped = train_tasks(learner, data)["grouped"]
    assert [grouped[task] for task in ("03-03", "04-04", "05-05")] == [100, 100, 100]

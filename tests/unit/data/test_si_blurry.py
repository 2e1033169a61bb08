"""Tests for the Si-Blurry stream."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from utils.data.si_blurry import assign_stream, split_into_periods
from utils.engine.settings import ProtocolSettings


@settings(derandomize=True, deadline=None, database=None)
@given(
    class_sizes=st.lists(st.integers(1, 30), min_size=1, max_size=25),
    task_count=st.integers(2, 7),
    disjoint_percent=st.integers(0, 100),
    blurry_percent=st.integers(0, 100),
    random_sizes=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_stream_satisfies_invariants(
    class_sizes, task_count, disjoint_percent, blurry_percent, random_sizes, seed
):
    class_count = len(class_sizes)
    labels = np.repeat(np.arange(class_count), class_sizes)
    protocol = ProtocolSettings(
        stream="si_blurry",
        stream_tasks=task_count,
        disjoint_ratio=disjoint_percent / 100,
        blurry_ratio=blurry_percent / 100,
        random_sizes=random_sizes,
        seed=seed,
    )
    assignment = assign_stream(labels, class_count, protocol)
    sample_to_task = assignment.image_to_task
    class_to_task = assignment.class_to_task
    is_disjoint = assignment.is_disjoint
    assert sorted(assignment.order) == list(range(len(labels)))
    assert (np.diff(sample_to_task[assignment.order]) >= 0).all()
    assert is_disjoint.sum() == class_count * disjoint_percent // 100 // task_count * task_count
    for label in np.flatnonzero(is_disjoint):
        assert len(set(sample_to_task[labels == label])) == 1
    reassigned_count = (sample_to_task != class_to_task[labels]).sum()
    expected_count = blurry_percent / 100 * (~is_disjoint[labels]).sum()
    assert abs(reassigned_count - expected_count) <= 0.5 + 1e-9
    if not random_sizes:
        assert np.ptp(np.bincount(class_to_task, minlength=task_count)) <= 1


def test_task_sizes_depend_on_seed():
    def list_task_sizes(seed):
        protocol = ProtocolSettings(stream="si_blurry", seed=seed)
        assignment = assign_stream(np.arange(1000) % 100, 100, protocol)
        return np.bincount(assignment.image_to_task, minlength=5).tolist()

    sizes = list_task_sizes(1)
    assert sizes == list_task_sizes(1) != list_task_sizes(2)
    assert len(set(sizes)) > 1


@pytest.mark.parametrize(
    ("eval_period", "lengths"), [(10, [12, 8, 12, 3]), (3, [4] * 8 + [3]), (34, [35]), (99, [35])]
)
def test_evaluation_periods_end_at_batch_boundaries(eval_period, lengths):
    assert list(map(len, split_into_periods(np.arange(35), eval_period, batch_size=4))) == lengths

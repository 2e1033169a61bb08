"""Tests for the initialization of `LinearHead` under the `head_init` setting."""

import pytest
import torch
from helpers import create_learner, train_tasks

CLASS_COUNT = 200


def start_next_task(learner, class_count):
    """Start a task of `class_count` classes without data, and return the head's weights."""
    learner.get_context().data.task_sizes.append(class_count)
    learner.start_next_task()
    return learner._network.fc.weight().detach()


def create_wide_head_learner(name, image_dataset, head_init):
    """Return a learner with `CLASS_COUNT` classes, enough to estimate the weights' std."""
    learner, _ = create_learner(name, image_dataset, head_init=head_init)
    return type(learner)(learner.args | {"nb_classes": CLASS_COUNT})


@pytest.mark.parametrize(
    ("name", "expected_std"), [("iprompt", 64**-0.5), ("l2p", 0.02), ("lae", 0.001)]
)
def test_random_head_init_draws_new_rows_with_method_std(name, expected_std, image_dataset):
    learner = create_wide_head_learner(name, image_dataset, "random")
    weight = start_next_task(learner, 100)
    assert weight[:100].std().item() == pytest.approx(expected_std, rel=0.03)
    assert abs(weight[:100].mean().item()) < 0.05 * expected_std
    assert not weight[100:].any()
    assert not learner._network.fc.bias().any()


@pytest.mark.parametrize("name", ["iprompt", "l2p", "lae"])
def test_zero_head_init_leaves_new_rows_at_zero(name, image_dataset):
    learner = create_wide_head_learner(name, image_dataset, "zero")
    assert torch.equal(start_next_task(learner, 100), torch.zeros(CLASS_COUNT, 64))


@pytest.mark.parametrize("head_init", ["zero", "random"])
def test_head_init_preserves_rows_of_earlier_tasks(head_init, image_dataset):
    learner, data = create_learner("iprompt", image_dataset, head_init=head_init, tuned_epoch=1)
    train_tasks(learner, data, task_count=1)
    trained_rows = learner._network.fc.weight()[:2].detach()
    learner.start_next_task()
    weight = learner._network.fc.weight()
    assert torch.equal(weight[:2], trained_rows)
    assert weight.any(1).tolist() == [True] * 2 + [head_init == "random"] * 2 + [False] * 2

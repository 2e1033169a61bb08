"""Tests for the caching of frozen branches' features between evaluations."""

import pytest
from helpers import create_learner, train_tasks


@pytest.mark.parametrize(("name", "uncached_branch_count"), [("ease", 1), ("der", 2)])
def test_frozen_branch_encodes_each_test_image_once(name, uncached_branch_count, image_dataset):
    """DER also reruns the branch that it has just frozen, whose dtype may have changed."""
    learner, data = create_learner(name, image_dataset)
    train_tasks(learner, data, task_count=2)
    learner.incremental_train(data)
    batch_sizes = []
    for vit in [learner._network.backbone, *getattr(learner._network, "earlier", [])]:
        vit.blocks[-1].register_forward_hook(
            lambda _module, _inputs, output: batch_sizes.append(len(output))
        )
    learner.eval_task()
    # There are 12 test images of earlier tasks, and 6 new ones for all 3 branches.
    assert sum(batch_sizes) == 12 * uncached_branch_count + 6 * 3

"""Tests for LAE's initial freezing and moving average."""

import torch
from helpers import create_learner, train_tasks


def test_prefix_is_frozen_in_first_epoch_and_then_averaged(image_dataset):
    learner, data = create_learner("lae", image_dataset, ema_decay=0.75, batch_size=64, init_lr=0.1)
    network = learner._network
    initial = [parameter.clone() for parameter in network.tuners.parameters()]
    train_tasks(learner, data, task_count=1)  # two steps, of which the first trains only the head
    trained = list(network.tuners.parameters())
    assert not torch.allclose(trained[0], initial[0])
    expected = [0.75 * old + 0.25 * new for old, new in zip(initial, trained, strict=True)]
    torch.testing.assert_close(list(network.averaged.parameters()), expected)

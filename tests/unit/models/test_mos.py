"""Tests for the adapter merging and retrieval of MOS."""

from helpers import create_learner, randomise, train_tasks
from model_helpers import get_first_test_batch
from torch.testing import assert_close

from utils.engine.loader import Batch


def test_full_momentum_sets_new_adapters_to_mean_of_earlier_ones(image_dataset):
    learner, data = create_learner("mos", image_dataset, init_lr=0.05, adapter_momentum=1)
    train_tasks(learner, data, task_count=2)
    first, second = (list(tuners.parameters()) for tuners in learner._network.adapters)
    assert_close(second, first)
    randomise(learner._network.adapters[1])
    train_tasks(learner, data)
    third = list(learner._network.adapters[2].parameters())
    assert_close(third, [(a + b) / 2 for a, b in zip(first, second, strict=True)])


def test_adapters_are_retrieved_iteratively_from_predictions(image_dataset):
    learner, data = create_learner("mos", image_dataset, ensemble=False)
    train_tasks(learner, data)
    network = learner._network
    randomise(network.adapters.requires_grad_(), scale=1.0)
    batch = get_first_test_batch(learner)
    batch_logits = learner.logits(Batch(batch.images, batch.labels))
    retrieved_tasks = set()
    for image, actual in zip(batch.images.split(1), batch_logits, strict=True):
        logits = network.prototypes(network.backbone(image, network.adapters[0]))
        for _ in range(4):
            task = int(logits.argmax()) // 2
            retrieved_tasks.add(task)
            logits = network.fc(network.backbone(image, network.adapters[task]))
        assert_close(actual, logits[0], atol=1e-4, rtol=1e-4)
    assert len(retrieved_tasks) > 1

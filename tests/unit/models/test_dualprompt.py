"""Tests for DualPrompt's expert selection against its definition."""

import torch
import torch.nn.functional as F
from helpers import create_learner, train_tasks
from model_helpers import compute_prefixed_features, create_images, create_random_network


def test_training_uses_current_expert_and_evaluation_uses_nearest_trained_key(image_dataset):
    network = create_random_network("dualprompt", image_dataset)
    images = create_images()
    queries = network.backbone(images)
    network.keys.weight.data[:3] = queries[:3]  # key 2 is nearest to image 2, but is untrained
    network.slot.fill_(1)
    cosines = F.cosine_similarity(queries[:, None], network.keys()[:2], dim=-1)
    nearest_indices = cosines.argmax(1).tolist()
    assert set(nearest_indices) == {0, 1}
    for is_training, expert_indices in ((True, [1] * 6), (False, nearest_indices)):
        expected = []
        for image, index in zip(images, expert_indices, strict=True):
            prefixes = dict(enumerate([*network.general, *network.experts()[index]]))
            expected.append(compute_prefixed_features(network.backbone, image, prefixes))
        actual = network.train(is_training)(images)["features"]
        torch.testing.assert_close(actual, torch.stack(expected), atol=1e-4, rtol=0)


def test_new_expert_copies_previous_prompt_but_not_its_key(image_dataset):
    learner, data = create_learner("dualprompt", image_dataset)
    train_tasks(learner, data, task_count=1)
    learner.start_next_task()
    network = learner._network
    assert torch.equal(network.experts()[1], network.experts()[0])
    assert not torch.equal(network.keys()[1], network.keys()[0])

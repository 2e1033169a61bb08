"""Tests for L2P's prompt selection against its definition."""

import torch
import torch.nn.functional as F
from model_helpers import create_images, create_random_network


def test_features_average_outputs_of_selected_prompts(image_dataset):
    network = create_random_network("l2p", image_dataset, top_k=2)
    vit = network.backbone
    images = create_images()
    outputs = network(images)
    similarities = []
    for image, features in zip(images, outputs["features"], strict=True):
        selected = F.cosine_similarity(vit(image[None]), network.keys).topk(2)
        tokens = vit.embed(image[None])[0]
        prompts = network.prompts[selected.indices].flatten(0, 1) + vit.stem.pos_embed[0, 0]
        x = torch.cat([tokens[:1], prompts, tokens[1:]])[None]
        for block in vit.blocks:
            x = block(x)
        torch.testing.assert_close(features, vit.norm(x)[0, 1:11].mean(0), atol=1e-4, rtol=0)
        similarities.append(selected.values.sum())
    torch.testing.assert_close(outputs["penalty"], -0.1 * torch.stack(similarities).mean())


def test_batchwise_prompt_selection_applies_only_in_training(image_dataset):
    network = create_random_network("l2p", image_dataset, size=3, top_k=1, batchwise_prompt=True)
    cosines = torch.tensor([[0.2, 0.1, -0.9], [0.2, 0.1, -0.9], [-1.0, 1.0, 0.0]])
    assert network.train().select_prompts(cosines).flatten().tolist() == [0, 0, 0]
    assert network.eval().select_prompts(cosines).flatten().tolist() == [0, 0, 1]

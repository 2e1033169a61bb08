"""Tests for the networks of I-Prompt's ablations."""

import torch
import torch.nn.functional as F
from model_helpers import compute_prefixed_features, create_images, create_random_network


def test_matching_ablation_builds_one_prefix_from_mean_cosines(image_dataset):
    network = create_random_network("ablation_matching", image_dataset, prompt_layers=[0])
    images = create_images()[:1]
    vit = network.backbone
    pool = network.pools["0"]
    block = vit.blocks[0]
    patch_keys = block.attn.qkv(block.norm1(vit.embed(images))).chunk(3, -1)[1][0, 1:]
    weights = F.cosine_similarity(patch_keys[:, None], pool.keys(), dim=-1).mean(0)
    prefix = (weights[:, None, None, None] * pool.prompts()).sum(0)
    expected = compute_prefixed_features(vit, images[0], {0: prefix})
    torch.testing.assert_close(network(images)["features"][0], expected, atol=1e-4, rtol=0)


def test_token_level_ablation_adds_expert_prompt_to_patch_tokens(image_dataset):
    network = create_random_network("ablation_token_level", image_dataset, e_prompt_layer_idx=[1])
    images = create_images()
    features = network.train()(images)["features"]
    shift = torch.cat([torch.zeros(64), *network.experts()[0, 0].sum(1)])

    def shift_patch_tokens(_module, _inputs, output):
        return torch.cat([output[:, :1], output[:, 1:] + shift], 1)

    network.backbone.blocks[1].attn.qkv.register_forward_hook(shift_patch_tokens)
    torch.testing.assert_close(features, network.backbone(images), atol=1e-4, rtol=0)

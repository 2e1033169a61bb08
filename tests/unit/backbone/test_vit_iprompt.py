"""Tests for I-Prompt's network against the paper's equations and timm's ViT."""

import pytest
import torch
from helpers import randomise
from timm_helpers import create_timm_vit

from backbone.vit import ViT
from backbone.vit_iprompt import IPromptNet


def compute_reference_features(model, network, image, layers, row_count, sum_before_norm):
    """Evaluate Eq. 4, Fig. 2 and Eq. 9 with loops over tokens, heads and pool rows."""
    x = list(model._pos_embed(model.patch_embed(image[None]))[0])
    for index, block in enumerate(model.blocks):
        projections = [block.attn.qkv(block.norm1(token)).chunk(3) for token in x]
        q, k, v = map(list, zip(*projections, strict=True))
        if index in layers:
            keys = network.pools[str(index)].keys()[:row_count]
            prompts = network.pools[str(index)].prompts()
            cosines = {}
            for i in range(1, len(x)):
                cosines[i] = [k[i] @ key / k[i].norm() / key.norm() for key in keys]
                for row, weight in enumerate(cosines[i]):
                    for key_prompt, value_prompt in zip(*prompts[row], strict=True):
                        k[i] = k[i] + weight * key_prompt
                        v[i] = v[i] + weight * value_prompt
        head_dim = block.attn.head_dim
        for i in range(len(x)):
            head_outputs = []
            for start in range(0, len(q[i]), head_dim):
                head = slice(start, start + head_dim)
                scores = torch.stack([q[i][head] @ key[head] / head_dim**0.5 for key in k])
                pairs = zip(scores.softmax(0), v, strict=True)
                head_outputs.append(sum(weight * value[head] for weight, value in pairs))
            x[i] = x[i] + block.ls1(block.attn.proj(torch.cat(head_outputs)))
            x[i] = x[i] + block.ls2(block.mlp(block.norm2(x[i])))
    row_weights = network.importance()[:row_count]
    scores = torch.stack([row_weights @ torch.stack(values) for values in cosines.values()])
    x = x if sum_before_norm else [model.norm(token) for token in x]
    pairs = zip(scores.softmax(0), x[1:], strict=True)
    total = x[0] + sum(importance * token for importance, token in pairs)
    return model.norm(total) if sum_before_norm else total


@pytest.mark.parametrize(("length", "sum_before_norm"), [(2, True), (4, False)])
@torch.no_grad()
def test_features_match_per_token_reference(length, sum_before_norm):
    layers = [0, 2]
    row_count = 4
    vit = ViT(create_timm_vit(), "test_vit", torch.float64)
    network = IPromptNet(vit, 3, layers, 6, length, True, sum_before_norm)
    randomise(network.double(), scale=1)
    for name, parameter in network.named_parameters():
        if name.startswith(("pools", "importance")):
            parameter[row_count:] = 0  # the rows of a later task
    images = torch.randn(2, 3, 48, 48, dtype=torch.float64)
    model = create_timm_vit().double()
    expected = [
        compute_reference_features(model, network, image, layers, row_count, sum_before_norm)
        for image in images
    ]
    actual = network(images)["features"]
    torch.testing.assert_close(actual, torch.stack(expected), atol=1e-10, rtol=0)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("test_vit", {}),
        ("test_vit", {"qk_norm": True, "reg_tokens": 2, "pre_norm": True}),
        ("vit_tiny_patch16_224", {"img_size": 64, "depth": 2}),
        ("deit3_small_patch16_224", {"depth": 2}),
        ("vit_small_patch14_reg4_dinov2", {"img_size": 42, "depth": 2}),
    ],
)
@torch.no_grad()
def test_zero_prompts_give_timm_features(name, options):
    vit = ViT(create_timm_vit(name, **options), name)
    images = torch.randn(3, 3, vit.img_size, vit.img_size)
    expected = create_timm_vit(name, **options)(images)
    network = IPromptNet(vit, 3, [0, 1], 5, 2, token_importance=False)
    network.pools["0"].keys.init_orthonormal_rows(slice(0, 5))
    torch.testing.assert_close(network(images)["features"], expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(vit(images), expected, atol=1e-4, rtol=0)

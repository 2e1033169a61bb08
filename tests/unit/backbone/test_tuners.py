"""Tests for the default attention of `Tuner`."""

import torch

from backbone.tuners import Tuner


def test_bf16_attention_matches_fused_fp32_kernel():
    q, k, v = torch.randn(3, 2, 4, 9, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
    expected = Tuner().attend(q.float(), k.float(), v.float())
    torch.testing.assert_close(Tuner().attend(q, k, v).float(), expected, atol=0.03, rtol=0)

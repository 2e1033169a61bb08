"""Tests for `OneDnnLinear` against `nn.Linear`."""

import pytest
import torch
from torch import nn

from backbone.onednn_linear import IS_FASTER_BY_DTYPE, OneDnnLinear


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="requires oneDNN")
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_outputs_and_first_two_derivatives_match_linear(bias, dtype, monkeypatch):
    if dtype == torch.bfloat16 and not IS_FASTER_BY_DTYPE[dtype]:
        pytest.skip("requires a CPU with bf16")
    monkeypatch.setitem(IS_FASTER_BY_DTYPE, dtype, True)
    torch.manual_seed(0)
    linear = nn.Linear(5, 3, bias, dtype=dtype)
    onednn_linear = OneDnnLinear(linear)
    x = torch.randn(2, 4, 5, dtype=dtype, requires_grad=True)

    def compute_derivatives(layer):
        output = layer(x[:, :3])
        inputs = [x, *layer.parameters()]
        first = torch.autograd.grad(output.square().sum(), inputs, retain_graph=True)
        differentiable = torch.autograd.grad(output.square().sum(), inputs, create_graph=True)
        squared_norm = sum(gradient.square().sum() for gradient in differentiable)
        return output, first, torch.autograd.grad(squared_norm, inputs)

    tolerances = {"rtol": 0.02, "atol": 0.02} if dtype == torch.bfloat16 else {}
    actual = compute_derivatives(onednn_linear)
    torch.testing.assert_close(actual, compute_derivatives(linear), **tolerances)
    assert "OneDnn" in onednn_linear(x).grad_fn.name()

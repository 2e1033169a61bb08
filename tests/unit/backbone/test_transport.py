"""Tests for the entropic optimal transport plan."""

import torch

from backbone.transport import compute_transport_plan


def test_plan_is_accurate_when_costs_far_exceed_regularization():
    plan = compute_transport_plan(torch.tensor([[20.0, 30.0], [30.0, 20.0], [25.0, 25.0]]), 0.02)
    expected = torch.tensor([[2.0, 0], [0, 2], [1, 1]]) / 6
    torch.testing.assert_close(plan, expected, atol=1e-3, rtol=0)

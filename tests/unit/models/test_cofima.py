"""Tests for CoFiMA's Fisher-weighted merge."""

import pytest
import torch

from models import cofima


def test_merge_favors_weights_with_larger_fisher_information():
    old_fisher = torch.tensor([1e-4, 1e-30, 1e-30])
    new_fisher = torch.tensor([1e-30, 1e-4, 1e-30])
    merged = cofima.merge_weights(torch.zeros(3), torch.ones(3), old_fisher, new_fisher, 0.4)
    assert merged.tolist() == pytest.approx([0, 1, 0.4])

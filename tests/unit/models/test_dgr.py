"""Tests for DGR's gradient reweighting."""

import math

import pytest
import torch

from models import dgr


def test_class_weights_match_worked_example():
    weights = dgr.compute_class_weights(torch.tensor([2.0, 6.0, 1.0, 3.0]), 2, 2.0)
    assert weights.tolist() == pytest.approx([0.5, 0.5 / 3, 0.5 / math.e, 0.5 / math.e / 3])

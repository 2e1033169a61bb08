"""Tests for the selection of the ridge penalty."""

import pytest
import torch
import torch.nn.functional as F
from model_helpers import create_blobs, create_statistics

from backbone.ridge import PENALTIES, select_ridge_penalty


@pytest.mark.parametrize("width", [20, 300])
def test_selected_penalty_equals_grid_search_result(width):
    x, labels = create_blobs(width=width)
    x = x.double()
    targets = F.one_hot(labels).double()
    torch.manual_seed(1)
    train, validation = torch.randperm(120).split(96)

    def compute_validation_error(penalty):
        weights = create_statistics(x[train], labels[train]).ridge(penalty)
        return (x[validation] @ weights - targets[validation]).square().sum()

    torch.manual_seed(1)
    assert select_ridge_penalty(x, targets) == min(PENALTIES, key=compute_validation_error)

"""Selects the penalty of a ridge regression."""

import torch
from torch import Tensor

PENALTIES = [10.0**power for power in range(-8, 9)]


def select_ridge_penalty(x: Tensor, y: Tensor) -> float:
    """Return the penalty with the least squared error on a held-out 20% of `x` and `y`."""
    order = torch.randperm(len(x)).to(x.device)
    train_indices, validation_indices = order.tensor_split([max(1, int(0.8 * len(x)))])
    # One eigendecomposition, of the smaller of the two Gram matrices, serves every penalty.
    x_train = x[train_indices]
    if len(x_train) < x_train.shape[1]:
        eigenvalues, eigenvectors = torch.linalg.eigh(x_train @ x_train.T)
        left = x[validation_indices] @ x_train.T @ eigenvectors
        right = eigenvectors.T @ y[train_indices]
    else:
        eigenvalues, eigenvectors = torch.linalg.eigh(x_train.T @ x_train)
        left = x[validation_indices] @ eigenvectors
        right = eigenvectors.T @ (x_train.T @ y[train_indices])

    def compute_error(penalty: float) -> float:
        predictions = left / (eigenvalues.clamp(min=0) + penalty) @ right
        return (predictions - y[validation_indices]).square().sum().item()

    return min(PENALTIES, key=compute_error)

"""Optimal transport between two sets of classes."""

import numpy as np
import torch
from torch import Tensor


def compute_transport_plan(costs: Tensor, regularization: float) -> Tensor:
    """Return the Sinkhorn plan for `costs` between uniform distributions.

    It is computed in the log domain, so that a small entropic `regularization` cannot underflow.
    """
    import ot  # imported lazily, because the import takes a second

    marginals = (np.full(size, 1 / size) for size in costs.shape)
    cost_matrix = costs.cpu().double().numpy()
    plan = ot.sinkhorn(*marginals, cost_matrix, regularization, method="sinkhorn_log", warn=False)
    return torch.from_numpy(plan).float().to(costs.device)

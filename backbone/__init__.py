"""Networks, tuners, heads and class statistics, which operate only on tensors."""

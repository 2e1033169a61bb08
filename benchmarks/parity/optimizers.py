"""Describes an optimizer in a form that both the toolbox's process and PILOT's can produce."""

import torch


def describe_optimizer(optimizer: torch.optim.Optimizer) -> list[str]:
    """Return the class, learning rate, weight decay and momentum of each trainable group."""
    name = type(optimizer).__name__
    descriptions = {
        f"{name} {group['lr']:.3g} {group['weight_decay']:.3g} {group.get('momentum')}"
        for group in optimizer.param_groups
        if any(parameter.requires_grad for parameter in group["params"])
    }
    return sorted(descriptions)

"""Tracks which parameters still hold their pretrained values, so that checkpoints omit them."""

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

_checksums = WeakIdKeyDictionary()
"""The checksum that each marked parameter had when it was loaded."""


def mark_pretrained(module: nn.Module) -> None:
    """Record the current values of the parameters of `module` as their pretrained values."""
    for parameter in module.parameters():
        if not parameter.is_meta:
            _checksums[parameter] = _compute_checksum(parameter)


def is_pretrained(tensor: Tensor) -> bool:
    """Return whether `tensor` is a marked parameter whose values have not changed since."""
    return tensor in _checksums and _checksums[tensor] == _compute_checksum(tensor)


def _compute_checksum(tensor: Tensor) -> tuple[int, int]:
    content = tensor.detach().reshape(-1).view(torch.uint8)
    words = content if len(content) % 8 else content.view(torch.int64)
    return len(content), int(words.sum())

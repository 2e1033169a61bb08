"""Classifier heads."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from backbone.task_rows import TaskRows


class LinearHead(nn.Module):
    """A linear layer for all classes, in which only the current task's rows are trainable.

    It is initialized to zero, because under the logit mask training never corrects the logits that
    a random initialization gives to other tasks' images.
    """

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.weight = TaskRows(classes, width)
        self.bias = TaskRows(classes)

    def open(self, classes: slice) -> None:
        """Make only the rows of `classes` trainable."""
        self.weight.open(classes)
        self.bias.open(classes)

    @torch.no_grad()
    def randomize_rows(self, classes: slice, std: float | None = None) -> None:
        """Draw the weights of `classes` uniformly with `std`. The default is 1 / sqrt(width)."""
        rows = self.weight.weight[classes]
        bound = 3**0.5 * (std or rows.shape[1] ** -0.5)
        rows.copy_(torch.empty(rows.shape).uniform_(-bound, bound))

    @torch.no_grad()
    def apply_bias_correction(self, classes: slice, scale: float, shift: float) -> None:
        """Change the rows of `classes` so that their logits z become `scale` * z + `shift`."""
        self.weight.weight[classes] *= scale
        self.bias.weight[classes] = scale * self.bias.weight[classes] + shift

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight(), self.bias())


class CosineHead(nn.Module):
    """Computes the cosine similarity between a feature and one row per class."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.weight = TaskRows(classes, width)

    def init_random_rows(self, classes: slice) -> None:
        """Make only `classes` trainable, with random rows because a zero row has no direction."""
        row_count, width = self.weight.weight[classes].shape
        self.weight.open(classes, torch.empty(row_count, width).uniform_(-1, 1) / width**0.5)

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(F.normalize(features), F.normalize(self.weight()))


class ScaledCosineHead(CosineHead):
    """A `CosineHead` with a trainable scale, initialized to 1."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__(width, classes)
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, features: Tensor) -> Tensor:
        return self.scale * super().forward(features)


def compute_class_means(features: Tensor, labels: Tensor) -> Tensor:
    """Return the mean of `features` for each class in `labels`, in ascending label order."""
    membership = (labels.unique()[:, None] == labels).to(features.dtype)
    return membership @ features / membership.sum(1, keepdim=True)

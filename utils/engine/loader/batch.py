"""The batch that a learner's `loss` and `logits` receive."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from backbone.feature_cache import FeatureCache
from utils.engine.ranks import batch_mean


@dataclass(frozen=True)
class Batch:
    """This process's shard of a global batch."""

    images: Tensor
    """Normalized float32 images [B, 3, size, size], or features [B, ...]."""
    labels: Tensor
    is_full: bool = True
    """False if the global batch has fewer than `batch_size` samples."""
    memo: FeatureCache = field(default_factory=dict)
    """A cache for the outputs of frozen weights. A test batch keeps it between evaluations."""
    global_batch_size: int | None = None
    weight: float = 1.0
    """The shard's fraction of the global batch, times the number of processes."""
    epoch: int = 0
    """The index of the epoch in the stage."""
    step: int = 0
    """The index of the batch in the epoch."""

    @property
    def size(self) -> int:
        """The number of samples in the global batch."""
        return self.global_batch_size or len(self.labels)

    def all_reduce_mean(self, shard_mean: Tensor) -> Tensor:
        """Return the mean over the global batch, given the mean over this shard."""
        return batch_mean(self.weight * shard_mean[None])


BatchFunction = Callable[[Batch], Tensor]

"""The sampling, sharding and batching that all loaders share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from backbone.feature_cache import FeatureCache
from utils.engine.loader.batch import Batch
from utils.engine.loader.transforms import DRAWS_PER_IMAGE, Transform

Indices = NDArray[np.int64]
Draws = NDArray[np.float64] | None
"""The uniform random numbers [N, DRAWS_PER_IMAGE] of the crops, or None without augmentation."""


@dataclass(frozen=True)
class LoaderOptions:
    """The options that all loaders of a learner share."""

    transform: Transform
    batch_size: int
    device: torch.device
    thread_count: int | None = None
    rank: int = 0
    world_size: int = 1
    after_batch: Callable[[], None] = lambda: None
    """Called after each batch of `iter(loader)`, so that any loop over a loader can be stopped."""

    def get_shard(self, batch_indices: Indices) -> Indices:
        """Return this rank's shard of `batch_indices`, or all if there are fewer than ranks."""
        if len(batch_indices) < self.world_size:
            return batch_indices
        return batch_indices[self.rank :: self.world_size]


@dataclass(frozen=True)
class Sampling:
    """How a loader orders and augments its samples. The default is the test protocol."""

    rng: np.random.Generator | None = None
    """Draws the order and the crops. Without it, samples are in order and not augmented."""
    shuffle: bool = True
    augmented_fraction: float = 1.0
    """Fraction of an epoch's images with a random crop. The others get the test transform."""
    first_balanced_label: int | None = None
    """The classes from this label on get equal numbers of samples in each epoch."""


class Loader(ABC):
    """An iterable of batches. Each iteration is one epoch."""

    def __init__(
        self,
        options: LoaderOptions,
        data: Any,
        labels: NDArray[Any],
        sampling: Sampling,
        cache_bytes: float,
    ) -> None:
        self.options = options
        self.data = data
        self.labels = labels.astype(np.int64)
        self.sampling = sampling
        self.cache_bytes = cache_bytes
        self.rng = sampling.rng
        self.transform = options.transform
        self.device = options.device
        self.augmented_fraction = sampling.augmented_fraction if sampling.rng else 0.0

        boundaries = range(options.batch_size, len(data), options.batch_size)
        batches = np.split(np.arange(len(data)), boundaries)
        shards = [options.get_shard(batch) for batch in batches]
        self.batch_sizes = [len(batch) for batch in batches]
        """The size of each global batch."""
        self.shard_indices = np.concatenate(shards)
        """The indices into an epoch's order that this process loads."""
        self._spans = [slice(*ends) for ends in pairwise(accumulate(map(len, shards), initial=0))]
        self._memos: list[FeatureCache] = [{} for _ in self._spans]

    def __len__(self) -> int:
        return len(self._spans)

    def __iter__(self) -> Iterator[Batch]:
        for batch in self.iterate_epoch():
            yield batch
            self.options.after_batch()

    def get_rng_state(self) -> Any:
        """Return the state of the generator that draws the epochs, or None if there is none."""
        return self.rng.bit_generator.state if self.rng else None

    def iterate_epoch(self, first_batch: int = 0, rng_state: Any = None) -> Iterator[Batch]:
        """Yield an epoch's batches from index `first_batch` on, without calling `after_batch`.

        With the `rng_state` from before an earlier epoch, that epoch is repeated.
        """
        rng = self.rng
        if rng and rng_state:
            rng = deepcopy(rng)
            rng.bit_generator.state = rng_state
        # Every process draws for all samples, so the batches equal those of a single process.
        order = self._shuffle(rng) if rng and self.sampling.shuffle else np.arange(len(self.data))
        order = order[self.shard_indices]
        draws = None
        if rng and self.augmented_fraction:
            draws = rng.random((len(self.data), DRAWS_PER_IMAGE))[self.shard_indices]
        labels = torch.from_numpy(self.labels[order]).to(self.device)
        all_inputs = self._load_inputs(order, draws, self._spans[first_batch:])
        for index, inputs in enumerate(all_inputs, first_batch):
            size = self.batch_sizes[index]
            yield Batch(
                inputs,
                labels[self._spans[index]],
                is_full=size == self.options.batch_size,
                memo={} if rng else self._memos[index],
                global_batch_size=size,
                weight=1.0 if len(inputs) == size else self.options.world_size * len(inputs) / size,
            )

    @abstractmethod
    def _load_inputs(self, order: Indices, draws: Draws, spans: list[slice]) -> Iterator[Tensor]:
        """Yield the inputs `data[order[span]]` on the device, for each of `spans`."""

    def _shuffle(self, rng: np.random.Generator) -> Indices:
        """Return a random order. Balancing subsamples large classes and repeats small ones."""
        order = np.arange(len(self.labels))
        if self.sampling.first_balanced_label is not None:
            balanced_indices = order[self.labels >= self.sampling.first_balanced_label]
            classes, counts = np.unique(self.labels[balanced_indices], return_counts=True)
            if len(set(counts)) > 1:
                slots_by_class = np.array_split(balanced_indices, len(classes))
                for label, slots in zip(classes, slots_by_class, strict=True):
                    members = rng.permutation(np.flatnonzero(self.labels == label))
                    order[slots] = np.resize(members, len(slots))
        return order[rng.permutation(len(order))]

    def _get_augmentation_mask(self) -> NDArray[np.bool_]:
        """Return which of `shard_indices` get a random crop. They are evenly spaced."""
        cumulative_counts = np.floor(np.arange(len(self.data) + 1) * self.augmented_fraction)
        return np.diff(cumulative_counts)[self.shard_indices] > 0

    def _normalize(self, batches: Iterator[Tensor]) -> Iterator[Tensor]:
        """Normalize each of `batches`, which hold floats from 0 to 255, in place."""
        statistics = torch.tensor([self.transform.mean, self.transform.std], device=self.device)
        mean, std = 255 * statistics[:, :, None, None]
        return (pixels.sub_(mean).div_(std) for pixels in batches)

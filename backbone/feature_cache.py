"""Caches what frozen weights compute for a test batch, which is evaluated after every task."""

from collections.abc import Callable

from torch import Tensor

FeatureCache = dict[str, Tensor]


def get_or_compute(cache: FeatureCache | None, key: str, compute: Callable[[], Tensor]) -> Tensor:
    """Return `cache[key]`, which `compute` fills on a miss. Without a cache, always compute."""
    if cache is None:
        return compute()
    if key not in cache:
        cache[key] = compute()
    return cache[key]

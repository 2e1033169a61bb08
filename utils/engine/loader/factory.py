"""Selects the loader class for a kind of data."""

from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from utils.engine.loader.base import Loader, LoaderOptions, Sampling
from utils.engine.loader.files import FileLoader
from utils.engine.loader.in_memory import ArrayLoader, FeatureLoader

TEST_SAMPLING = Sampling()


class LoaderFactory(LoaderOptions):
    """Creates loaders that share its options."""

    def create_loader(
        self,
        data: NDArray[Any] | Tensor,
        labels: NDArray[Any] | Tensor,
        sampling: Sampling = TEST_SAMPLING,
        cache_bytes: float = 0,
    ) -> Loader:
        """Return a loader for `data`: features [N, ...], uint8 images [N, H, W, 3], or N paths.

        `cache_bytes` limits the memory for decoded files.
        """
        loader_class: type[Loader] = FeatureLoader
        if not isinstance(data, Tensor):
            loader_class = ArrayLoader if data.ndim == 4 else FileLoader
        if isinstance(labels, Tensor):
            labels = labels.cpu().numpy()
        return loader_class(self, data, labels, sampling, cache_bytes)

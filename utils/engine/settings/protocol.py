"""The settings of the experiment, which all learners in a comparison share."""

from collections import Counter
from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from utils.engine.settings.base import StrictSettings

VARIATION_KEYS = ("class_order", "order_seed", "shots", "imbalance", "imbalance_shuffled")
"""The keys that change which classes and images the tasks of a scenario contain."""
MUTUALLY_EXCLUSIVE_KEYS = {
    "stream": ("class_order", "order_seed", "shots", "imbalance"),
    "domains": ("shots", "imbalance"),
    "shots": ("imbalance",),
}


class StreamSettings(StrictSettings):
    """The part of the protocol that describes an online stream."""

    stream: Literal["si_blurry"] | None = None
    """Train in one pass without task boundaries. Replaces the keys that define tasks."""
    stream_tasks: PositiveInt = 5
    disjoint_ratio: float = Field(default=0.5, ge=0, le=1)
    """Fraction of the classes whose images all belong to one task."""
    blurry_ratio: float = Field(default=0.1, ge=0, le=1)
    """Fraction of the other classes' images that are reassigned to another task."""
    random_sizes: bool = True
    online_iter: PositiveInt = 3
    """Number of updates on each batch."""
    online_mask: Literal["seen", "batch"] = "seen"
    """The classes in the loss: all that have appeared, or those in the batch."""
    eval_period: PositiveInt = 1000
    """Number of images between evaluations."""

    @property
    def online(self) -> bool:
        """Whether the learner trains without task boundaries."""
        return self.stream is not None

    @model_validator(mode="after")
    def _validate_stream_keys(self) -> Self:
        if not self.online:
            for key, field in StreamSettings.model_fields.items():
                if getattr(self, key) != field.default:
                    raise ValueError(f'"{key}" needs "stream": "si_blurry"')
        return self


class ProtocolSettings(StreamSettings):
    """The data, the tasks, the backbone and the input transforms."""

    dataset: str = "cifar224"
    """The name of a built-in data set, or "folder"."""
    data_root: str = "data"
    """The directory of all data sets; for "folder", the data set's own directory."""
    test_fraction: float = Field(default=0.2, gt=0, lt=1)
    """Fraction of each class that is held out if a "folder" has no split of its own."""
    val_fraction: float = Field(default=0.0, ge=0, lt=1)
    """Evaluate on this fraction of each class's training images instead of the test split."""
    seed: int = Field(default=1993, ge=0, lt=2**32)
    shuffle: bool = True
    """Permute the classes by the seed, as PILOT does."""
    init_cls: PositiveInt = 10
    increment: PositiveInt = 10
    task_sizes: list[PositiveInt] | None = Field(default=None, min_length=1)
    """Number of classes in each task. Replaces `init_cls` and `increment`."""
    random_tasks: PositiveInt | None = None
    """Number of tasks with random sizes. Replaces `init_cls` and `increment`."""
    class_order: list[NonNegativeInt] | list[str] | None = Field(default=None, min_length=1)
    """Every class once, by index or by name. Replaces `shuffle`."""
    order_seed: int | None = Field(default=None, ge=0, lt=2**32)
    """Seeds the class order, task sizes and subsampling, so that `seed` affects only training."""
    domains: list[str] | None = Field(default=None, min_length=1)
    """The subdirectories of `data_root` that are the tasks. Replaces the keys that define tasks."""
    shots: PositiveInt | None = None
    """Number of training images of each class after the first task."""
    imbalance: float | None = Field(default=None, ge=1)
    """Ratio of the largest to the smallest class size in a long-tailed training set."""
    imbalance_shuffled: bool = False
    """Assign the long-tailed class sizes at random instead of in descending order."""
    backbone_type: str = "vit_base_patch16_224"
    backbone_weights: str | None = None
    """A local weights file to load instead of the download."""
    pretrained: bool = True
    img_size: PositiveInt | None = None
    """Side length of the network's input. The default is that of the pretrained weights."""
    normalize: bool = True
    """Apply the mean and std of the pretrained weights. PILOT leaves pixels in [0, 1]."""
    transforms: Literal["pilot", "coda"] = "pilot"
    crop_pct: float | None = Field(default=None, ge=0.25, le=1)
    """Fraction of the short side in the test crop. The default depends on `transforms`."""
    flip: bool | None = None
    """Flip training images at random. The default is true only for natural-image benchmarks."""
    balance: bool | None = None
    """Weight a task's new classes equally. The default is true for "folder" without `imbalance`."""

    @model_validator(mode="after")
    def _validate_scenario_keys(self) -> Self:
        for key, other_keys in MUTUALLY_EXCLUSIVE_KEYS.items():
            for other in other_keys:
                if getattr(self, key) is not None and getattr(self, other) is not None:
                    raise ValueError(f'"{key}" and "{other}" exclude each other; set one to null')
        if self.imbalance_shuffled and not self.imbalance:
            raise ValueError('"imbalance_shuffled" needs "imbalance"')
        if self.domains and self.dataset != "folder":
            raise ValueError('"domains" needs "dataset": "folder"')
        for key in ("domains", "class_order"):
            items = getattr(self, key) or []
            if len(items) > len(set(items)):
                raise ValueError(f'"{key}" lists {Counter(items).most_common(1)[0][0]} twice')
        return self

    @property
    def data_seed(self) -> int:
        """The seed of the class order, the task sizes and the subsampling."""
        return self.seed if self.order_seed is None else self.order_seed

    @property
    def repeats_classes(self) -> bool:
        """Whether a task may contain images of earlier classes."""
        return self.online or bool(self.domains)

    @property
    def resolved_balance(self) -> bool:
        """`balance` with its default applied."""
        default = self.dataset == "folder" and not self.imbalance
        return default if self.balance is None else self.balance

    @property
    def resolved_flip(self) -> bool:
        """`flip` with its default applied."""
        return self.dataset not in ("folder", "digits") if self.flip is None else self.flip

    @property
    def resolved_crop_pct(self) -> float:
        """`crop_pct` with its default applied."""
        is_uncropped = self.transforms == "coda" and self.dataset == "cifar224"
        return self.crop_pct or (1.0 if is_uncropped else 0.875)

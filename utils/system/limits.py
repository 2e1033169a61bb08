"""Upper bounds on user input. docs/configs.md lists them."""

from collections.abc import Mapping

from utils.system.errors import UserError

MAX_FEATURES = 32_768
EPOCH_KEYS = (
    *("tuned_epoch", "min_epochs", "epochs", "init_epoch", "init_epochs", "later_epochs"),
    *("boosting_epochs", "compression_epochs", "ca_epochs", "crct_epochs", "epc_re"),
)
MAX_VALUE_BY_KEY: Mapping[str, int] = {
    **dict.fromkeys(EPOCH_KEYS, 100_000),
    **dict.fromkeys(("length", "g_prompt_length", "pet_length", "prompt_token_num"), 1024),
    **dict.fromkeys(("class_rank", "feature_depths"), 1024),
    **dict.fromkeys(("size", "memory_size", "cache_gb", "nb_classes", "nb_tasks"), 1_000_000),
    **dict.fromkeys(("num_workers", "top_k", "online_iter"), 256),
    "batch_size": 65_536,
    "img_size": 2048,
    "memory_per_class": 100_000,
    "stream_tasks": 10_000,
    "M": MAX_FEATURES,
}
"""Indexed by key name, so that a bound also applies in a method that redeclares the key."""
MAX_INTEGER = 2**63 - 1
MAX_LIST_LENGTH = 100_000
MAX_DEVICES = 256
MAX_SEEDS = 1000
MAX_GRID_RUNS = 10_000
MAX_NETWORK_VALUES = 500_000_000
MAX_NETWORK_TENSORS = 100_000
MAX_BASE_DEPTH = 32


def check_limit(count: int, limit: int, template: str) -> None:
    """Raise `UserError` if `count` exceeds `limit`. `count` replaces the "{}" in `template`."""
    if count > limit:
        raise UserError(f"{template.replace('{}', f'{count:,}')}, and the limit is {limit:,}")

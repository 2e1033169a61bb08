"""Keys of PILOT's configs that PILOT never reads or never varies.

The value in PILOT's own configs is accepted, so that those files run unchanged. Any other value is
rejected, because the behavior that it requests does not exist. A tuple lists the values of several
config files.
"""

import json
from collections.abc import Container, Mapping
from typing import Any

from utils.system.errors import UserError

_COMMON = {
    "memory_size": 0,
    "memory_per_class": 0,
    "fixed_memory": False,
    "reinit_optimizer": True,
    "drop": 0.0,
    "drop_path": 0.0,
}
_KEYED_POOL = {
    "get_original_backbone": True,
    "global_pool": "token",
    "freeze": ["blocks", "patch_embed", "cls_token", "norm", "pos_embed"],
    "prompt_pool": True,
    "initializer": "uniform",
    "prompt_key": True,
    "prompt_key_init": "uniform",
    "shared_prompt_key": False,
    "embedding_key": "cls",
    "predefined_key": "",
    "pull_constraint": True,
}
_VPT = {"vpt_type": ("shallow", "deep", "Deep"), "prompt_token_num": (5, 30)}
_APER = {**_VPT, "ffn_num": 64}
_SLCA = {"model_postfix": ("20e", "50e")}
_BY_LEARNER: dict[str, dict[str, Any]] = {
    "l2p": {
        **_KEYED_POOL,
        "head_type": "prompt",
        "use_prompt_mask": False,
        "shared_prompt_pool": False,
    },
    "dualprompt": {
        **_KEYED_POOL,
        "head_type": "token",
        "use_prefix_tune_for_g_prompt": True,
        "use_e_prompt": True,
        "use_prefix_tune_for_e_prompt": True,
        "top_k": 1,
        "use_prompt_mask": True,
        "shared_prompt_pool": True,
        "batchwise_prompt": True,
        "same_key_value": False,
    },
    "simplecil": {
        "tuned_epoch": 0,
        "init_lr": 0.01,
        "weight_decay": 0.05,
        "min_lr": 1e-8,
        "optimizer": "sgd",
        "vpt_type": "shallow",
        "prompt_token_num": 3,
    },
    "ranpac": {**_VPT, "use_simplecil": False},
    **dict.fromkeys(("aper_adapter", "aper_finetune", "aper_ssf", "aper_vpt", "fecam"), _APER),
    "ease": {
        **_VPT,
        **dict.fromkeys(("use_diagonal", "use_init_ptm", "use_old_data", "moni_adam"), False),
        **dict.fromkeys(("recalc_sim", "use_reweight"), True),
        "beta": 0,
        "adapter_num": -1,
    },
    "mos": {
        "ca_storage_efficient_method": "covariance",
        "ca_storage_efficient_method_choices": ["covariance", "multi-centroid", "variance"],
        "n_centroids": 10,
        "M": 1000,
    },
    "slca": _SLCA,
    "cofima": _SLCA,
    "lae": {"pet_cls": "Prefix", "down_sample_dim": 5},
    "der": {"T": 2},
    "memo": {
        **dict.fromkeys(("train_base", "train_adaptive", "debug", "skip"), False),
        "scheduler": "steplr",
        "t_max": None,
    },
    "coil": {"calibration_term": 1.5},
    "duct": {"milestones": [60, 100, 140], "lrate_decay": 0.1, "lr_re": 0.001},
}


def drop_constant_keys(args: Mapping[str, Any], declared_keys: Container[str]) -> dict[str, Any]:
    """Return `args` without PILOT's constant keys, except those in `declared_keys`.

    Raise `UserError` if a constant key has another value than in PILOT's configs.
    """
    learner_name = str(args.get("model_name"))
    constants = {**_COMMON, **_BY_LEARNER.get(learner_name, {})}
    remaining = dict(args)
    for key, constant in constants.items():
        allowed = constant if isinstance(constant, tuple) else (constant,)
        if key in remaining and key not in declared_keys and remaining.pop(key) not in allowed:
            raise UserError(
                f'"{key}" is fixed at {json.dumps(allowed[0])} for {learner_name}, '
                f"got {json.dumps(args[key], default=str)}"
            )
    return remaining

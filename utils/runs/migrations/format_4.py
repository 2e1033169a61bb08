"""Converts a state of format 3 to format 4."""

import re
from collections.abc import Callable
from itertools import takewhile

from utils.engine.checkpoint.schema import SCHEMA_KEY, StateSchema
from utils.engine.checkpoint.serialization import (
    LAYOUT_KEY,
    State,
    decode_layout,
    encode_layout,
    list_tree_keys,
)
from utils.engine.checkpoint.snapshots import SECONDS_KEY, join_snapshots, split_snapshots
from utils.engine.checkpoint.state import LEARNER_KEY
from utils.engine.learner import BaseLearner
from utils.system.code_fingerprint import is_method_file

FORMAT_4_RENAMES = {
    "iprompt_plus": {"learner.doubts": "learner.mean_drift_variances"},
    "inflora": {"learner.used": "learner.gpm_projectors"},
    "coil": {"learner.borrowed": "learner.transported_weights"},
    "ease": {"owners": "class_to_task"},
    "mos": {"owners": "class_to_task"},
}
"""Old and new keys, by the file in models/ that defines the learner or one of its base classes."""


def migrate_to_format_4(state: State, learner: BaseLearner) -> State:
    """Return the checkpoint or snapshot `state` of `learner` with format 4's keys and schema."""
    layout = decode_layout(state)
    if SCHEMA_KEY in layout:
        return state
    rename = _create_key_renamer(state, learner)
    state = {rename(key): tensor for key, tensor in state.items()}
    layout = {rename(key): entry for key, entry in layout.items()}
    state = _get_unsaved_tensors(learner) | state
    # Format 3 did not record which attributes a hook created, so any stored one may be dynamic.
    # The tensors of a built-in learner must still be named in its code.
    is_builtin = not is_method_file(learner.settings.model_name)
    dynamic = {key: is_builtin and key in state for key in list_tree_keys([*layout, *state])}
    return state | {LAYOUT_KEY: encode_layout(layout | StateSchema(None, dynamic).to_layout())}


def migrate_snapshots(stored: State, learner: BaseLearner) -> State:
    """Apply `migrate_to_format_4` to the snapshot of each stage in `stored`."""
    snapshots = split_snapshots(stored)
    migrated = {stage: migrate_to_format_4(state, learner) for stage, state in snapshots.items()}
    return join_snapshots(migrated, float(stored[SECONDS_KEY]))


def _get_unsaved_tensors(learner: BaseLearner) -> State:
    """Return the tensors assigned before `super().__init__`, which format 3 did not save."""
    names = list(takewhile(lambda name: name != "args", vars(learner)))
    prefixes = tuple(f"{LEARNER_KEY}.{name}." for name in names)
    state = learner.state() if names else {}
    return {key: value.clone() for key, value in state.items() if f"{key}.".startswith(prefixes)}


def _create_key_renamer(state: State, learner: BaseLearner) -> Callable[[str], str]:
    renames: dict[str, str] = {}
    for cls in type(learner).__mro__:
        module_name = cls.__module__.removeprefix("iprompt.").removeprefix("models.")
        renames |= FORMAT_4_RENAMES.get(module_name, {})
    for key in state:  # a `ClassStatistics` may be anywhere
        parent, _, name = key.rpartition(".")
        if name == "packed" and {f"{parent}.counts", f"{parent}.means"} <= state.keys():
            renames[key] = f"{parent}.scatter_factor"
    return lambda key: renames.get(key, re.sub(r"\.first_patch$", ".num_prefix_tokens", key))

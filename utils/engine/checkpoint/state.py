"""Saves and strictly loads every tensor and plain value of a learner and its network.

Only the engine's own attributes and unchanged pretrained weights are omitted.
"""

import logging
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from backbone.pretrained import is_pretrained
from backbone.task_rows import find_task_rows
from utils.engine.checkpoint.schema import StateSchema, is_named_in_code
from utils.engine.checkpoint.serialization import (
    State,
    StateFlattener,
    StateLoader,
    decode_layout,
    get_module_members,
    list_tree_keys,
)
from utils.engine.settings import StrictSettings
from utils.system.errors import UserError, format_truncated_list

log = logging.getLogger("iprompt")

LEARNER_KEY = "learner"
"""The parent key of the learner's attributes. The network's attributes have no parent key."""
STAGE_KEY = "stage-extra"
"""The parent key of a training stage's own state in a snapshot."""
INCLUDES_BACKBONE_KEY = ".whole"
UNRESTORABLE_KEY = ".lost"


def includes_backbone(state: Mapping[str, Tensor]) -> bool:
    """Return whether `state` can be loaded without the pretrained weights."""
    return INCLUDES_BACKBONE_KEY in decode_layout(state)


class LearnerStateSerializer:
    """Converts between a learner and its `State`.

    Loading cannot construct modules, so the serializer records which hook creates each of them.

    Args:
        learner: The object whose attributes are saved, after its `__init__` has finished.
        get_network: Returns the learner's network.
        excluded_names: The attributes of `learner` that belong to the engine.
        device: The learner's device.
    """

    def __init__(
        self,
        learner: object,
        get_network: Callable[[], nn.Module],
        excluded_names: Collection[str],
        device: torch.device,
    ) -> None:
        self._learner = learner
        self._get_network = get_network
        self._excluded_names = excluded_names
        self._device = device
        initial = self._flatten()
        self._initial_layout = initial.layout
        self._restorable_objects = set(initial.objects)
        self._declared_attributes = set(initial.attribute_owners)
        self._per_task_objects: set[str] = set()
        self._unrestored_keys: list[str] = []

    @contextmanager
    def track_restorable(self) -> Iterator[None]:
        """Record what this context creates as restorable, because loading calls `grow` again."""
        before = self._flatten()
        yield
        after = self._flatten()
        self._restorable_objects |= after.objects.keys() - before.objects.keys()
        self._declared_attributes |= after.attribute_owners.keys() - before.attribute_owners.keys()

    @contextmanager
    def track_per_task(self) -> Iterator[None]:
        """Record the objects that this context creates as recreated by every task."""
        before = self._flatten()
        yield
        self._per_task_objects |= self._flatten().objects.keys() - before.objects.keys()

    def validate_network_modules(self) -> None:
        """Raise `UserError` if the network has a module that loading could not restore."""
        for key in self._find_unrestorable_objects():
            if not key.startswith(f"{LEARNER_KEY}."):
                raise UserError(
                    f"the network has gained the module {key} outside grow(), so its checkpoint "
                    "could not be loaded; add modules in build_network() or grow()"
                )

    def validate_trainable(self) -> None:
        """Raise `UserError` if the loaded checkpoint lacked an object that training needs."""
        if self._unrestored_keys:
            reason = _format_unrestorable(self._unrestored_keys)
            raise UserError(f"this run cannot be resumed or extended: {reason}")

    def list_mutable_tensors(self) -> list[Tensor]:
        """Return the saved tensors other than parameters, which a loss may update in place."""
        tensors = self._flatten().tensors.values()
        return [tensor for tensor in tensors if not isinstance(tensor, nn.Parameter)]

    def state_dict(self) -> State:
        """Return the state between tasks, without plain values that equal the initial ones."""
        unrestorable_keys = self._find_unrestorable_objects()
        flattener = self._flatten(skipped_keys=unrestorable_keys)
        flattener.layout = {
            key: entry
            for key, entry in flattener.layout.items()
            if self._initial_layout.get(key) != entry
        }
        if lost_keys := [key for key in unrestorable_keys if key not in self._per_task_objects]:
            flattener.layout[UNRESTORABLE_KEY] = ["value", lost_keys]
            reason = _format_unrestorable(lost_keys)
            log.warning("This run cannot be resumed or extended: %s", reason)
        if not _remove_pretrained(flattener):
            flattener.layout[INCLUDES_BACKBONE_KEY] = ["value", True]
        flattener.layout |= self._create_schema(flattener).to_layout()
        return flattener.to_state()

    def load_state_dict(
        self, state: Mapping[str, Tensor], get_state: Callable[[], State], pad: bool = False
    ) -> None:
        """Load `state`, and raise `UserError` if it has a missing or an unexpected key.

        Args:
            state: The result of the learner's `state` hook when the checkpoint was saved.
            get_state: That hook. It may add tensors to `state_dict`, or omit some.
            pad: Zero-pad the stored tensors, because the learner has more classes or tasks.
        """
        loader = self._load(state, pad)
        self._unrestored_keys = decode_layout(state).get(UNRESTORABLE_KEY, ["value", []])[1]
        current = get_state()
        flattener = self._flatten()
        missing_keys = list_tree_keys(current) - state.keys()
        if pad:  # a list or dict may have one item for each class or task
            missing_keys &= flattener.attribute_owners.keys()
        unexpected_keys = list_tree_keys(state) - current.keys()
        self._validate_keys(
            state, missing_keys, unexpected_keys | loader.rejected_keys - {*current}
        )
        for key in list_tree_keys(state) - flattener.tensors.keys():
            current[key].copy_(state[key])

    def create_snapshot(self, stage_state: Mapping[str, Any]) -> State:
        """Return a CPU copy of the state inside a task, together with `stage_state`."""
        flattener = self._flatten()
        for name, value in stage_state.items():
            flattener.add(f"{STAGE_KEY}.{name}", value)
        flattener.layout[f"{STAGE_KEY}.names"] = ["value", list(stage_state)]
        _remove_pretrained(flattener)
        flattener.layout |= self._create_schema(flattener).to_layout()
        return {key: value.to("cpu", copy=True) for key, value in flattener.to_state().items()}

    def restore_snapshot(self, snapshot: Mapping[str, Tensor], module: nn.Module) -> dict[str, Any]:
        """Load `snapshot` and return its `stage_state`, whose "network" is loaded into `module`.

        The task's code must have been run again up to the start of the snapshot's stage.
        """
        loader = self._load(snapshot)
        stage_state = {
            name: loader.load(f"{STAGE_KEY}.{name}", module if name == "network" else None)
            for name in loader.load(f"{STAGE_KEY}.names")
        }
        flattener = self._flatten()
        flattener.add(f"{STAGE_KEY}.network", module)
        _remove_pretrained(flattener)
        stored_keys = {key for key in list_tree_keys(snapshot) if not key.startswith(STAGE_KEY)}
        missing_keys = flattener.tensors.keys() - snapshot.keys()
        unexpected_keys = stored_keys - flattener.tensors.keys() | loader.rejected_keys
        self._validate_keys(snapshot, missing_keys, unexpected_keys)
        return stage_state

    def _load(self, state: Mapping[str, Tensor], pad: bool = False) -> StateLoader:
        schema = StateSchema.from_layout(decode_layout(state))

        def can_create(key: str, owner: Any) -> bool:
            if key in schema.dynamic_attributes:
                must_be_named = schema.dynamic_attributes[key]
                return not must_be_named or is_named_in_code(key, self._learner, owner)
            # The plain attributes of a library's modules differ between its versions.
            return key not in state and type(owner).__module__.startswith(("torch.", "timm."))

        loader = StateLoader(state, self._get_members, can_create, self._device, pad)
        loader.load("", self._get_network())
        loader.load(LEARNER_KEY, self._learner)
        for task_rows in find_task_rows(self._get_network()):
            task_rows.grow_to()  # resizes the non-persistent buffers to the loaded weight
        return loader

    def _validate_keys(
        self, state: Mapping[str, Tensor], missing_keys: set[str], unexpected_keys: set[str]
    ) -> None:
        stored_attributes = StateSchema.from_layout(decode_layout(state)).learner_attributes
        if stored_attributes is not None:
            missing_keys = missing_keys | self._list_learner_attributes() - {*stored_attributes}
        problems = [
            f"{kind} keys: {format_truncated_list(sorted(keys))}"
            for kind, keys in (("missing", missing_keys), ("unexpected", unexpected_keys))
            if keys
        ]
        if problems:
            raise UserError(
                f"the checkpoint does not match the learner ({'; '.join(problems)}). Restore the "
                "method's code as it was during training, or retrain with --fresh"
            )

    def _create_schema(self, flattener: StateFlattener) -> StateSchema:
        dynamic_attributes = {
            key: is_named_in_code(key, self._learner, owner)
            for key, owner in flattener.attribute_owners.items()
            if key not in self._declared_attributes
            and (key in flattener.tensors or key in flattener.layout)
        }
        return StateSchema(sorted(self._list_learner_attributes()), dynamic_attributes)

    def _list_learner_attributes(self) -> set[str]:
        names = vars(self._learner).keys() - set(self._excluded_names)
        return {f"{LEARNER_KEY}.{name}" for name in names}

    def _get_members(
        self, key: str, value: Any, skipped_keys: Collection[str] = ()
    ) -> Mapping[str, Any] | None:
        if key in skipped_keys or isinstance(value, StrictSettings):
            return None
        if value is self._learner:
            members = {k: v for k, v in vars(value).items() if k not in self._excluded_names}
            return members if key == LEARNER_KEY else None
        if isinstance(value, nn.Module):
            return get_module_members(value)
        if _belongs_to_method(type(value).__module__, type(self._learner).__module__):
            return getattr(value, "__dict__", None)
        return None

    def _flatten(self, skipped_keys: Collection[str] = ()) -> StateFlattener:
        get_members = partial(self._get_members, skipped_keys=skipped_keys)
        flattener = StateFlattener(get_members, self._device)
        flattener.add("", self._get_network())
        flattener.add(LEARNER_KEY, self._learner)
        return flattener

    def _find_unrestorable_objects(self) -> list[str]:
        """Return the keys of the outermost objects that a rebuilt learner would lack."""
        keys: list[str] = []
        for key in self._flatten().objects:
            is_nested = bool(keys) and key.startswith(f"{keys[-1]}.")
            if key not in self._restorable_objects and not is_nested:
                keys.append(key)
        return keys


def _remove_pretrained(flattener: StateFlattener) -> bool:
    """Remove the unchanged pretrained parameters, and return whether there were any."""
    keys = [key for key, tensor in flattener.tensors.items() if is_pretrained(tensor)]
    keys = [key for key in keys if isinstance(flattener.attribute_owners.get(key), nn.Module)]
    for key in keys:
        del flattener.tensors[key]
        flattener.layout.pop(key, None)
    return bool(keys)


@cache
def _belongs_to_method(module_name: str, method_module_name: str) -> bool:
    """Return whether a module is the method's own, or was imported from the method's directory."""
    if module_name == method_module_name:
        return True
    file = getattr(sys.modules.get(module_name), "__file__", None)
    method_file = getattr(sys.modules.get(method_module_name), "__file__", None)
    if not file or not method_file:
        return False
    package = Path(method_file).parent / module_name.partition(".")[0]
    is_in_package = Path(file).with_suffix("").is_relative_to(package)
    return is_in_package and not Path(__file__).is_relative_to(package)


def _format_unrestorable(keys: list[str]) -> str:
    names = format_truncated_list([key.replace(LEARNER_KEY, "self", 1) for key in keys])
    return f"no checkpoint can rebuild {names}; create it in __init__(), grow() or begin_task()"

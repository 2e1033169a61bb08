"""Converts a tree of modules, containers and values to named tensors and a JSON layout, and back.

A key is a dotted path, as in a `state_dict`. Loading only assigns values to existing objects and
never constructs one, so a checkpoint cannot run code.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, MutableSequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from utils.system.errors import UserError

State = dict[str, Tensor]
"""Keys that start with "." hold metadata. All others are paths in the tree."""
Layout = dict[str, list[Any]]
"""For each key that is not a plain tensor, its kind and the details that rebuild it."""
MemberGetter = Callable[[str, Any], Mapping[str, Any] | None]
"""Returns the attributes to serialize of the object at a key, or None to skip the object."""

LAYOUT_KEY = ".layout"
SCALAR_TYPES = (type(None), bool, int, float, str)
_MODULE_INTERNALS = {*vars(nn.Module()), "_compiled_call_impl"}


def get_module_members(module: nn.Module) -> dict[str, Any]:
    """Return the parameters, persistent buffers, submodules and other attributes of `module`."""
    attributes = vars(module)  # no public method lists the members that are None or shared
    members = attributes["_parameters"] | attributes["_buffers"] | attributes["_modules"]
    members |= {name: value for name, value in attributes.items() if name not in _MODULE_INTERNALS}
    non_persistent = attributes["_non_persistent_buffers_set"]
    return {name: value for name, value in members.items() if name not in non_persistent}


def encode_layout(layout: Layout) -> Tensor:
    """Return `layout` as JSON in a uint8 tensor."""
    return torch.frombuffer(bytearray(json.dumps(layout).encode()), dtype=torch.uint8)


def decode_layout(state: Mapping[str, Tensor]) -> Layout:
    """Return the layout of `state`, which is empty if `state` has none."""
    try:
        return json.loads(state[LAYOUT_KEY].numpy().tobytes()) if LAYOUT_KEY in state else {}
    except (ValueError, RecursionError) as error:
        raise UserError(f"the checkpoint's layout is damaged ({error})") from None


def list_tree_keys(keys: Iterable[str]) -> set[str]:
    """Return `keys` without the metadata keys."""
    return {key for key in keys if not key.startswith(".")}


def join_key(parent_key: str, name: object) -> str:
    """Return the key of the member `name` of the object at `parent_key`."""
    return f"{parent_key}.{name}" if parent_key else str(name)


class StateFlattener:
    """Collects the tensors and the layout of the trees that are passed to `add`."""

    def __init__(self, get_members: MemberGetter, device: torch.device) -> None:
        self.tensors: State = {}
        """The tensors of the tree itself, neither copied nor detached."""
        self.layout: Layout = {}
        self.objects: dict[str, Any] = {}
        """The modules and other objects whose attributes were added."""
        self.attribute_owners: dict[str, Any] = {}
        """The object that owns each attribute. Items of containers are not listed."""
        self._get_members = get_members
        self._device = device
        self._visited_ids: set[int] = set()

    def add(self, key: str, value: Any) -> None:
        """Add `value` and its members under `key`. Values of other types are skipped."""
        value = _to_builtin(value)
        if isinstance(value, Tensor):
            self.tensors[key] = value
            if isinstance(value, nn.Parameter):
                self.layout[key] = ["parameter", value.requires_grad]
            elif value.is_cpu and self._device.type != "cpu":
                self.layout[key] = ["cpu"]
        elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            self.tensors[key] = torch.from_numpy(value.copy())
            self.layout[key] = ["array"]
        elif isinstance(value, SCALAR_TYPES):
            self.layout[key] = ["value", value]
        elif isinstance(value, set) and _has_only_scalars(value):
            self.layout[key] = ["set", sorted(map(_to_builtin, value), key=repr)]
        elif isinstance(value, dict) and _has_only_scalars(value):
            self.layout[key] = ["dict", list(map(_to_builtin, value))]
            self._add_members(key, value.items())
        elif isinstance(value, MutableSequence | tuple):
            self.layout[key] = ["tuple" if isinstance(value, tuple) else "list", len(value)]
            self._add_members(key, enumerate(value))
        elif id(value) not in self._visited_ids:
            self._add_object(key, value)

    def to_state(self) -> State:
        """Return the detached tensors and the encoded layout."""
        state = {key: tensor.detach() for key, tensor in self.tensors.items()}
        return state | {LAYOUT_KEY: encode_layout(self.layout)}

    def _add_object(self, key: str, value: Any) -> None:
        members = self._get_members(key, value)
        if members is not None:
            self._visited_ids.add(id(value))
            self.objects[key] = value
            self.attribute_owners |= {join_key(key, name): value for name in members}
            self._add_members(key, members.items())

    def _add_members(self, key: str, members: Iterable[tuple[Any, Any]]) -> None:
        for name, member in members:
            self.add(join_key(key, name), member)


class StateLoader:
    """Loads `state` into a tree. A tensor is updated in place if its shape is unchanged.

    Args:
        state: The output of `StateFlattener.to_state`.
        get_members: As for `StateFlattener`.
        can_create: Given a key and its owner, returns whether a missing attribute may be created.
        device: The device of tensors that do not exist in the tree yet.
        pad: Zero-pad a stored tensor that is smaller than the existing one, instead of resizing.
    """

    def __init__(
        self,
        state: Mapping[str, Tensor],
        get_members: MemberGetter,
        can_create: Callable[[str, Any], bool],
        device: torch.device,
        pad: bool = False,
    ) -> None:
        self.rejected_keys: set[str] = set()
        """The stored attributes that `can_create` rejected."""
        self._tensors = state
        self._layout = decode_layout(state)
        self._get_members = get_members
        self._can_create = can_create
        self._device = device
        self._pad = pad
        self._visited_ids: set[int] = set()
        self._names_by_parent: dict[str, list[str]] = defaultdict(list)
        for key in sorted(list_tree_keys([*state, *self._layout])):
            parent_key, _, name = key.rpartition(".")
            self._names_by_parent[parent_key].append(name)

    @torch.no_grad()
    def load(self, key: str, current: Any = None) -> Any:
        """Return the value stored at `key`. Where possible it is `current`, updated in place."""
        entry: list[Any] = [*self._layout.get(key, []), None, None]
        kind, detail = entry[:2]
        if key in self._tensors:
            return self._load_tensor(self._tensors[key], current, kind, detail)
        if kind == "value":
            return detail
        if kind == "set":
            return set(detail)
        if kind == "dict" or (not kind and isinstance(current, dict)):
            return self._load_dict(key, current if isinstance(current, dict) else {}, detail)
        is_sequence = isinstance(current, MutableSequence | tuple)
        if kind in ("list", "tuple") or (not kind and is_sequence):
            return self._load_sequence(key, current if is_sequence else [], kind, detail)
        if id(current) not in self._visited_ids:
            self._load_object(key, current)
        return current

    def _load_object(self, key: str, owner: Any) -> None:
        members = self._get_members(key, owner)
        if members is None:
            return
        self._visited_ids.add(id(owner))
        for name, member in members.items():
            value = self.load(join_key(key, name), member)
            if value is not member:
                setattr(owner, name, value)
        for name in self._names_by_parent[key]:
            member_key = join_key(key, name)
            if name in members:
                continue
            if self._can_create(member_key, owner):
                setattr(owner, name, self.load(member_key))
            else:
                self.rejected_keys.add(member_key)

    def _load_dict(self, key: str, current: dict[Any, Any], names: list[Any] | None) -> Any:
        names = list(current) if names is None else names
        items = {name: self.load(join_key(key, name), current.get(name)) for name in names}
        current.clear()
        current.update(items)
        return current

    def _load_sequence(self, key: str, current: Any, kind: str | None, length: int | None) -> Any:
        current_items = dict(enumerate(current))
        length = len(current_items) if length is None else length
        items = [self.load(join_key(key, i), current_items.get(i)) for i in range(length)]
        if length == len(current) and all(a is b for a, b in zip(items, current, strict=True)):
            return current
        is_tuple = kind == "tuple" or (not kind and isinstance(current, tuple))
        return tuple(items) if is_tuple else items

    def _load_tensor(
        self, stored: Tensor, current: Any, kind: str | None, requires_grad: bool | None
    ) -> Any:
        if kind == "array" or (not kind and isinstance(current, np.ndarray)):
            return stored.numpy().copy()
        if not isinstance(current, Tensor):
            value = stored.to("cpu" if kind == "cpu" else self._device, copy=True)
            return nn.Parameter(value, bool(requires_grad)) if kind == "parameter" else value
        sizes = zip(stored.shape, current.shape, strict=False)
        if self._pad and stored.ndim == current.ndim and all(a <= b for a, b in sizes):
            current.zero_()
            current[tuple(map(slice, stored.shape))] = stored.to(current.device)
        elif stored.shape == current.shape:
            current.copy_(stored)
        elif isinstance(current, nn.Parameter):
            current.data = stored.to(current, copy=True)
        else:
            return stored.to(current.device, copy=True)
        return current.requires_grad_(bool(requires_grad)) if kind == "parameter" else current


def _to_builtin(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _has_only_scalars(values: Iterable[Any]) -> bool:
    return all(isinstance(_to_builtin(value), SCALAR_TYPES) for value in values)

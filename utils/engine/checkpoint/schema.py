"""The record that makes loading strict: which attributes the learner had, and how it got them.

An attribute that `__init__` or `grow` creates must exist before it is loaded. One that another hook
creates is dynamic: a rebuilt learner lacks it, so the checkpoint lists it and loading creates it.
"""

import inspect
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from functools import cache
from types import CodeType
from typing import Any, Self

from utils.engine.checkpoint.serialization import Layout

SCHEMA_KEY = ".schema"


@dataclass(frozen=True)
class StateSchema:
    learner_attributes: list[str] | None = None
    """The keys of the learner's own attributes. None if the checkpoint predates format 4."""
    dynamic_attributes: dict[str, bool] = field(default_factory=dict)
    """For the key of each dynamic attribute, whether its name must appear in the method's code."""

    @classmethod
    def from_layout(cls, layout: Layout) -> Self:
        """Return the schema that `to_layout` has stored in `layout`."""
        return cls(**layout.get(SCHEMA_KEY, ["value", {}])[1])

    def to_layout(self) -> Layout:
        """Return the layout entry that holds this schema."""
        return {SCHEMA_KEY: ["value", asdict(self)]}


def is_named_in_code(key: str, *objects: Any) -> bool:
    """Return whether a method of one of `objects` uses the attribute name at the end of `key`."""
    name = key.rpartition(".")[2]
    return any(name in _list_names(cls) for value in objects for cls in type(value).__mro__)


@cache
def _list_names(cls: type) -> set[str]:
    functions = (inspect.unwrap(v) for v in vars(cls).values() if inspect.isfunction(v))
    return {name for function in functions for name in _iterate_names(function.__code__)}


def _iterate_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_names(constant)

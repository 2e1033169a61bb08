"""The base class of all settings: strict types, limits, and errors that name the key."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from utils.engine.settings.pilot_keys import drop_constant_keys
from utils.system import limits
from utils.system.cli_numbers import CliNumber
from utils.system.errors import UserError, format_suggestion

MAX_QUOTED_LENGTH = 200


def _normalize_numbers(value: object) -> object:
    """Return `value` with built-in numbers. JSON has one number type, so 8.0 becomes 8."""
    if isinstance(value, list):
        return [_normalize_numbers(item) for item in value]
    if isinstance(value, float):
        return int(value) if value.is_integer() else float(value)
    return int(value) if isinstance(value, int) and isinstance(value, CliNumber) else value


def _sort_unique_layers(layers: list[int]) -> list[int]:
    if len(set(layers)) < len(layers):
        raise ValueError("lists a block twice")
    return sorted(layers)


Layers = Annotated[list[NonNegativeInt], Field(min_length=1), AfterValidator(_sort_unique_layers)]
"""A sorted, non-empty list of distinct block indices."""


class StrictSettings(BaseModel):
    """An immutable group of settings that rejects unknown keys and values of another type."""

    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, protected_namespaces=()
    )

    @classmethod
    def parse(cls, args: Mapping[str, Any]) -> Self:
        """Validate `args`. Raise `UserError` with the first error of each invalid key."""
        values = {}
        for key, value in args.items():
            field = cls.model_fields.get(key)
            if isinstance(value, CliNumber) and field and field.annotation in (str, str | None):
                value = value.text
            values[key] = _normalize_numbers(value)
        try:
            return cls.model_validate(drop_constant_keys(values, cls.model_fields))
        except ValidationError as error:
            messages: dict[object, str] = {}
            for details in error.errors():
                messages.setdefault(details["loc"][:1], cls._format_error(details))
            raise UserError("; ".join(messages.values())) from None

    @field_validator("*")
    @classmethod
    def _check_limits(cls, value: Any, info: ValidationInfo) -> Any:
        items = value if isinstance(value, list | tuple) else [value]
        if len(items) > limits.MAX_LIST_LENGTH:
            raise ValueError(f"should have at most {limits.MAX_LIST_LENGTH:,} items")
        key_limit = limits.MAX_VALUE_BY_KEY.get(info.field_name or "")
        limit = key_limit or limits.MAX_INTEGER
        limited_types = (int, float) if key_limit else (int,)
        if any(isinstance(item, limited_types) and item > limit for item in items):
            raise ValueError(f"should be at most {limit:,}")
        return value

    @classmethod
    def _format_error(cls, error: Mapping[str, Any]) -> str:
        reason = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if not error["loc"]:
            return str(reason)
        key = error["loc"][0]
        if error["type"] == "extra_forbidden":
            return f'unknown key "{key}"{format_suggestion(key, cls.model_fields)}'
        if error["type"] == "missing":
            return f'"{key}" is incomplete or missing'
        value = json.dumps(error["input"], default=str, ensure_ascii=False)
        if len(value) > MAX_QUOTED_LENGTH:
            value = value[:MAX_QUOTED_LENGTH] + "..."
        return f'"{key}" {reason[0].lower()}{reason[1:]}, got {value}'

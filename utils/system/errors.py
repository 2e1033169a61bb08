"""Errors that the command line prints as one line, and helpers that format their messages."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import Any


class UserError(Exception):
    """An error that the user can fix. The message names the cause and the fix."""


class PartialFailure(UserError):
    """An error in part of a job. `result` holds the output of the parts that succeeded."""

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


def format_suggestion(word: str, candidates: Iterable[str]) -> str:
    """Return a "did you mean" clause for the candidate closest to `word`, or "" if none is."""
    matches = get_close_matches(word, list(candidates), n=1)
    return f' (did you mean "{matches[0]}"?)' if matches else ""


def format_truncated_list(names: Sequence[str], max_count: int = 5) -> str:
    """Join the first `max_count` of `names`, followed by the number of omitted ones."""
    suffix = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix

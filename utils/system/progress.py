"""Progress bars, and the switch that turns console output off in worker processes."""

from contextvars import ContextVar
from typing import Any

from tqdm import tqdm

console_enabled = ContextVar("console_enabled", default=True)
"""False in a worker process, whose output would interleave with that of the other workers."""


def create_progress_bar(*args: Any, **options: Any) -> Any:
    """Return a transient `tqdm` bar, which is drawn only on a terminal and if `console_enabled`."""
    options |= {"leave": False, "disable": None if console_enabled.get() else True}
    return tqdm(*args, **options)

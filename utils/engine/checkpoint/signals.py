"""Defers termination signals until the run has saved a snapshot."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

SIGNAL_NAMES = ("SIGTERM", "SIGINT", "SIGUSR2")
"""submitit uses SIGUSR2 to announce Slurm's time limit."""


class DeferredSignals:
    """Records a termination signal, and later passes it to the previous handler."""

    def __init__(self) -> None:
        self.pending = 0
        """The number of the received signal, or 0."""
        self._previous_handlers: dict[int, Any] = {}

    @contextmanager
    def defer(self) -> Iterator[None]:
        """Defer signals until `deliver` or the end of this context, if this is the main thread."""
        if threading.current_thread() is threading.main_thread():
            for number in (getattr(signal, n) for n in SIGNAL_NAMES if hasattr(signal, n)):
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    self._previous_handlers[number] = signal.signal(number, self._record)
        try:
            yield
        finally:
            while self._previous_handlers:
                signal.signal(*self._previous_handlers.popitem())
        if self.pending:
            signal.raise_signal(self.pending)

    def deliver(self, number: int) -> None:
        """Run the previous handler of signal `number`, which usually ends the process."""
        self.pending = 0
        if number in self._previous_handlers:
            signal.signal(number, self._previous_handlers[number])
            signal.raise_signal(number)
            signal.signal(number, self._record)

    def _record(self, number: int, _: object) -> None:
        # Slurm and a parent process may both send SIGTERM, so only a second SIGINT is immediate.
        if self.pending == number == signal.SIGINT:
            self.deliver(number)
        else:
            self.pending = number

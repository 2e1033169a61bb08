"""Saves snapshots inside a task, at a time interval and when the process receives a signal.

A task's Python code cannot be suspended and stored. A resumed run executes the task from its start
instead, and each training stage loads its own snapshot: its last step, or the interrupted one.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from utils.engine import ranks
from utils.engine.checkpoint.serialization import State
from utils.engine.checkpoint.signals import DeferredSignals

SECONDS_KEY = "seconds"
SYNC_INTERVAL_STEPS = 20
"""Steps between all-gathers of the stop and save flags. Each all-gather synchronizes the GPUs."""


def split_snapshots(stored: Mapping[str, Tensor]) -> dict[int, State]:
    """Return the snapshot of each stage in a state that `SnapshotManager` has written."""
    snapshots: dict[int, State] = defaultdict(dict)
    for key, tensor in stored.items():
        if key != SECONDS_KEY:
            stage_index, _, name = key.partition("/")
            snapshots[int(stage_index)][name] = tensor
    return dict(snapshots)


def join_snapshots(snapshots: Mapping[int, State], seconds: float) -> State:
    """Return one state with the snapshot of each stage, and the task's elapsed `seconds`."""
    state = {SECONDS_KEY: torch.tensor(seconds)}
    for stage_index, snapshot in snapshots.items():
        state |= {f"{stage_index}/{key}": tensor for key, tensor in snapshot.items()}
    return state


class SnapshotManager:
    """Holds the snapshots of the current task's stages.

    Args:
        write: Stores all snapshots of the task. Without it, no snapshot is created.
        interval: The number of seconds between writes.
    """

    def __init__(
        self, write: Callable[[State], None] | None = None, interval: float = math.inf
    ) -> None:
        self.signals = DeferredSignals()
        self._write = write
        self._interval = interval
        self._step_count = 0
        self.begin_task()

    def begin_task(self, stored: Mapping[str, Tensor] | None = None) -> None:
        """Reset the snapshots to `stored`, the last state that was written during this task."""
        self.resumed_seconds = float(stored[SECONDS_KEY]) if stored else 0.0
        """The time that earlier processes spent on this task."""
        self._snapshots = split_snapshots(stored or {})
        self._stage_index = -1
        self._is_dirty = False
        self._start_time = time.monotonic()
        self._write_time = self._start_time

    def begin_stage(self) -> State | None:
        """Advance to the next stage, and return its snapshot if an earlier process reached it."""
        self._stage_index += 1
        return self._snapshots.get(self._stage_index)

    def store_snapshot(self, create_snapshot: Callable[[], State]) -> None:
        """Replace the current stage's snapshot in memory."""
        if self._write:
            self._snapshots[self._stage_index] = create_snapshot()
            self._is_dirty = True

    def maybe_save_snapshot(self, create_snapshot: Callable[[], State] | None = None) -> None:
        """Write the snapshots if the interval has passed or a signal is pending, then deliver it.

        All processes must call this between batches. Inside a stage, `create_snapshot` provides
        the current state.
        """
        self._step_count += 1
        is_multi_gpu = ranks.get_world_size() > 1 and torch.cuda.is_initialized()
        if not self._write or (is_multi_gpu and self._step_count % SYNC_INTERVAL_STEPS):
            return
        is_due = time.monotonic() - self._write_time >= self._interval
        flags = ranks.all_gather_object((self.signals.pending, is_due))
        signal_number = max(number for number, _ in flags)
        if signal_number or any(is_due for _, is_due in flags):
            if create_snapshot:
                self.store_snapshot(create_snapshot)
            self._flush(self._write)
        if signal_number:
            self.signals.deliver(signal_number)

    def _flush(self, write: Callable[[State], None]) -> None:
        if self._is_dirty:
            seconds = self.resumed_seconds + time.monotonic() - self._start_time
            ranks.run_on_rank_zero(lambda: write(join_snapshots(self._snapshots, seconds)))
        self._write_time = time.monotonic()
        self._is_dirty = False

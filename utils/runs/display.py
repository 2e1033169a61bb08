"""Shows the progress of runs: as a bar on a terminal, and otherwise as periodic lines."""

import sys
import time
from dataclasses import dataclass, field
from typing import Any

from tqdm import tqdm

from utils.engine import ranks
from utils.engine.learner.time_estimate import format_duration
from utils.runs.records import RunRecord
from utils.system.files import escape_surrogates
from utils.system.progress import console_enabled, create_progress_bar

LINE_INTERVAL_SECONDS = 60.0
BAR_FORMAT = "{desc} |{bar}|"
"""The bar fills the width that the text leaves. A narrow terminal truncates the text."""


@dataclass
class ProgressDisplay:
    run_count: int
    run_number: int = 0
    _bar: Any = None
    _last_write_time: float = field(default_factory=time.monotonic)

    def show_task(self, record: RunRecord, remaining_seconds: float | None) -> None:
        """Update the bar, or print a line, before a task starts."""
        if ranks.get_rank():
            return
        completed_count = len(record.tasks)
        task_count = len(record.task_sizes)
        parts = [f"{self._format_run_name(record)}: task {completed_count + 1} of {task_count}"]
        parts += [f"about {format_duration(remaining_seconds)} left"] if remaining_seconds else []
        parts += (
            [f"accuracy {record.tasks[-1].cnn.top1}"]
            if completed_count and not record.scenario.caveat
            else []
        )
        if self._bar is None:
            self._bar = create_progress_bar(total=task_count, bar_format=BAR_FORMAT)
        if not self._bar.disable:
            self._bar.n = completed_count
            self._bar.set_description_str(", ".join(parts))
        elif time.monotonic() - self._last_write_time > LINE_INTERVAL_SECONDS:
            self._write_line(", ".join(parts))

    def finish_run(self, record: RunRecord, outcome: str) -> None:
        """Close the bar and print `outcome` after the run's name."""
        self.close()
        self._write_line(f"{self._format_run_name(record)}: {outcome}")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None

    def _format_run_name(self, record: RunRecord) -> str:
        name = f"{record.title}, seed {record.config['seed']}"
        return f"Run {self.run_number} of {self.run_count}, {name}" if self.run_count > 1 else name

    def _write_line(self, line: str) -> None:
        if not ranks.get_rank() and console_enabled.get():
            tqdm.write(escape_surrogates(line), file=sys.stdout)
            sys.stdout.flush()
        self._last_write_time = time.monotonic()

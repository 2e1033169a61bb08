"""Wraps a run as a job for another process or host."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from utils.experiment.plan import Run
from utils.system.errors import UserError

TrainFunction = Callable[[Sequence[Run], bool, bool], list[Path]]
"""The signature of `trainer.train`, which takes runs, `fresh` and `reuse`."""
JobResult = Path | str
"""The directory of a finished run, or an error message."""


@dataclass(frozen=True)
class Job:
    name: str
    run: Run
    train: TrainFunction
    reuse: bool = False

    def __call__(self, device: str) -> JobResult:
        """Train or resume the run on `device`."""
        settings = self.run.settings.model_copy(update={"device": [device]})
        try:
            return self.train([replace(self.run, settings=settings)], False, self.reuse)[0]
        except (UserError, OSError) as error:
            return str(error)

    def checkpoint(self, device: str) -> Any:
        """Return the submission that submitit requeues. The run has already saved its state."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, device)

"""Locks a run's directory, and reads and writes its checkpoints."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from utils.engine.checkpoint.serialization import State
from utils.runs.migrations.format_3 import migrate_to_format_3
from utils.runs.records import RESULTS_FILE_NAME, ReuseRecord, RunRecord
from utils.runs.state_file import read_state, write_state
from utils.system.errors import UserError
from utils.system.files import read_json, write_json

log = logging.getLogger("iprompt")


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    @property
    def checkpoint_file(self) -> Path:
        return self.path / "checkpoint.json"

    @property
    def results_file(self) -> Path:
        return self.path / RESULTS_FILE_NAME

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Lock the directory and delete partially written files. Raise if it is already locked."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            file_lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise UserError(
                f"another process is training {self.path}; wait for it or stop it"
            ) from None
        with file_lock:
            for partial_file in self.path.glob(".*.part"):
                partial_file.unlink()
            yield

    def read_record(self) -> RunRecord:
        """Read results.json if it exists, because checkpoint.json may then have been deleted."""
        return RunRecord.read(
            self.results_file if self.results_file.exists() else self.checkpoint_file
        )

    def record_reuse(self, run: RunRecord) -> None:
        """Append a `ReuseRecord` to the stored record if the code of `run` differs from it."""
        stored = self.read_record()
        file = self.results_file if self.results_file.exists() else self.checkpoint_file
        if not stored.accepts_fingerprint(run.code_fingerprint):
            changed_files = stored.list_changed_files(run.code_files) if stored.code_files else []
            log.warning(
                "Reusing %s, although %s.", self.path, stored.describe_code_change(run.code_files)
            )
            new_reuse = ReuseRecord(
                when=run.started, code_fingerprint=run.code_fingerprint, changed_files=changed_files
            )
            reuses = [reuse.model_dump() for reuse in (*stored.reused, new_reuse)]
            write_json(file, read_json(file) | {"reused": reuses})

    def save_checkpoint(self, record: RunRecord, state: State) -> None:
        """Write `state`, commit the task by replacing checkpoint.json, and delete older states."""
        state_file = self.get_checkpoint_state_file(record)
        write_state(state_file, state)
        self._write_record(record)
        for obsolete_file in set(self.path.glob("*-task-*.safetensors")) - {state_file}:
            obsolete_file.unlink()

    def save_snapshots(self, record: RunRecord, state: State) -> None:
        """Write `state`, which holds the snapshots of the unfinished task."""
        if not self.checkpoint_file.exists():
            self._write_record(record)
        write_state(self._get_snapshot_file(record), state)
        log.info("Saved task %d as far as it has come.", len(record.tasks) + 1)

    def read_checkpoint(self, record: RunRecord) -> State:
        """Return the state after the last finished task, in format 3 or later."""
        images_per_class = record.train_images / max(1, sum(record.task_sizes))
        model_name = str(record.config.get("model_name"))
        class_count = sum(record.completed_task_sizes)
        return migrate_to_format_3(
            read_state(self.get_checkpoint_state_file(record)),
            model_name,
            class_count,
            images_per_class,
        )

    def read_snapshots(self, record: RunRecord) -> State | None:
        """Return the snapshots of the unfinished task, or None if none were saved."""
        file = self._get_snapshot_file(record)
        return read_state(file, "delete it to start that task again") if file.exists() else None

    def get_checkpoint_state_file(self, record: RunRecord) -> Path:
        return self.path / f"after-task-{len(record.tasks)}.safetensors"

    def _get_snapshot_file(self, record: RunRecord) -> Path:
        return self.path / f"within-task-{len(record.tasks) + 1}.safetensors"

    def _write_record(self, record: RunRecord) -> None:
        write_json(self.checkpoint_file, record.model_dump())

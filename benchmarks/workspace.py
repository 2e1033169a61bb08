"""A temporary directory in which each measurement runs as a subprocess."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.ipc import RESULT_PREFIX
from utils.system.files import ROOT

Result = dict[str, Any]
"""What a worker sends, with its peak memory as "gb" and its total run time as "seconds"."""


@dataclass(frozen=True)
class Workspace:
    """Runs workers in `directory`. A worker is a module's name relative to `benchmarks`."""

    directory: Path
    pilot: Path | None = None
    pilot_packages: Path | None = None

    def run_worker(
        self, worker: str, job: str, env: Mapping[str, str] | None = None, **arguments: Any
    ) -> Result:
        """Run `job` of `worker` with the toolbox on the import path, and with `env` set."""
        return self._run_process(worker, job, arguments, [ROOT], env or {})

    def run_pilot_worker(self, worker: str, job: str, **arguments: Any) -> Result:
        """Run `job` of `worker` with PILOT on the import path. Without PILOT, return no values."""
        if not self.pilot:
            return {}
        # ROOT must not be on the path, because our `backbone` package would shadow PILOT's.
        link = self.directory / "shared" / "benchmarks"
        if not link.exists():
            link.parent.mkdir()
            link.symlink_to(ROOT / "benchmarks")
        import_path = [self.pilot, *filter(None, [self.pilot_packages]), link.parent]
        hint = "\nPILOT needs timm 0.6: see --pilot-packages."
        return self._run_process(worker, job, arguments, import_path, {}, hint)

    def read_pilot_config(self, name: str) -> dict[str, Any]:
        """Return PILOT's config `name`, or no keys if there is no checkout or no such file."""
        if not self.pilot or not (path := self.pilot / "exps" / f"{name}.json").is_file():
            return {}
        return json.loads(path.read_bytes())

    def _run_process(
        self,
        worker: str,
        job: str,
        arguments: Mapping[str, Any],
        import_path: list[Path],
        env: Mapping[str, str],
        error_hint: str = "",
    ) -> Result:
        entries = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        inherited_path = [path for entry in entries if (path := Path(entry).resolve()) != ROOT]
        python_path = os.pathsep.join(map(str, [*import_path, *inherited_path]))
        start_time = time.perf_counter()
        process = subprocess.run(
            [sys.executable, "-m", f"benchmarks.{worker}", job, json.dumps(arguments)],
            cwd=self.directory,
            env={**os.environ, **env, "PYTHONPATH": python_path},
            capture_output=True,
            text=True,
        )
        seconds = time.perf_counter() - start_time
        if process.returncode:
            sys.exit(f"{worker} {job} failed:\n{process.stderr[-2000:]}{error_hint}")
        result = json.loads(process.stdout.rpartition(RESULT_PREFIX)[2].splitlines()[0])
        return result | {"seconds": seconds}

"""The lock on a run directory."""

import signal
import subprocess
import sys

import pytest

from utils.runs.directory import RunDirectory
from utils.system.errors import UserError
from utils.system.files import ROOT

HOLD_LOCK_SCRIPT = """
import pathlib, sys
from utils.runs.directory import RunDirectory

with RunDirectory(pathlib.Path(sys.argv[1])).lock():
    print("locked", flush=True)
    sys.stdin.read()
"""


@pytest.mark.slow
def test_lock_rejects_second_process_until_holder_is_killed(tmp_path):
    directory = RunDirectory(tmp_path)
    partial_file = tmp_path / ".checkpoint.json.1.part"
    command = [sys.executable, "-c", HOLD_LOCK_SCRIPT, tmp_path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, text=True, **pipes) as holder:
        assert holder.stdout.readline() == "locked\n"
        partial_file.touch()
        with pytest.raises(UserError, match="another process is training"), directory.lock():
            pass
        assert partial_file.exists()
        holder.kill()
        assert holder.wait() == -signal.SIGKILL
    with directory.lock():
        assert not partial_file.exists()

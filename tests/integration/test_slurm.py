"""`sweep --slurm`, with mocks of Slurm's commands that run the jobs locally."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import results

from main import main
from utils.system.files import ROOT

# Starts all jobs of the array at once, as background processes.
SBATCH = """#!/bin/bash
last=$(sed -n 's/^#SBATCH --array=0-\\([0-9]*\\).*/\\1/p' "$1")
cp "$1" submitted.sh
echo "JobID|State|NodeList" > states
for task in $(seq 0 $last); do
  export SLURM_ARRAY_JOB_ID=7 SLURM_ARRAY_TASK_ID=$task SLURM_JOB_ID=7$task
  (bash submitted.sh; echo "7_$task|COMPLETED|here" >> states) > job$task.log 2>&1 &
done
echo "Submitted batch job 7"
"""
SRUN = f"""#!/bin/bash
while [ "$1" != "{sys.executable}" ]; do shift; done
exec "$@"
"""
REJECTING_SBATCH = '#!/bin/bash\ncp "$1" submitted.sh\nexit 1\n'


@pytest.fixture
def mock_slurm_directory(tmp_path, monkeypatch):
    """Write mocks of Slurm's commands, and return their directory, which is first on PATH."""
    (directory := tmp_path / "bin").mkdir()
    for name, script in {
        "sbatch": SBATCH,
        "srun": SRUN,
        "sacct": "#!/bin/bash\ncat states\n",
    }.items():
        (directory / name).write_text(script)
        (directory / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{directory}{os.pathsep}{os.environ['PATH']}")
    return directory


@pytest.mark.parametrize(
    ("options", "memory"),
    [
        ([], "mem=24G"),
        (["--grid", "seed=1,2", "--set", "cache_gb=40.5"], "mem=57G"),
        (["mem=5G"], "mem=5G"),
        (["mem_per_cpu=2G"], "mem-per-cpu=2G"),
        (["mem_per_gpu=9G"], "mem-per-gpu=9G"),
        (['additional_parameters={"mem-per-cpu":"3G"}'], "mem-per-cpu=3G"),
    ],
)
def test_script_has_exactly_one_memory_option(
    options, memory, config, mock_slurm_directory, run_failing_command
):
    (mock_slurm_directory / "sbatch").write_text(REJECTING_SBATCH)
    assert "Slurm refused" in run_failing_command("sweep", config(), "--slurm", *options)
    assert re.findall(r"#SBATCH --(mem.*)", Path("submitted.sh").read_text()) == [memory]


@pytest.mark.parametrize(("options", "cpu_count"), [([], 4), (["cpus_per_task=6"], 6)])
def test_script_has_no_wckey_and_passes_cpu_count_to_srun(
    options, cpu_count, config, mock_slurm_directory, run_failing_command
):
    (mock_slurm_directory / "sbatch").write_text(REJECTING_SBATCH)
    run_failing_command("sweep", config(), "--slurm", *options)
    script = Path("submitted.sh").read_text()
    assert "--wckey" not in script
    (srun_line,) = re.findall(r"^srun .*", script, re.M)
    assert f"--cpus-per-task={cpu_count}" in srun_line.split()


def test_newline_in_output_directory_is_rejected_before_any_script_is_written(
    config, mock_slurm_directory, run_failing_command, tmp_path
):
    (mock_slurm_directory / "sbatch").write_text(REJECTING_SBATCH)
    file = config(output_dir="two\nlines")
    paths = set(tmp_path.rglob("*"))
    assert '"output_dir" has a control character' in run_failing_command("sweep", file, "--slurm")
    assert set(tmp_path.rglob("*")) == paths


@pytest.mark.slow
def test_importing_submitit_keeps_log_handlers_open(mock_slurm_directory, tmp_path):
    script = (
        "import logging, os, pathlib, sys\n"
        "from utils.experiment.slurm import SlurmCluster\n"
        "logging.basicConfig(filename=sys.argv[1], filemode='w', format='%(message)s')\n"
        "SlurmCluster({}, pathlib.Path(sys.argv[1]).with_name('jobs'))\n"
        "logging.warning(os.getenv('SUBMITIT_LOG_LEVEL', 'open'))"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "log"], cwd=ROOT, check=True)
    assert (tmp_path / "log").read_text() == "open\n"


@pytest.mark.slow
def test_unfinished_runs_are_submitted_as_one_array(config, mock_slurm_directory, capsys):
    assert main(["--config", config(tuned_epoch=1)]) == 0
    argv = ["sweep", "toy.json", "--grid", "seed=1,2,3", "--slurm", "partition=short", "time=5"]
    assert main([*argv[:-1], "time=04:00:00"]) == 1
    assert main(argv) == 0
    assert "3 runs, 1 finished already" in capsys.readouterr().out
    assert sorted(run["config"]["seed"] for run in results().values()) == [1, 2, 3]
    script = Path("submitted.sh").read_text()
    for option in ("partition=short", "time=5", "gpus-per-node=1", "array=0-1"):
        assert f"#SBATCH --{option}" in script

"""The command line's start-up, errors and console output."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import results, write_classes

from main import main
from utils.system.files import ROOT


@pytest.mark.parametrize("argv", [["--help"], ["--config", "invalid.json"]])
def test_help_and_invalid_json_do_not_import_torch(argv, tmp_path):
    (tmp_path / "invalid.json").write_text("{")
    command = [sys.executable, "-X", "importtime", ROOT / "main.py", *argv]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == (argv != ["--help"])
    assert "utils.experiment.config" in process.stderr
    assert not any(word in process.stderr for word in ("torch", "numpy", "Traceback"))


@pytest.mark.slow
def test_error_is_the_only_stderr_output(tmp_path):
    command = [sys.executable, ROOT / "main.py", "--config", "quickstart", "--set", "nonsense=1"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (1, 'error: unknown key "nonsense"\n')


def test_unknown_command_gets_a_suggestion(capsys):
    with pytest.raises(SystemExit):
        main(["compair", "iprompt"])
    assert 'did you mean "compare"' in capsys.readouterr().err


def test_list_prints_builtin_names(capsys):
    assert main(["list"]) == 0
    words = set(capsys.readouterr().out.split())
    assert {"coda_prompt", "iprompt_inr", "small", "table1", "cifar224"} <= words


@pytest.mark.slow
def test_console_shows_run_numbers_and_log_has_task_details(config, capsys):
    assert (
        main(["compare", config(), config("b.json", model_name="l2p"), "--set", "seed=[1,2]"]) == 0
    )
    progress_output = capsys.readouterr().out.partition("Accuracy:")[0]
    assert "Run 3 of 4, L2P, seed 1" in progress_output
    assert len(progress_output.splitlines()) <= 4 + 4
    for log in Path("logs").rglob("train.log"):
        assert log.read_text().count("CNN top1 curve") == log.read_text().count("Learning on") == 3


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject such file names")
def test_non_utf8_paths_work_and_are_escaped_in_reports(config, image_dataset, capfdbinary):
    root = Path(os.fsdecode(b"f\xeate"))
    write_classes(root, 2, 5)
    class_directory = (root / "class0").rename(root / os.fsdecode(b"caf\xe9"))
    (class_directory / "0.png").rename(class_directory / os.fsdecode(b"\xe9t\xe9.png"))
    weights = shutil.copy(image_dataset.with_name("vit.safetensors"), f"{root}.safetensors")
    names = {"data_root": str(root), "prefix": str(root), "output_dir": f"{root}-logs"}
    file = config(**names, backbone_weights=weights, tuned_epoch=1, keep_images=True)
    assert main(["compare", file, "--out", "out"]) == 0
    (run,) = results(names["output_dir"])
    assert r"data_root: f\udceate" in (run / "train.log").read_text("utf-8")
    assert r"folder f\udceate" in Path("out/index.html").read_text("utf-8")
    assert main(["predict", str(run), str(class_directory)]) == 0
    assert main(["export", str(run), f"{root}.pt2"]) == 0
    stdout, stderr = capfdbinary.readouterr()
    assert b"f\xeate/caf\xe9/\xe9t\xe9.png," in stdout
    assert b"Traceback" not in stderr

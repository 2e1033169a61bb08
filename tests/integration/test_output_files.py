"""`report` and `evaluate` never replace or hide the user's files."""

import shutil
from pathlib import Path

import pytest

import iprompt
from main import main
from utils.system.errors import UserError
from utils.system.output_files import write_output_files


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


def test_only_unedited_output_files_are_replaced_or_deleted(tmp_path):
    write_output_files(tmp_path, {"a.csv": b"1", "old-1.pdf": b"1"})
    (tmp_path / "old-2.pdf").write_bytes(b"the user's")
    write_output_files(tmp_path, {"a.csv": b"2"}, "old-*.pdf")
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["a.csv", "old-2.pdf"]
    assert (tmp_path / "a.csv").read_bytes() == b"2"
    (tmp_path / "a.csv").write_bytes(b"edited")
    expected = read_files(tmp_path)
    with pytest.raises(UserError, match=r"has a\.csv, which iprompt did not write"):
        write_output_files(tmp_path, {"b.csv": b"3", "a.csv": b"3"})
    assert read_files(tmp_path) == expected


def test_report_keeps_the_users_tables(config, run_failing_command):
    iprompt.train(config(model_name="simplecil"))
    Path("paper").mkdir()
    Path("paper/tables.tex").write_text("mine")
    assert "tables.tex" in run_failing_command("report", "logs", "--out", "paper")
    assert read_files("paper") == {"tables.tex": b"mine"}


def test_evaluation_in_an_image_directory_hides_no_image(config, image_dataset):
    (run,) = iprompt.train(config(model_name="simplecil"))
    shutil.copytree(image_dataset / "test", "images")
    model = iprompt.load(run)
    expected = model.predict("images")
    assert main(["evaluate", "logs", "images", "--out", "images/class0"]) == 0
    assert model.predict("images") == expected

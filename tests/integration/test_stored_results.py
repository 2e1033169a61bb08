"""`report --stored`, and the study that produces the stored runs."""

import json

import pytest

import iprompt
from main import main
from utils.experiment.study import load_study
from utils.system.files import ROOT, read_json

STORED_RUN = ROOT / "results/cifar224/iprompt/results.json"


@pytest.fixture
def write_run(tmp_path, monkeypatch):
    """Return a function that writes a user's run with the protocol of the stored I-Prompt run."""
    monkeypatch.chdir(tmp_path)

    def write(**changes):
        record = read_json(STORED_RUN)
        record |= {"title": "Mine", "method": record["method"] | {"model_name": "mine.py"}}
        (tmp_path / "logs").mkdir()
        (tmp_path / "logs/results.json").write_text(json.dumps(record | changes))

    return write


def test_report_adds_stored_runs_of_the_same_protocol(write_run, capsys):
    write_run(data_fingerprint="another image order", split="official")
    assert main(["report", "logs", "--stored"]) == 0
    output = capsys.readouterr().out
    assert output.count("Accuracy: ") == 1
    assert "CODA-Prompt, stored" in output
    assert str(read_json(STORED_RUN)["last_acc"]) in output
    assert "SimpleCIL" not in output  # its stored run has other weights


def test_report_omits_stored_runs_on_other_images(write_run):
    write_run(data_fingerprint="other images")
    assert list(iprompt.report("logs", stored=True).results) == ["Mine"]


@pytest.mark.parametrize(("dataset", "run_count"), [("cub", 7), ("cifar224", 12)])
def test_study_selects_named_runs_by_data_set(dataset, run_count):
    comparisons = load_study("reproduce", [], {}, [dataset]).comparisons
    datasets = [config.merge_layers()["dataset"] for ((_, config),) in comparisons]
    assert datasets == [dataset] * run_count

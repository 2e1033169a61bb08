"""Runs that releases 0.1.0 to 0.3.0 stored load, predict and extend as they did then.

stored/version-1 is an I-Prompt+ run of 0.1.0. stored/version-2 and stored/version-3 hold runs of
0.2.0 and 0.3.0, with the labels and confidences that they predicted.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import STORED_DIRECTORY, results, write_classes
from safetensors.torch import load_file

import iprompt
from main import main
from utils.report.collect import collect_comparisons
from utils.report.summary import create_cost_table
from utils.runs.stored import StoredRun

VERSION_1 = STORED_DIRECTORY / "version-1"
VERSION_2 = STORED_DIRECTORY / "version-2"
LABELS = {
    f"{file.parent.name}/{name}": labels
    for file in sorted(STORED_DIRECTORY.glob("*/labels.json"))
    for name, labels in json.loads(file.read_text()).items()
}


def test_format_1_results_keep_every_value():
    stored = json.loads((VERSION_1 / "results.json").read_text())
    (comparison,) = collect_comparisons([VERSION_1])
    for part in ("config", "method"):
        stored[part] |= {"class_rank": 0, "class_share": 0.1, "feature_depths": 1}
        stored[part] |= {"head_init": "zero"}
        stored[part] |= {"unit_features": False, "rows": -(-stored["config"]["size"] // 3)}
    stored["protocol"] |= {"flip": True, "balance": False}
    assert comparison.first_run.model_dump(exclude_unset=True) == stored
    assert (comparison.first_run.backward_transfer, comparison.first_run.kept_bytes) == (None, None)
    assert list(map(str, create_cost_table(comparison, "").rows[0][1][-5:])) == ["-"] * 5


@pytest.mark.parametrize("record", ["results.json", "checkpoint.json"])
def test_format_1_checkpoint_keeps_tensors_and_logits(record, tmp_path):
    for name in (record, "after-task-3.safetensors"):
        shutil.copy(VERSION_1 / name, tmp_path)
    stored = load_file(tmp_path / name)
    learner = StoredRun.find(tmp_path).load_learner({})
    features = stored["gaussian.means"]
    expected = features @ stored["gaussian.weight"].T + stored["gaussian.bias"]
    torch.testing.assert_close(
        learner._network.gaussian(features) / 42, expected, atol=1e-3, rtol=1e-4
    )
    for key in stored.keys() - {"gaussian.weight", "gaussian.bias"}:
        migrated_key = key.replace("gaussian", "learner.statistics").replace(
            "scatter", "scatter_factor"
        )
        assert torch.equal(learner.state()[migrated_key], stored[key])


@pytest.mark.parametrize("name", LABELS)
def test_stored_run_predicts_recorded_labels_and_confidences(name, image_dataset):
    predictions = iprompt.load(STORED_DIRECTORY / name).predict(image_dataset / "test")
    labels, confidences = zip(*LABELS[name], strict=True)
    assert tuple(prediction.label for prediction in predictions) == labels
    assert [prediction.confidence for prediction in predictions] == pytest.approx(
        confidences, abs=2e-3
    )


def test_ranpac_statistics_migrate_from_format_2():
    stored = load_file(VERSION_2 / "ranpac" / "after-task-3.safetensors")
    statistics = iprompt.load(VERSION_2 / "ranpac").load_learner().statistics
    expected = torch.linalg.solve(stored["sums.G"] + 100 * torch.eye(40), stored["sums.Q"])
    torch.testing.assert_close(statistics.ridge(100.0), expected)


@pytest.mark.parametrize(
    "run", [VERSION_1, *(VERSION_2 / name for name in ("iprompt_plus", "simplecil", "ranpac"))]
)
def test_extended_stored_run_keeps_accuracy_on_old_classes(
    run, image_dataset, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    write_classes(Path("all"), 8, 10)
    Path("more").mkdir()
    Path("all/class7").rename("more/new")
    before = iprompt.load(run).evaluate(image_dataset / "test").accuracy
    assert main(["extend", str(run), "more"]) == 0
    assert [record["class_names"][6:] for record in results().values()] == [["new"]]
    assert iprompt.load("logs").evaluate(image_dataset / "test").accuracy >= before - 6
    assert iprompt.load("logs").evaluate("more").accuracy == 100

"""The runs that release 0.4.0 stored for every learner load, extend and resume as they did then.

`release_fixtures.py` recorded the archive and its expected predictions.
"""

import json
import shutil
import zipfile
from pathlib import Path

import pytest
from release_fixtures import get_predictions, train_learner

import iprompt

ARCHIVE = Path(__file__).parents[1] / "stored" / "format-3.zip"
with zipfile.ZipFile(ARCHIVE) as archive:
    EXPECTED = json.loads(archive.read("expected.json"))
QUICK_LEARNERS = {"iprompt_plus", "foster", "ease"}
LEARNERS = [
    pytest.param(name, marks=() if name in QUICK_LEARNERS else pytest.mark.slow)
    for name in EXPECTED
]


@pytest.fixture(scope="session")
def extracted_archive(tmp_path_factory):
    directory = tmp_path_factory.mktemp("format-3")
    shutil.unpack_archive(ARCHIVE, directory)
    return directory


@pytest.fixture(autouse=True)
def _use_archive_directory(extracted_archive, monkeypatch):
    monkeypatch.chdir(extracted_archive)


def assert_same_predictions(model, expected):
    labels, confidences = zip(*get_predictions(model), strict=True)
    expected_labels, expected_confidences = zip(*expected, strict=True)
    assert labels == expected_labels
    assert confidences == pytest.approx(expected_confidences, abs=1e-3)


@pytest.mark.parametrize("name", EXPECTED)
def test_finished_run_predicts_as_before(name):
    assert_same_predictions(
        iprompt.load(next(Path("finished", name).rglob("results.json"))), EXPECTED[name]["finished"]
    )


@pytest.mark.parametrize("name", [p for p in LEARNERS if "extended" in EXPECTED[p.values[0]]])
def test_finished_run_extends_as_before(name, tmp_path):
    model = iprompt.load(f"finished/{name}").extend("new_classes", output_dir=tmp_path)
    assert_same_predictions(iprompt.load(model.directory), EXPECTED[name]["extended"])


@pytest.mark.parametrize("name", LEARNERS)
def test_interrupted_run_resumes_to_the_same_model(name, tmp_path):
    shutil.copytree(f"interrupted/{name}", tmp_path / "logs")
    (checkpoint,) = (tmp_path / "logs").rglob("checkpoint.json")
    run = train_learner(name, str(tmp_path / "logs"), reuse=True)
    assert run.directory == checkpoint.parent
    assert_same_predictions(iprompt.load(run), EXPECTED[name]["finished"])

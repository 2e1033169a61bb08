"""The Python API that docs/python.md describes."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import iprompt
from main import main
from utils.system.files import ROOT


@pytest.mark.slow
def test_documented_example_runs(image_dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for directory, classes in {"pets": "0123", "labelled": "01", "more": "45"}.items():
        for label in classes:
            split = "test" if directory == "labelled" else "train"
            shutil.copytree(image_dataset / split / f"class{label}", f"{directory}/class{label}")
    Image.open(image_dataset / "test/class1/0.png").save("a.jpg")
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S)[1]
    backbone_arguments = (
        f'"test_vit", img_size=32, backbone_weights="{image_dataset.with_name("vit.safetensors")}"'
    )
    namespace = {}
    exec(
        code.replace('"vit_tiny_patch16_224"', backbone_arguments).replace(".onnx", ".pt2"),
        namespace,
    )
    assert [prediction.label for prediction in namespace["predictions"]] == ["class1"] * 2
    assert namespace["scores"].class_accuracy == {"class0": 100, "class1": 100}
    assert sorted(namespace["model"].class_names) == [f"class{label}" for label in range(6)]
    assert namespace["model"].directory != namespace["run"].directory
    assert Path("pets.pt2").exists()


@pytest.mark.slow
def test_compare_accepts_python_values_and_returns_html_report(config, image_dataset):
    files = [config(), config("other.json", model_name="linear_probe")]
    overrides = {"seed": range(1, 3), "task_sizes": (np.int64(6),), "data_root": image_dataset}
    report = iprompt.compare(files, **overrides)
    assert {label: [run.seed for run in runs] for label, runs in report.results.items()} == {
        "I-Prompt": [1, 2],
        "Linear probing": [1, 2],
    }
    assert '<th scope="row">Linear probing</th>' in report._repr_html_()
    assert (report.directory / "index.html").exists()
    with pytest.raises(iprompt.UserError, match='did you mean "tuned_epoch"'):
        iprompt.train(config(), tuned_epochs=1)


def test_evaluate_reports_class_accuracy_and_confusions(
    config, image_dataset, capsys, run_failing_command
):
    (run,) = iprompt.train(config(model_name="simplecil"))
    shutil.copytree(image_dataset / "test/class0", "labelled/class0")
    shutil.copytree(image_dataset / "test/class1", "labelled/CLASS1")
    shutil.copy(image_dataset / "test/class2/0.png", "labelled/class0/other.png")
    scores = iprompt.load(run).evaluate("labelled")
    assert (scores.accuracy, scores.mean_class_accuracy) == (85.71, 87.5)
    assert scores.confusions == [("class0", "class2", 1)]
    assert main(["evaluate", "logs", "labelled", "--out", "scores"]) == 0
    files = [
        Path(f"scores/{name}.csv").read_text("utf-8-sig") for name in ("classes", "confusions")
    ]
    assert "class0,4,75.0" in files[0]
    assert files[1] == "class,predicted,images\nclass0,class2,1\n"
    assert Image.open("scores/confusions.png").width > 500
    assert re.search(r"class0 +4 +75.00", capsys.readouterr().out)
    Path("labelled/CLASS1").rename("labelled/zebra")
    assert "classes that the model lacks: zebra" in run_failing_command(
        "evaluate", "logs", "labelled"
    )

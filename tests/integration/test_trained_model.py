"""The `predict`, `extend` and `export` commands on trained runs."""

import csv
import io
import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from helpers import (
    LEARNERS,
    create_args,
    load_weights,
    mark_slow_except,
    read_files,
    results,
    write_classes,
)
from PIL import Image
from safetensors.torch import save_file

from main import main
from utils import factory
from utils.data.files import list_images
from utils.runs.stored import StoredRun
from utils.system import extras
from utils.system.files import ROOT
from utils.trained import export

EXTENDABLE = [name for name in LEARNERS if factory.learner_class(name).extendable]


@pytest.fixture(scope="module")
def get_trained_run(tmp_path_factory, image_dataset):
    """Return a function that trains a learner once and returns its read-only run directory."""
    root = tmp_path_factory.mktemp("trained")

    def get_directory(name, **changes):
        output_directory = root / "-".join([name, *changes])
        if not output_directory.exists():
            args = create_args(
                image_dataset, name, output_dir=str(output_directory), init_lr=0.003, **changes
            )
            (root / "config.json").write_text(json.dumps(args))
            assert main(["--config", str(root / "config.json")]) == 0
        (directory,) = results(output_directory)
        return directory

    return get_directory


@pytest.fixture
def run_predict(capsys, tmp_path, monkeypatch):
    """Return a function that runs `predict` in `tmp_path` and returns the rows of its CSV."""
    monkeypatch.chdir(tmp_path)

    def run_command(*argv):
        capsys.readouterr()
        assert main(["predict", *map(str, argv)]) == 0
        return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))

    return run_command


@pytest.fixture
def extension_dataset(tmp_path):
    """Return a directory with two classes whose colors are not in `image_dataset`."""
    write_classes(tmp_path / "all", 8, 10)
    (directory := tmp_path / "more").mkdir()
    for name in ("class6", "class7"):
        (tmp_path / "all" / name).rename(directory / name)
    return directory


def compute_accuracy(rows):
    """Return the percentage of `rows` whose predicted class is their directory's name."""
    return round(100 * np.mean([Path(row["path"]).parent.name == row["class"] for row in rows]), 2)


@pytest.mark.parametrize("name", mark_slow_except(LEARNERS, "iprompt", "icarl"))
def test_predict_matches_recorded_accuracy(name, get_trained_run, image_dataset, run_predict):
    run = get_trained_run(name)
    rows = run_predict(run, image_dataset / "test")
    record = results(run)[run]
    assert [row["path"] for row in rows] == sorted(map(str, (image_dataset / "test").glob("*/*")))
    tasks = [record["class_names"][first : first + 2] for first in (0, 2, 4)]
    by_task = [
        [row for row in rows if Path(row["path"]).parent.name in class_names]
        for class_names in tasks
    ]
    assert list(map(compute_accuracy, by_task)) == record["accuracy_matrix"][-1]
    learner = StoredRun.find(run).load_learner({})
    (batch,) = learner.get_context().loader_factory.create_loader(
        np.array([rows[0]["path"]]), np.zeros(1)
    )
    expected = (learner.logit_scale * learner.logits(batch)).softmax(1).max().item()
    assert float(rows[0]["confidence"]) == pytest.approx(expected, abs=2e-4)


def test_predict_matches_recorded_accuracy_of_stream_run(
    get_trained_run, image_dataset, run_predict
):
    run = get_trained_run("mvp", stream="si_blurry", eval_period=20)
    assert (
        compute_accuracy(run_predict(run, image_dataset / "test")) == results(run)[run]["last_acc"]
    )


@pytest.mark.slow
def test_stream_run_loads_in_another_precision(get_trained_run, image_dataset, run_predict):
    run = get_trained_run("l2p", stream="si_blurry", precision="fp16")
    assert len(run_predict(run, image_dataset / "test", "--set", "precision=fp32")) == 18


@pytest.mark.slow
def test_weights_file_uses_normalization_of_backbone_tag(config):
    save_file(timm.create_model("vit_small_patch16_224", img_size=32).state_dict(), "w.safetensors")
    for tag in ("", ".dino"):
        overrides = {
            "backbone_type": f"vit_small_patch16_224{tag}",
            "backbone_weights": "w.safetensors",
        }
        assert main(["--config", config(model_name="simplecil", init_cls=6, **overrides)]) == 0
    means = {
        StoredRun.find(run).load_learner({}).get_context().loader_factory.transform.mean
        for run in results()
    }
    assert means == {(0.5, 0.5, 0.5), (0.485, 0.456, 0.406)}


def test_predict_labels_readable_images_and_reports_the_others(
    get_trained_run, image_dataset, tmp_path, capsys, monkeypatch
):
    run = shutil.copytree(get_trained_run("simplecil"), tmp_path / "run")
    record = results(run)[run]
    (run / "results.json").write_text(json.dumps(record | {"class_names": ['=1+1,"é"'] * 6}))
    monkeypatch.chdir(tmp_path)
    names = ["@a, b\n猫.JPG", "no extension"]
    for name in names:
        shutil.copy(image_dataset / "test/class0/0.png", name)
    Path("truncated.png").write_bytes((image_dataset / "test/class0/0.png").read_bytes()[:99])
    Image.new("1", (100_001, 1)).save("huge.png")
    capsys.readouterr()
    assert main(["predict", "run", names[0], "truncated.png", "huge.png", names[1]]) == 1
    stdout, stderr = capsys.readouterr()
    _, *rows = csv.reader(io.StringIO(stdout))
    assert [row[:2] for row in rows] == [
        [path, '\'=1+1,"é"'] for path in ("'" + names[0], names[1])
    ]
    assert "2 of 4 images are unreadable: truncated.png" in stderr
    assert "huge.png (over the limit" in stderr


def test_invalid_predict_and_export_arguments_are_rejected(
    get_trained_run, image_dataset, tmp_path, run_failing_command, monkeypatch
):
    run = get_trained_run("iprompt")
    images = image_dataset / "test"
    get_trained_run("simplecil")
    assert "there is no file or folder none.jpg" in run_failing_command("predict", run, "none.jpg")
    assert "no images in" in run_failing_command("predict", run, tmp_path)
    assert "holds no run" in run_failing_command("predict", tmp_path, images)
    assert "name one" in run_failing_command("predict", run.parents[5], images)
    assert '"img_size" cannot be set' in run_failing_command(
        "predict", run, images, "--set", "img_size=64"
    )
    (other := tmp_path / "other.safetensors").write_bytes(b"other weights")
    assert "the run trained on" in run_failing_command(
        "predict", run, images, "--set", f"backbone_weights={other}"
    )
    assert "should end in .onnx" in run_failing_command("export", run, tmp_path / "model.bin")
    monkeypatch.setattr(export, "MAX_ONNX_BYTES", 10**6)
    assert "too much for ONNX" in run_failing_command("export", run, tmp_path / "model.onnx")
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    assert "pip install onnx onnxscript" in run_failing_command(
        "export", run, tmp_path / "model.onnx"
    )


class FileCreatingPayload:
    """Creates the file "touched" when it is unpickled."""

    def __reduce__(self):
        return Path.touch, (Path("touched").absolute(),)


@pytest.mark.parametrize(
    "changes",
    [
        {"model_name": "..payload"},
        {"model_name": "payload.py"},
        {"backbone_weights": "payload.pth"},
        {"backbone_weights": "payload.npz"},
        {},
    ],
)
def test_untrusted_run_executes_no_code(
    changes, get_trained_run, image_dataset, tmp_path, run_failing_command, monkeypatch
):
    run = shutil.copytree(get_trained_run("iprompt"), tmp_path / "run")
    monkeypatch.chdir(run)
    Path("payload.py").write_text("open('touched', 'w')")
    torch.save({"x": FileCreatingPayload()}, "payload.pth")
    np.savez("payload.npz", **{"embedding/kernel": np.array([FileCreatingPayload()])})
    if not changes:
        Path("after-task-3.safetensors").write_bytes(pickle.dumps(FileCreatingPayload()))
    record = results(run)[run]
    record["config"] |= changes
    record["protocol"]["weights"] = "test_vit"
    Path("results.json").write_text(json.dumps(record))
    assert run_failing_command("predict", run, image_dataset / "test").startswith("error:")
    assert not Path("touched").exists()


@pytest.mark.parametrize("name", mark_slow_except(EXTENDABLE, "iprompt", "iprompt_plus"))
def test_extend_adds_classes_without_modifying_original_run(
    name, get_trained_run, extension_dataset, run_predict
):
    run = get_trained_run(name)
    before = read_files(run.parents[4])
    assert main(["extend", str(run), str(extension_dataset)]) == 0
    assert read_files(run.parents[4]) == before
    ((extended, record),) = results().items()
    assert record["class_names"] == [*results(run)[run]["class_names"], "class6", "class7"]
    assert (record["earlier_tasks"], record["task_sizes"]) == ([2] * 3, [2])
    assert list(map(sum, record["class_images"])) == [0] * 6 + [10, 10]
    assert record["accuracy_matrix"] == [[record["last_acc"]]]
    old = load_weights(run)
    new = load_weights(extended)
    # A learner that stores statistics recomputes the head's old rows from them.
    revises_old_rows = any(key.startswith("learner.") for key in old)
    frozen_prefixes = "pools." if revises_old_rows else ("pools.", "fc.weight", "fc.bias")
    for key in (key for key in old if key.startswith(frozen_prefixes)):
        assert torch.equal(new[key][: len(old[key])], old[key])
    rows = run_predict(extended, extension_dataset)
    assert len(rows) == 20
    assert {row["class"] for row in rows} & {"class6", "class7"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["iprompt", "iprompt_plus"])
def test_extend_twice_without_original_images(
    name, image_dataset, extension_dataset, config, run_predict, capsys
):
    data_root = shutil.copytree(image_dataset, "original")
    shutil.move("original/train/class4", "last/class4")
    shutil.move("original/train/class5", "last/class5")
    for label in (4, 5):
        shutil.rmtree(f"original/test/class{label}")
    file = config(model_name=name, data_root=data_root, size=5, tuned_epoch=6, output_dir="a")
    assert main(["--config", file]) == 0
    shutil.rmtree(data_root)
    assert main(["extend", "a", str(extension_dataset), "--set", "output_dir=b"]) == 0
    argv = ["extend", "b", "last", "--set", "output_dir=c"]
    assert main(argv) == 0
    assert [record["config"]["size"] for root in "abc" for record in results(root).values()] == [
        5,
        8,
        11,
    ]
    rows = run_predict("c", image_dataset / "test", extension_dataset)
    assert compute_accuracy(rows) >= (90 if name == "iprompt_plus" else 30)  # chance is 12.5
    assert main(argv) == main(["report", "c"]) == 0
    stdout = capsys.readouterr().out
    assert "Finished already" in stdout
    assert "2 classes after 6" in stdout


def test_extend_rejects_unsupported_runs_and_invalid_data(
    get_trained_run, extension_dataset, image_dataset, run_failing_command, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    run = get_trained_run("iprompt")
    assert "icarl does not support that" in run_failing_command(
        "extend", get_trained_run("icarl"), extension_dataset
    )
    assert "on a stream" in run_failing_command(
        "extend", get_trained_run("mvp", stream="si_blurry", eval_period=20), extension_dataset
    )
    assert "already knows class0, class1" in run_failing_command("extend", run, image_dataset)
    assert "there is no folder" in run_failing_command("extend", run, "nowhere")
    assert '"size" cannot be set' in run_failing_command(
        "extend", run, extension_dataset, "--set", "size=500"
    )
    assert "lies inside" in run_failing_command(
        "extend", run, extension_dataset, "--set", f"output_dir={run}/next"
    )
    (extension_dataset / "class6").rename(extension_dataset / "CLASS3")
    assert "already knows CLASS3" in run_failing_command("extend", run, extension_dataset)
    shutil.rmtree(extension_dataset / "CLASS3")
    assert "has one class" in run_failing_command("extend", run, extension_dataset)
    assert results() == {}
    assert main(["extend", str(get_trained_run("iprompt_plus")), str(extension_dataset)]) == 0
    assert [record["last_acc"] for record in results().values()] == [100]


STANDALONE_SCRIPT = """
import json, sys
import numpy as np, onnxruntime, torch
from PIL import Image
from torchvision import transforms as T

outputs = {}
for file in json.loads(sys.argv[1]):
    if file.endswith(".onnx"):
        session = onnxruntime.InferenceSession(file)
        info = json.loads(session.get_modelmeta().custom_metadata_map["iprompt.json"])
        model = lambda x: session.run(None, {"images": x.numpy()})[0]
    else:
        extra = {"iprompt.json": ""}
        model = torch.export.load(file, extra_files=extra).module()
        info = json.loads(extra["iprompt.json"])
    resize = T.Resize(info["resize_short_side"], T.InterpolationMode(info["interpolation"]))
    transform = T.Compose([resize, T.CenterCrop(info["centre_crop"]), T.ToTensor()])
    images = torch.stack([transform(Image.open(path)) for path in sys.argv[2:]])
    outputs[file] = info["class_names"], [
        np.concatenate([model(x) for x in images.split(size)]).tolist() for size in (1, 5, 18)
    ]
assert not {"utils", "backbone", "models"} & set(sys.modules)
print(json.dumps(outputs))
"""


@pytest.mark.slow
def test_exported_models_run_standalone_at_any_batch_size(
    get_trained_run, image_dataset, run_predict, tmp_path
):
    files = ["iprompt.onnx", "iprompt_plus.pt2", "dualprompt.pt2", "finetune.pt2"]
    for file in files:
        assert main(["export", str(get_trained_run(Path(file).stem)), file]) == 0
        assert str(ROOT).encode() not in Path(file).read_bytes()
    paths = list_images([image_dataset / "test"])
    command = [sys.executable, "-I", "-c", STANDALONE_SCRIPT, json.dumps(files), *paths]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    for file, (names, (single, *batched)) in json.loads(process.stdout).items():
        np.testing.assert_allclose(batched, [single] * 2, atol=1e-4)
        rows = run_predict(get_trained_run(Path(file).stem), *paths)
        assert [names[label] for label in np.argmax(single, 1)] == [row["class"] for row in rows]
        confidences = [float(row["confidence"]) for row in rows]
        np.testing.assert_allclose(np.max(single, 1), confidences, atol=0.02)

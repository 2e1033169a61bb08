"""Tests for runs on domains, few-shot protocols and image directories."""

import shutil
from pathlib import Path

import pytest
from data_helpers import list_files_except_locks, run_file_server
from helpers import LEARNERS, create_learner, results, train_tasks, write_classes
from model_helpers import mark_slow_except
from PIL import Image

import iprompt
from main import main
from utils import factory
from utils.system.errors import UserError


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"class_order": [0, 1]}, "lists 2 of the 6 classes"),
        ({"class_order": [0, 1, 2, 3, 4, 4]}, "lists 4 twice"),
        ({"class_order": [0, 1, 2, 3, 4, 6]}, "has no class 6"),
        ({"class_order": [*(f"class{i}" for i in range(5)), "clas5"]}, 'did you mean "class5"'),
        ({"shots": 8}, '"shots" is 8, more than the images of class'),
        ({"shots": 2, "imbalance": 5}, "exclude each other"),
        ({"stream": "si_blurry", "order_seed": 0}, "exclude each other"),
        ({"imbalance": 0.01}, "greater than or equal to 1"),
        ({"imbalance_shuffled": True}, 'needs "imbalance"'),
        ({"domains": ["tran"]}, 'no folder "tran" (did you mean "train"?)'),
        ({"domains": ["a"], "dataset": "digits"}, 'needs "dataset": "folder"'),
    ],
)
def test_invalid_protocol_fails_with_reason(overrides, message, config, run_failing_command):
    assert message in run_failing_command("--config", config(**overrides))


@pytest.mark.parametrize(
    "override",
    ["task_sizes=[50,40]", "increment=1", "prompt_layers=[12]", "img_size=100", "sise=10"],
)
def test_invalid_setting_fails_before_download(
    override, tmp_path, monkeypatch, run_failing_command
):
    monkeypatch.chdir(tmp_path)
    with run_file_server(monkeypatch) as server:
        assert "download" not in run_failing_command("--config", "iprompt_inr", "--set", override)
    assert server.requested_paths == []
    assert list_files_except_locks(tmp_path) == []


def test_shots_setting_is_part_of_protocol(config):
    full_config = config(model_name="simplecil")
    few_shot_config = config("few.json", model_name="icarl", shots=2)
    with pytest.raises(UserError, match="shots is null against 2"):
        iprompt.compare([full_config, few_shot_config])
    (run,) = iprompt.train(few_shot_config)
    assert run.results.train_images == 2 * 7 + 4 * 2
    assert "B0-Inc2, 2-shot" in str(iprompt.report("logs"))


@pytest.fixture(scope="module")
def domain_settings(tmp_path_factory):
    """Return the settings for four classes in "day", with a split, and darker in "night"."""
    root = tmp_path_factory.mktemp("domains")
    write_classes(root / "day/train", 4, 6, seed=0)
    write_classes(root / "day/test", 4, 2, seed=1)
    write_classes(root / "night", 4, 9, seed=2)
    for path in root.glob("night/*/*"):
        Image.open(path).point(lambda value: value // 2).save(path)
    return {"data_root": str(root), "domains": ["night", "day"]}


@pytest.mark.parametrize("name", mark_slow_except(LEARNERS, "iprompt", "icarl"))
def test_learner_learns_domains_or_is_rejected(name, domain_settings, image_dataset):
    overrides = domain_settings | {"tuned_epoch": 3, "init_lr": 0.003}
    learner, data = create_learner(name, image_dataset, **overrides)
    if factory.learner_class(name).learns_domains:
        assert train_tasks(learner, data)["per_task"][1] >= 75
    else:
        with pytest.raises(UserError, match=f"{name} cannot learn domains"):
            train_tasks(learner, data)


def test_domain_run_reports_each_domain_without_test_leakage(domain_settings, config, capsys):
    root = Path(shutil.copytree(domain_settings["data_root"], "domains"))
    shutil.copy(root / "day/test/class0/0.png", root / "day/test/class0/again.png")
    shutil.copytree(root / "day", root / "dusk")
    write_classes(Path("other"), 4, 2, seed=5)
    shutil.copytree("other", root / "dusk/test", dirs_exist_ok=True)
    shutil.copy(root / "day/test/class1/0.png", root / "dusk/train/class1/leaked.png")
    config_file = config(model_name="simplecil", data_root="domains", domains=["day", "dusk"])
    (run,) = iprompt.train(config_file)
    assert "Left out 1 test images that another domain trains on" in capsys.readouterr().out
    assert run.results.test_images == 7 + 9
    assert run.results.task_sizes == [4, 0]
    assert run.results.task_known_acc is None
    table = iprompt.report("logs").tables[0]
    cells = dict(zip(table.header[1:], table.rows[0][1], strict=True))
    accuracies = [cells[f"Domain: {name}"].value for name in ("day", "dusk")]
    assert accuracies == run.results.accuracy_matrix[-1]
    assert iprompt.load(run).extend("other").class_names == run.results.class_names

    shutil.rmtree(root / "night/class2")
    with pytest.raises(UserError, match="night lacks class2"):
        iprompt.train(config_file, domains=["day", "night"])


def test_run_logs_class_sizes_and_reports_per_class_accuracy(image_dataset, config, capsys):
    root = shutil.copytree(image_dataset, Path("copy").absolute())
    (root / "train/class0/notes.txt").write_text("not an image")
    for index in (0, 1):
        (root / f"test/class1/{index}.png").rename(root / f"test/class0/mislabeled{index}.png")
    config_file = config(model_name="simplecil", data_root=str(root))
    argv = ["--config", config_file, "--set", f"output_dir={root}/train/logs"]
    assert main(argv) == 0
    header, _, body = capsys.readouterr().out.partition("Running in")
    class_sizes = "'class0' 7+5, 'class1' 7+1, 'class2' 7+3"
    assert f"6 classes, with training+test images: {class_sizes}" in header
    assert "Passed over 1 files" in header
    (record,) = results(root).values()
    accuracies = dict(zip(record["class_names"], record["class_accuracy"], strict=True))
    assert (accuracies["class0"], accuracies["class1"]) == (60, 100)
    assert record["last_acc"] == 88.89
    assert body.splitlines()[-3].endswith(" 93.33")
    assert main(argv) == 0
    assert "Finished already" in capsys.readouterr().out
    assert main(["report", str(root), "--out", "report"]) == 0
    assert "class0,60.0" in Path("report/classes.csv").read_text("utf-8-sig")

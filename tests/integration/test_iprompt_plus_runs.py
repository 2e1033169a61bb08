"""Tests for I-Prompt+ and its baselines on imbalanced data and under `extend`."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import write_classes
from model_helpers import mark_slow_except
from PIL import Image

import iprompt
from main import main


def write_overlapping_classes(root, labels, images_per_class, seed):
    """Write classes that are fixed 2 x 2 patterns with enough noise to overlap."""
    rng = np.random.default_rng(seed)
    for label in labels:
        class_directory = Path(root, f"class{label}")
        class_directory.mkdir(parents=True)
        pattern = np.random.default_rng(label).normal(size=(2, 2, 3))
        for index in range(images_per_class):
            pixels = 128 + 35 * (pattern + 0.7 * rng.normal(size=pattern.shape))
            image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
            image.resize((32, 32), Image.Resampling.NEAREST).save(class_directory / f"{index}.png")


@pytest.mark.parametrize(
    "name", mark_slow_except(["iprompt_plus", "iprompt", "ranpac"], "iprompt_plus")
)
def test_minority_classes_are_learned_despite_majority_class(name, config):
    write_overlapping_classes("data/train", [0], 200, seed=0)
    write_overlapping_classes("data/train", [1, 2, 3], 5, seed=1)
    write_overlapping_classes("data/test", range(4), 30, seed=2)
    overrides = {"init_cls": 4, "batch_size": 16, "flip": False, "shuffle": False}
    (run,) = iprompt.train(config(model_name=name, data_root="data", **overrides))
    assert np.mean(run.results.class_accuracy[1:]) > 65  # I-Prompt scores 0 without `balance`


@pytest.mark.slow
def test_initial_classes_are_retained_after_eight_small_extensions(config):
    write_overlapping_classes("first", range(4), 12, seed=0)
    write_overlapping_classes("test", range(4), 50, seed=1)
    for step in range(8):
        write_overlapping_classes(f"more{step}", (4 + 2 * step, 5 + 2 * step), 6, seed=2 + step)

    def evaluate_after_extensions(**overrides):
        config_file = config(data_root="first", init_cls=4, batch_size=32, flip=False, **overrides)
        model = iprompt.load(*iprompt.train(config_file))
        for step in range(8):
            model.extend(f"more{step}")
        return model.evaluate("test").accuracy

    trained_accuracy = evaluate_after_extensions(model_name="iprompt_plus", tuned_epoch=10)
    frozen_accuracy = evaluate_after_extensions(model_name="iprompt_plus", tuned_epoch=0)
    assert trained_accuracy >= frozen_accuracy - 2  # four of 200 images
    assert trained_accuracy > evaluate_after_extensions(model_name="simplecil") + 5


@pytest.mark.parametrize(
    "name", mark_slow_except(["iprompt_plus", "simplecil", "ranpac"], "iprompt_plus")
)
@pytest.mark.parametrize("new_classes", [[], ["class7"]])
def test_extend_accepts_images_of_known_classes(name, new_classes, config, image_dataset, capsys):
    for label in "0234":
        shutil.copytree(image_dataset / f"train/class{label}", f"first/class{label}")
    shutil.copytree(image_dataset / "train/class1", "more/CLASS4")
    shutil.copytree(image_dataset / "test/class1", "labeled/class4")
    shutil.copytree(image_dataset / "test/class0", "labeled/class0")
    for class_name in new_classes:
        write_classes(Path("all"), 8, 7)
        Path("all", class_name).rename(f"more/{class_name}")
    (run,) = iprompt.train(config(model_name=name, data_root="first", output_dir="a"))
    assert iprompt.load(run).evaluate("labeled").class_accuracy["class4"] < 50
    capsys.readouterr()
    assert main(["extend", "a", "more", "--test", "labeled"]) == 0
    assert "Accuracy on 6 images: 100.00%" in capsys.readouterr().out
    model = iprompt.load("logs")
    assert model.class_names == [*run.results.class_names, *new_classes]
    if name != "ranpac":  # RanPAC's counts are reweighted to balance the classes
        first_counts = np.array(run.results.class_images)[:, 0]
        added_counts = np.array(model.results.class_images)[:4, 0]
        counts = model.load_learner().statistics.counts.tolist()
        assert counts[:4] == (first_counts + added_counts).tolist()
    assert len(model.load_learner().statistics.counts) == len(model.class_names)
    assert "Earlier classes were not measured." in str(iprompt.report("logs"))


def test_extend_prints_no_accuracy_without_test_directory(
    config, image_dataset, capsys, run_failing_command
):
    shutil.copytree(image_dataset / "train/class0", "more/other")
    assert main(["--config", config(model_name="simplecil", output_dir="a")]) == 0
    assert "nowhere" in run_failing_command("extend", "a", "more", "--test", "nowhere")
    assert not Path("logs").exists()
    assert main(["extend", "a", "more"]) == 0
    output = capsys.readouterr().out
    assert "Earlier classes were not measured. --test FOLDER" in output
    assert not re.search("CNN|Acc", output)

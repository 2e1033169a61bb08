"""Records the runs of every learner in one archive, with the predictions that they gave.

Run `python tests/release_fixtures.py OUTPUT.zip` from the root of a release's checkout. The script
uses only the public interface, so later releases can replay the same steps.
"""

import json
import logging
import sys
import tempfile
import zipfile
from contextlib import chdir, contextmanager, suppress
from pathlib import Path

import micro_vit
import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

SETTINGS = {
    "dataset": "folder",
    "data_root": "images",
    "backbone_type": micro_vit.NAME,
    "backbone_weights": "vit.safetensors",
    "img_size": 16,
    "init_cls": 2,
    "increment": 2,
    "seed": 1,
    "batch_size": 4,
    "device": "cpu",
    "precision": "fp32",
    "if_known": {
        **dict.fromkeys(("tuned_epoch", "init_epoch", "epochs", "init_epochs", "later_epochs"), 2),
        **dict.fromkeys(("boosting_epochs", "compression_epochs", "crct_epochs", "epc_re"), 2),
        **dict.fromkeys(("init_lr", "lrate", "lr"), 0.01),
        **{"M": 20, "rank": 2, "ffn_num": 2, "size": 6, "class_rank": 2, "memory_per_class": 3},
        "prompt_param": [6, 2, 0.1],
    },
}
"""Passed as a preset, because only a preset may have `if_known`."""


class Interrupt(BaseException):
    pass


def write_images(directory, labels, image_count, seed):
    rng = np.random.default_rng(seed)
    for label in labels:
        class_directory = directory / f"class{label}"
        class_directory.mkdir(parents=True)
        color = np.array([(label + 1) >> bit & 1 for bit in range(3)]) * 200
        for index in range(image_count):
            pixels = color + rng.integers(0, 50, (20, 20, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(class_directory / f"{index}.png")


def write_inputs():
    """Write the data sets and the ViT's weights to the working directory."""
    write_images(Path("images/train"), range(6), 7, seed=0)
    write_images(Path("images/test"), range(6), 2, seed=1)
    write_images(Path("new_classes/train"), range(6, 8), 7, seed=2)
    write_images(Path("new_classes/test"), range(6, 8), 2, seed=3)
    Path("preset.json").write_text(json.dumps(SETTINGS))
    torch.manual_seed(0)
    model = micro_vit.micro_vit()
    for parameter in model.parameters():
        parameter.data *= 10 if parameter.ndim == 2 else 1
    save_file(model.state_dict(), "vit.safetensors")


def train_learner(name, output_directory, **options):
    import iprompt

    config = {"model_name": name, "output_dir": output_directory}
    (run,) = iprompt.train(config, presets=["preset.json"], **options)
    return run


def get_predictions(model):
    predictions = model.predict(["images/test", "new_classes/test"])
    return [[prediction.label, round(prediction.confidence, 6)] for prediction in predictions]


@contextmanager
def interrupt_after_snapshots(task_number, snapshot_count):
    """Raise `Interrupt` once a run has saved `snapshot_count` snapshots of task `task_number`."""
    messages = []

    def count_snapshots(record):
        if record.getMessage().startswith(f"Saved task {task_number} "):
            messages.append(record)
        if len(messages) == snapshot_count:
            raise Interrupt
        return True

    logger = logging.getLogger("iprompt")
    logger.addFilter(count_snapshots)
    try:
        with suppress(Interrupt):
            yield
    finally:
        logger.removeFilter(count_snapshots)


def record_learner(name):
    """Store a finished and an interrupted run of learner `name`, and return its predictions."""
    import iprompt

    run = train_learner(name, f"finished/{name}")
    model = iprompt.load(run)
    expected = {"finished": get_predictions(model)}
    if iprompt.learner_class(name).extendable:
        expected["extended"] = get_predictions(model.extend("new_classes", output_dir="extended"))
    task_number = (
        2 if run.results.tasks[1].train_flops > 2 * run.results.tasks[0].train_flops / 3 else 1
    )
    with interrupt_after_snapshots(task_number, 6):
        train_learner(name, f"interrupted/{name}", checkpoint_minutes=0)
    return expected


def write_archive(path):
    import iprompt

    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        write_inputs()
        expected = {name: record_learner(name) for name in iprompt.available()["methods"]}
        Path("expected.json").write_text(json.dumps(expected))
        with zipfile.ZipFile(path, "w", zipfile.ZIP_LZMA) as archive:
            for file in sorted(Path().rglob("*.*")):
                is_input = file.parts[0] in ("images", "new_classes")
                is_output = file.suffix in (".json", ".safetensors") and ".cache" not in file.parts
                if is_input or (is_output and file.parts[0] != "extended"):
                    archive.write(file)


if __name__ == "__main__":
    sys.path.insert(0, str(Path.cwd()))
    torch.set_num_threads(1)
    write_archive(Path(sys.argv[1]).resolve())

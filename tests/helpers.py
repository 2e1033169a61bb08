"""Creates small data sets, settings and learners for the tests, without any download."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from utils import factory
from utils.checks.fixtures import create_fixture_args
from utils.checks.fixtures import train_tasks as train_tasks
from utils.checks.fixtures import write_weights as write_weights
from utils.data_manager import DataManager
from utils.runs.state_file import read_state
from utils.system.files import ROOT

LEARNERS = factory.list_learner_names()
STORED_DIRECTORY = Path(__file__).with_name("stored")
BASE_METHOD = """
import copy, dataclasses, random
import numpy as np, torch, iprompt
from torch import nn

class Learner(iprompt.GradientLearner):
    extendable = True

    @classmethod
    def build_network(cls, settings):
        vit = iprompt.load_vit(settings)
        return iprompt.Classifier(vit, iprompt.LinearHead(vit.width, settings.nb_classes))

    def begin_task(self):
        self._network.fc.open(self.new_classes)
        self.prepare_task()

    def prepare_task(self):
        pass

Base = Learner
"""
"""The source of a linear probe, which a test's method file can subclass as `Base`."""


def mark_slow_except(values, *quick_values):
    """Return `values` as pytest parameters, all marked `slow` except `quick_values`."""
    return [
        pytest.param(value, marks=() if value in quick_values else pytest.mark.slow)
        for value in values
    ]


def create_args(image_dataset, name="iprompt", **changes):
    """Return the settings of learner `name` on `image_dataset`, updated with `changes`."""
    files = {
        "data_root": str(image_dataset),
        "backbone_weights": str(image_dataset.with_name("vit.safetensors")),
    }
    return create_fixture_args(name, **files | {"flip": True} | changes)


def write_classes(root, classes, images, seed=0):
    """Write `classes` directories below `root`, each with `images` PNG files of one color."""
    rng = np.random.default_rng(seed)
    for label in range(classes):
        class_directory = root / f"class{label}"
        class_directory.mkdir(parents=True)
        color = np.array([(label + 1) >> bit & 1 for bit in range(3)]) * 200
        for index in range(images):
            pixels = color + rng.integers(0, 50, (*rng.integers(24, 48, 2), 3))
            Image.fromarray(pixels.astype(np.uint8)).save(class_directory / f"{index}.png")


def create_learner(name, image_dataset, **changes):
    """Return a learner and its data manager, constructed as in PILOT's trainer."""
    args = create_args(image_dataset, name, **changes)
    data = DataManager(
        args["dataset"], True, args["seed"], args["init_cls"], args["increment"], args
    )
    counts = {"nb_classes": data.nb_classes, "nb_tasks": 1 if "stream" in args else data.nb_tasks}
    return factory.get_model(name, args | counts), data


def randomise(network, scale=0.3):
    """Draw the trainable parameters of `network` from N(0, `scale`²), and return `network`."""
    torch.manual_seed(0)
    for parameter in network.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(0, scale)
    return network


def results(root="logs"):
    """Return the content of each results.json below `root`, by run directory."""
    return {
        file.parent: json.loads(file.read_text())
        for file in sorted(Path(root).rglob("results.json"))
    }


def load_weights(root):
    """Return the tensors of the only safetensors file below `root`."""
    (file,) = Path(root).rglob("*.safetensors")
    return read_state(file)


def read_files(root):
    """Return the bytes of each file below `root`, by relative path."""
    files = (file for file in root.rglob("*") if file.is_file())
    return {file.relative_to(root).as_posix(): file.read_bytes() for file in files}


def manual_example(title):
    """Return the code of the method with `title` in docs/new-method.md."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/new-method.md").read_text(), re.S)
    (code,) = (block for block in blocks if f'title = "{title}"' in block)
    return code

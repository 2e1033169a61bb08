"""Imports follow the layers, and the wheel works beside a user's own modules."""

import os
import re
import subprocess
import sys
import zipfile
from graphlib import TopologicalSorter

import pytest
from hatchling.builders.wheel import WheelBuilder
from helpers import manual_example

from utils.system.code_fingerprint import compute_file_digests, list_imports
from utils.system.files import ROOT

LAYERS = [
    *("main", "iprompt", "trainer"),
    *("utils.cli", "utils.checks", "utils.trained", "utils.experiment", "utils.report"),
    *("utils.runs", "utils.factory", "utils.data_manager", "utils.data"),
    "models",
    *("utils.engine.learner", "utils.engine.training", "utils.engine.checkpoint"),
    *("utils.engine.loader", "utils.engine.settings", "utils.engine"),
    "backbone",
    "utils.system",
]
"""A layer imports only itself and the layers after it."""
FILES = [
    *ROOT.glob("*.py"),
    *(f for d in ("utils", "models", "backbone") for f in (ROOT / d).rglob("*.py")),
]
MODULES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
    for file in FILES
    if file.stem != "hatch_build" and file != ROOT / "utils/__init__.py"
}
IMPORTS = {module: MODULES.keys() & list_imports(file) for module, file in MODULES.items()}


def get_layer_index(module):
    return next(i for i, layer in enumerate(LAYERS) if f"{module}.".startswith(f"{layer}."))


def test_imports_follow_the_layers_without_a_cycle():
    upward_imports = [
        (module, imported)
        for module, imports in IMPORTS.items()
        for imported in imports
        if get_layer_index(imported) < get_layer_index(module)
    ]
    assert upward_imports == []
    assert set(TopologicalSorter(IMPORTS).static_order()) == MODULES.keys()
    assert "utils.engine.training.stage" in IMPORTS["utils.engine.learner.gradient"]


def test_methods_leave_snapshots_and_the_context_to_the_engine():
    for file in (ROOT / "models").glob("*.py"):
        assert not re.search(r"_context\b|snapshot|_serializer", file.read_text()), file


SCRIPT = """
import ctypes, logging, os, signal, sys
import torch, torch._dynamo
from PIL import Image

def get_process_state():
    root = logging.getLogger()
    return {
        "path": list(sys.path),
        "logging": (root.level, list(root.handlers)),
        "torch": (torch.get_float32_matmul_precision(), torch.get_num_threads()),
        "rng": torch.get_rng_state().tolist(),
        "dynamo": torch._dynamo.config.get_config_copy(),
        "pillow": (Image.MAX_IMAGE_PIXELS, Image._decompression_bomb_check, set(Image.OPEN)),
        "stderr": (sys.stderr, os.fstat(2).st_ino),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
    }

def get_symbol(library, name):
    assert name != "mallopt"
    return get_original_symbol(library, name)

get_original_symbol = ctypes.CDLL.__getattr__
ctypes.CDLL.__getattr__ = get_symbol
Image.init()
before = get_process_state()
import iprompt, models, utils
assert all(callable(getattr(iprompt, name)) for name in iprompt.__all__)
assert get_process_state() == before
toy = {"backbone_type": "test_vit", "pretrained": False, "img_size": 32, "tuned_epoch": 1}
report = iprompt.compare(["quickstart", {"base": "quickstart", "model_name": "lora.py"}], **toy)
assert list(report.results) == ["I-Prompt", "LoRA"]
assert iprompt.load("logs/lora").load_learner().settings.method_name == "lora"
assert get_process_state() == before
assert (models.MINE, utils.MINE) == (1, 2)
print(report.results["I-Prompt"][0].code_files)
"""
COMMAND = "import importlib.metadata as m; (c,) = m.entry_points(name='iprompt'); exit(c.load()())"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(directory), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(directory / "site")
    return directory / "site"


@pytest.mark.slow
def test_wheel_works_outside_the_checkout_and_leaves_the_process_unchanged(site, tmp_path):
    def run_python(*argv):
        env = os.environ | {"PYTHONPATH": str(site)}
        process = subprocess.run(
            [sys.executable, *argv], cwd=tmp_path, env=env, capture_output=True
        )
        assert process.returncode == 0, process.stderr.decode()
        return process.stdout.decode()

    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"iprompt"}
    files = {"models.py": "MINE = 1", "utils.py": "MINE = 2", "lora.py": manual_example("LoRA")}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert run_python("-c", SCRIPT).splitlines()[-1] == str(compute_file_digests("iprompt"))

    (tmp_path / "pilot/utils").mkdir(parents=True)
    (tmp_path / "pilot/utils/inc_net.py").touch()
    (tmp_path / "pilot/utils/factory.py").write_text("from models.iprompt import Learner")
    run_python("-c", COMMAND, "plugin", "pilot")
    copied = tmp_path / "pilot/models/iprompt.py"
    assert copied.read_bytes() == (ROOT / "models/iprompt.py").read_bytes()

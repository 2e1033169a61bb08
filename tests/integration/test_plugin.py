"""The `plugin` command, on a minimal mock of a PILOT checkout."""

import hashlib
import json
import subprocess
import sys

import pytest
from helpers import read_files

from main import main

FACTORY = """def get_model(name, args):
    if name == "one":
        from models.one import Learner
    elif name == "two":
        from models.two import Learner
    else:
        raise KeyError(name)
    return Learner(args)
""".replace("\n", "\r\n")
TRAINER = """
import json, sys, numpy, torch
from utils.factory import get_model

class Data:
    nb_tasks = 2
    def get_task_size(self, task):
        return 2
    def get_dataset(self, indices, source, mode, appendent=None, ret_data=False, m_rate=None):
        labels = numpy.repeat(indices, 8)
        images = numpy.zeros((len(labels), 32, 32, 3), numpy.uint8)
        images[numpy.arange(len(labels)), :, :, labels % 3] = 255
        return images, labels, None

args = json.load(open("exps/iprompt_inr.json")) | json.loads(sys.argv[1])
args |= {"config": "x.json", "seed": 1993, "device": [torch.device("cpu")]}
args |= {"nb_classes": 4, "nb_tasks": 2}
model = get_model(args["model_name"], args)
for task in range(2):
    model.incremental_train(Data())
    cnn, nme = model.eval_task()
    model.after_task()
    print(list(cnn["grouped"]), cnn["top1"] > 40, nme)
"""


@pytest.fixture
def checkout(tmp_path):
    for name, text in {
        "utils/factory.py": FACTORY,
        "utils/inc_net.py": "",
        "utils/__init__.py": "",
        "trainer.py": TRAINER,
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())
    return tmp_path


def test_install_adds_files_and_one_branch_and_is_idempotent(checkout):
    before = read_files(checkout)
    assert main(["plugin", str(checkout)]) == 0
    config = checkout / "exps/iprompt_inr.json"
    assert (
        json.loads(config.read_text()).items()
        >= {"normalize": False, "device": ["0"], "seed": [1993]}.items()
    )
    config.write_text("edited")
    after = read_files(checkout)
    assert main(["plugin", str(checkout)]) == 0
    assert read_files(checkout) == after
    branch = b'    elif name == "iprompt":\r\n        from models.iprompt import Learner\r\n'
    assert after["utils/factory.py"].count(branch) == 1
    after["utils/factory.py"] = after["utils/factory.py"].replace(branch, b"")
    assert before.items() <= after.items()


@pytest.mark.slow
def test_installed_files_train_without_this_project(checkout, image_dataset):
    main(["plugin", str(checkout)])
    overrides = {
        "backbone_type": "test_vit",
        "backbone_weights": str(image_dataset.with_name("vit.safetensors")),
        "img_size": 32,
        "tuned_epoch": 3,
    }
    process = subprocess.run(
        [sys.executable, "-E", "trainer.py", json.dumps(overrides)],
        cwd=checkout,
        capture_output=True,
        text=True,
    )
    assert process.stdout.splitlines()[-1:] == [
        "['total', '00-01', '02-03', 'old', 'new'] True None"
    ], process.stderr


def test_install_updates_unedited_files_and_rejects_edited_ones(checkout, run_failing_command):
    main(["plugin", str(checkout)])
    learner = checkout / "models/iprompt.py"
    manifest = checkout / "utils/engine/installed.json"
    current = learner.read_bytes()
    learner.write_bytes(b"")
    edited = read_files(checkout)
    assert "has its own models/iprompt.py" in run_failing_command("plugin", checkout)
    assert read_files(checkout) == edited
    # Record the empty file as the one that an earlier release installed.
    empty_digest = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"
    manifest.write_text(json.dumps({"models/iprompt.py": empty_digest}))
    assert main(["plugin", str(checkout)]) == 0
    assert learner.read_bytes() == current


def test_install_removes_obsolete_files_unless_edited(checkout):
    assert main(["plugin", str(checkout)]) == 0
    expected = read_files(checkout) | {"utils/engine/edited.py": b"edited"}
    manifest = checkout / "utils/engine/installed.json"
    obsolete_names = [f"utils/engine/{stem}.py" for stem in ("unedited", "edited", "deleted")]
    digests = dict.fromkeys(obsolete_names, hashlib.sha256(b"original").hexdigest())
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | digests))
    (checkout / "utils/engine/unedited.py").write_bytes(b"original")
    (checkout / "utils/engine/edited.py").write_bytes(b"edited")
    assert main(["plugin", str(checkout)]) == 0
    assert read_files(checkout) == expected


def test_install_rejects_directory_that_is_not_a_pilot_checkout(tmp_path, run_failing_command):
    assert "not a PILOT checkout" in run_failing_command("plugin", tmp_path)
    assert read_files(tmp_path) == {}

import json
import os

import pytest
import torch
from helpers import BASE_METHOD, LEARNERS, create_args, write_classes, write_weights

import main
from utils.checks.fixtures import LearnerFixture

# The test models are too small to gain from threads, and the tests run in several processes.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache_directory(tmp_path_factory):
    """Keep the list of trusted method files out of the user's home directory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def image_dataset(tmp_path_factory):
    """Return a read-only directory with six classes of colored noise in train/ and test/.

    Its parent directory holds the test ViT's weights, vit.safetensors.
    """
    root = tmp_path_factory.mktemp("data") / "photos"
    write_classes(root / "train", 6, 7)
    write_classes(root / "test", 6, 3, seed=1)
    write_weights(root.with_name("vit.safetensors"))
    return root


@pytest.fixture
def config(tmp_path, image_dataset, monkeypatch):
    """Return a function that writes a config into an empty working directory, and names it."""
    monkeypatch.chdir(tmp_path)

    def write_config(name="toy.json", **changes):
        learner = changes.get("model_name")
        base = create_args(image_dataset, learner if learner in LEARNERS else "iprompt")
        (tmp_path / name).write_text(json.dumps(base | changes))
        return name

    return write_config


@pytest.fixture
def run_failing_command(capsys):
    """Return a function that runs a command, requires status 1, and returns its one error line."""

    def run_command(*argv):
        capsys.readouterr()
        assert main.main([str(arg) for arg in argv]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run_command


@pytest.fixture
def write_method(tmp_path):
    """Return a function that writes `BASE_METHOD` and `code` to a file, and returns its path."""

    def write_file(code, name="mine.py"):
        (tmp_path / name).write_text(BASE_METHOD + code)
        return str(tmp_path / name)

    return write_file


@pytest.fixture
def create_fixture(image_dataset):
    """Return a function that creates the `LearnerFixture` of a method's name or path."""
    return lambda method: LearnerFixture(method, image_dataset.with_name("vit.safetensors"))

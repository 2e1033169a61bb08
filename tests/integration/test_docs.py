"""The manual's example runs, and its links and keys are real."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import LEARNERS, results

from utils import factory
from utils.experiment.plan import DERIVED_KEYS
from utils.system.files import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TABLE = r"^(\|.*)\n\|[-:| ]+\n((?:\|.*\n)+)"
SHARED_KEYS = [ROOT / "docs" / name for name in ("configs.md", "online.md", "scenarios.md")]


@pytest.mark.slow
def test_example_in_models_directory_trains(tmp_path):
    for part in ("models", "backbone", "utils", "exps"):
        shutil.copytree(ROOT / part, tmp_path / part)
    for file in ("main.py", "iprompt.py", "trainer.py"):
        shutil.copy(ROOT / file, tmp_path)
    page = (ROOT / "docs/new-method.md").read_text()
    (tmp_path / "models/shared_prefix.py").write_text(
        re.search(r"```python\n(.*?)```", page, re.S)[1]
    )
    command = shlex.split(re.search(r"```sh\npython (.*)", page)[1])
    toy = ["backbone_type=test_vit", "pretrained=false", "img_size=32", "init_lr=0.01"]
    done = subprocess.run(
        [sys.executable, *command, *toy], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    (run,) = results(tmp_path).values()
    assert (run["title"], run["config"]["pull"]) == ("Shared prefix", 0.5)
    assert run["top1_curve"][0] > 35  # chance is 25, and the ViT is random


@pytest.mark.slow
def test_notebook_runs(tmp_path, monkeypatch):
    """On a random toy ViT, in place of the download."""
    monkeypatch.chdir(tmp_path)
    names = {}
    for cell in json.loads((ROOT / "docs/example.ipynb").read_text())["cells"]:
        first, *rest = cell["source"]
        if first.startswith("%%writefile"):
            Path(first.split()[1]).write_text("".join(rest))
        elif cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
            names["protocol"] |= {"backbone_type": "test_vit", "pretrained": False, "img_size": 32}
    assert list(names["report"].results) == ["I-Prompt+", "SimpleCIL", "Adapters"]
    assert len(results()) == 3
    assert [prediction.label for prediction in names["predictions"]][:2] == ["0", "1"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for file, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\((?!http)(.*?)\)", page.read_text())
    ):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize("name", LEARNERS)
def test_every_setting_is_documented(name):
    """A method's own keys must stand on a page that also names the method."""
    learner, pages = factory.learner_class(name), [page.read_text() for page in PAGES]
    headings = [f"# {base.title}\n" for base in learner.__mro__ if getattr(base, "title", "")]
    named = [text for text in pages if any(mark in text for mark in (f"`{name}`", *headings))]
    manual = "".join([*named, *(page.read_text() for page in SHARED_KEYS)])
    keys = learner.get_settings_class().model_fields.keys() - DERIVED_KEYS
    assert [key for key in keys if f"`{key}`" not in manual] == []


def list_documented_keys(page):
    """Yield each key in a table of settings, with the methods that its row names."""
    for header, body in re.findall(TABLE, page.read_text(), re.M):
        columns = [cell.strip() for cell in header.split("|")]
        key_columns = [index for index, name in enumerate(columns) if name in ("Key", "Keys")]
        methods = []
        for row in body.splitlines() if key_columns and "Default" in header else ():
            cells = row.split("|")
            if columns[1] == "Method":
                methods = re.findall(r"`(\w+)`", cells[1]) or methods
            for key in re.findall(r"`(\w+)`", cells[key_columns[0]]):
                yield key, methods


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documented_keys_exist(page):
    keys = {n: factory.learner_class(n).get_settings_class().model_fields for n in LEARNERS}
    documented = list(list_documented_keys(page))
    if page.name in ("configs.md", "methods.md"):
        assert len(documented) > 20
    for key, methods in documented:
        assert any(key in keys[name] for name in methods or LEARNERS), (key, methods)

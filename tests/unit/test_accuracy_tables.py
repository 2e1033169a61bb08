"""The full-size figures in the docs are those of the runs in results/."""

import json
import re
import shutil

import pytest

from benchmarks.accuracy import BLOCK, PAGES, read_published, render_page, store_run
from utils.system.errors import UserError
from utils.system.files import ROOT, read_json

SIMPLECIL = "results/cifar224/simplecil/results.json"


@pytest.fixture
def checkout(tmp_path):
    for name in ("results", "docs"):
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / "README.md", tmp_path)
    return tmp_path


def write_run(directory, **changes):
    record = read_json(ROOT / SIMPLECIL)
    record["config"] |= {"seed": 7, "data_root": "/home/someone/data"}
    file = directory / "run_7_vit_base_patch16_224-0123abcd/results.json"
    file.parent.mkdir()
    file.write_text(json.dumps(record | changes))
    return file


@pytest.mark.parametrize("page", PAGES)
def test_page_equals_its_regenerated_text(page):
    text = (ROOT / page).read_text("utf-8")
    assert BLOCK.search(text)
    assert text == render_page(ROOT, page), "run: python -m benchmarks.accuracy"


def test_every_benchmark_has_a_table():
    names = [match[2] for match in BLOCK.finditer((ROOT / "docs/results.md").read_text("utf-8"))]
    assert names == list(read_published(ROOT).benchmarks)


def test_no_page_repeats_a_stored_accuracy_outside_the_tables():
    files = [
        f for name in read_published(ROOT).benchmarks for f in ROOT.glob(f"results/{name}/*/*")
    ]
    accuracies = {
        f"{read_json(file)[key]:.2f}" for file in files for key in ("avg_acc", "last_acc")
    }
    assert accuracies
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        numbers = re.findall(r"\d+\.\d+", BLOCK.sub("", page.read_text("utf-8")))
        assert not accuracies & set(numbers), page.name


def test_published_figures_of_the_paper_equal_those_in_reports():
    datasets = read_json(ROOT / "utils/report/paper.json")["datasets"]
    published = read_published(ROOT)
    figures = [figure for figure in published.figures if figure.source == "I-Prompt paper"]
    assert figures
    for figure in figures:
        scenario = f"B0-Inc{published.benchmarks[figure.dataset].task_sizes[0]}"
        assert datasets[figure.dataset]["scenarios"][scenario][figure.title][1] == figure.last_acc


def test_second_seed_gives_a_mean_and_loses_its_local_paths(checkout):
    last_acc = read_json(ROOT / SIMPLECIL)["last_acc"]
    stored = store_run(checkout, write_run(checkout, last_acc=last_acc + 2))
    assert "someone" not in stored.read_text()
    for page in PAGES:
        assert f"| {last_acc + 1:.2f} ± 1.41 |" in render_page(checkout, page)


def test_run_on_part_of_a_data_set_is_not_stored(checkout):
    with pytest.raises(UserError, match="not a full-size run"):
        store_run(checkout, write_run(checkout, train_images=5000))

"""The built-in studies, and the requirement that compared runs share a protocol."""

import json
from pathlib import Path

import pytest
from helpers import LEARNERS

from utils.experiment.config import load_config
from utils.experiment.experiment import Experiment
from utils.experiment.fairness import plan_experiment
from utils.experiment.study import load_study

COMPARED_LEARNERS = (
    "iprompt",
    *(name for name in LEARNERS if not name.startswith(("ablation", "mvp")) and name != "iprompt"),
)


def list_planned_runs(comparisons):
    return list(plan_experiment(Experiment("", comparisons)).values())


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["", "_inr", "_ina", "_cub"])
def test_builtin_configs_share_a_protocol(suffix, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs = list_planned_runs([[(name, load_config(name + suffix)) for name in COMPARED_LEARNERS]])
    assert [run.settings.model_name for run in runs] == list(COMPARED_LEARNERS)
    assert runs[0].settings.tuned_epoch == (50 if suffix in ("_inr", "_ina") else 20)
    assert len(runs[0].task_sizes) == 10


@pytest.mark.parametrize(
    ("name", "task_counts"),
    [
        pytest.param("table1", [21, 11, 6, 26, 11, 6], marks=pytest.mark.slow),
        pytest.param("table2", [20, 10, 5, 20, 10, 5], marks=pytest.mark.slow),
        pytest.param("table3", [20, 10, 5, 20, 10, 5], marks=pytest.mark.slow),
        pytest.param("table4", [1, 1], marks=pytest.mark.slow),
        ("table6", [10, 10]),
        pytest.param("online_rates", [1], marks=pytest.mark.slow),
        ("fig3", [5, 5, 5, 5]),
        ("fig4", [5, 10, 20]),
    ],
)
def test_builtin_study_has_one_protocol_per_comparison(name, task_counts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    study = load_study(name, [], {"backbone_type": "test_vit"})
    planned = [list_planned_runs([configs]) for configs in study.comparisons]
    assert [{len(run.task_sizes) for run in runs} for runs in planned] == [
        {count} for count in task_counts
    ]
    assert all(len({run.identity for run in runs}) >= 4 for runs in planned)


@pytest.mark.slow
def test_reproduce_study_plans_runs_in_order(tmp_path, monkeypatch, run_failing_command):
    monkeypatch.chdir(tmp_path)

    def list_runs(*only):
        study = load_study("reproduce", [], {"backbone_type": "test_vit"}, only)
        runs = list_planned_runs(study.comparisons)
        return [
            (run.settings.model_name, len(run.task_sizes), run.settings.normalize) for run in runs
        ]

    all_runs = list_runs()
    assert all_runs[:3] == [
        ("iprompt", 10, False),
        ("iprompt_plus", 10, True),
        ("coda_prompt", 10, False),
    ]
    assert len(all_runs) == 19
    assert [len(list_runs(dataset)) for dataset in ("cifar224", "cub")] == [12, 7]
    assert list_runs("iprompt_b50") == [("iprompt", 26, False)]
    assert "choose from iprompt, cifar224, iprompt_plus" in run_failing_command(
        "study", "reproduce", "--only", "icarl"
    )


def test_preset_does_not_override_study_scenarios():
    study = load_study("table2", ["small"], {}, ["cifar224"])
    assert [configs[0][1].merge_layers()["increment"] for configs in study.comparisons] == [
        5,
        10,
        20,
    ]


def test_invalid_study_file_or_selection_is_rejected(tmp_path, run_failing_command):
    (tmp_path / "s.json").write_text(
        json.dumps({"title": "t", "methods": [{"confg": "l2p"}], "scenarios": [{}]})
    )
    assert "methods.0.config" in run_failing_command("study", tmp_path / "s.json")
    assert 'table1 has no "cub"' in run_failing_command("study", "table1", "--only", "cub")


def test_compare_reports_every_protocol_difference(config, run_failing_command):
    other = config(
        "other.json", model_name="coda_prompt", shuffle=False, seed=[0], transforms="coda"
    )
    message = run_failing_command("compare", config(), other)
    for difference in (
        "shuffle is true against false",
        'transforms is "pilot" against "coda"',
        "seed is [1] against [0]",
    ):
        assert difference in message
    assert not Path("logs").exists()

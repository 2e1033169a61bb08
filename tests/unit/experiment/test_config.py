"""Loading of config files, their bases and presets."""

import json
from pathlib import Path

import pytest
from helpers import LEARNERS, mark_slow_except

from utils.experiment.config import BUILTIN_CONFIG_DIRECTORY, load_config
from utils.experiment.plan import plan_runs

SECONDARY_EPOCH_KEYS = {"min_epochs", "num_freeze_epochs", "ca_epochs", "crct_epochs"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"seed": 1\n"size": 2}', "is not valid JSON: Expecting ',' delimiter: line 3 column 1"),
        ('{"seed": 1, "seed": 2}', '"seed" is set twice'),
        ("[1]", "one JSON object"),
        ("{}", '"model_name" is missing'),
    ],
)
def test_invalid_config_file_is_rejected(text, message, tmp_path, run_failing_command):
    (tmp_path / "c.json").write_text(text)
    assert message in run_failing_command("--config", tmp_path / "c.json")


@pytest.mark.parametrize("depth", [40, 900, 100_000])
def test_deeply_nested_json_is_rejected_with_one_line(depth, config, run_failing_command):
    nested_list = "[" * depth + "]" * depth
    Path("results.json").write_text(f'{{"size": {nested_list}}}')
    for argv in (
        ["--config", "results.json"],
        ["report", "."],
        ["--config", config(), "--set", f"size={nested_list}"],
        ["sweep", config(), "--grid", f"size={nested_list}"],
    ):
        assert run_failing_command(*argv).startswith("error: ")
    assert not Path("logs").exists()


def test_unknown_config_name_or_invalid_override_is_rejected(run_failing_command):
    assert 'did you mean "quickstart"' in run_failing_command("--config", "quikstart")
    assert "there is no config mine/iprompt.json" in run_failing_command(
        "--config", "mine/iprompt.json"
    )
    assert "KEY=VALUE" in run_failing_command("--config", "quickstart", "--set", "seed")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_with_byte_order_mark_and_crlf_loads(encoding, tmp_path):
    text = '{\r\n  "prefix": "café"\r\n}\r\n'
    (tmp_path / "c.json").write_bytes(text.encode(encoding))
    assert load_config(str(tmp_path / "c.json")).merge_layers() == {"prefix": "café"}


@pytest.mark.parametrize(
    "file",
    mark_slow_except(
        [*LEARNERS, "quickstart", "aper_vpt_shallow_inr", "mvp_inr"], "iprompt", "foster", "mvp_inr"
    ),
)
def test_builtin_presets_apply_to_every_config(file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (paper,) = plan_runs(load_config(str(file), ["paper"], {"img_size": None}))
    assert (paper.protocol["normalize"], paper.protocol["transforms"], paper.settings.seed) == (
        False,
        "pilot",
        1993,
    )
    small = plan_runs(load_config(str(file), ["small"]))
    assert [run.settings.seed for run in small] == [1, 2, 3]
    assert small[0].task_sizes == ([50] if small[0].settings.stream else [10] * 5)
    epoch_keys = {key for key in small[0].method if "epoch" in key} - SECONDARY_EPOCH_KEYS
    assert all(small[0].method[key] == 4 for key in epoch_keys)


def test_by_learner_keys_override_preset_but_not_command_line(tmp_path):
    preset = {"init_lr": 1, "by_learner": {"l2p": {"init_lr": 2}}}
    (file := tmp_path / "preset.json").write_text(json.dumps(preset))
    cases = [
        ("l2p", {}),
        ("iprompt", {}),
        ("iprompt", {"model_name": "l2p"}),
        ("l2p", {"init_lr": 3}),
    ]
    learning_rates = [
        load_config(name, [file], overrides).merge_layers()["init_lr"] for name, overrides in cases
    ]
    assert learning_rates == [2, 1, 2, 3]


def test_base_is_resolved_in_same_directory_then_among_builtin_configs(
    tmp_path, run_failing_command
):
    files = {
        "iprompt.json": {"base": "iprompt", "size": 7, "length": 4},
        "mine.json": {"base": "iprompt", "length": 6},
        "a.json": {"base": "b.json"},
        "b.json": {"base": "a"},
        "misspelled.json": {"base": "ipromt"},
    }
    for name, values in files.items():
        (tmp_path / name).write_text(json.dumps(values))
    expected = load_config("iprompt").merge_layers() | {"size": 7, "length": 6}
    assert load_config(tmp_path / "mine.json").merge_layers() == expected
    assert "in a circle" in run_failing_command("--config", tmp_path / "a.json")
    assert 'ipromt (did you mean "iprompt"' in run_failing_command(
        "--config", tmp_path / "misspelled.json"
    )


@pytest.mark.parametrize("name", LEARNERS)
def test_learner_config_has_no_base_and_variants_hold_only_differences(name):
    base = json.loads((BUILTIN_CONFIG_DIRECTORY / f"{name}.json").read_text())
    assert base["model_name"] == name
    assert "base" not in base
    for file in BUILTIN_CONFIG_DIRECTORY.glob(f"{name}_[ic][nu][rab].json"):
        variant = json.loads(file.read_text())
        assert variant.pop("base") == name
        assert all(base.get(key) != value for key, value in variant.items())

"""Validation of a config's settings, and the identity of its runs."""

import shutil
from pathlib import Path

import pytest
import torch

from utils.cli.arguments import parse_grid, parse_overrides
from utils.engine.settings import StrictSettings
from utils.experiment.config import load_config
from utils.experiment.plan import plan_runs
from utils.system.files import to_json_value


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tuned_epochs": 3}, 'unknown key "tuned_epochs" (did you mean "tuned_epoch"?)'),
        ({"batch_size": "16"}, '"batch_size" should be a valid integer, got "16"'),
        ({"shuffle": 1}, '"shuffle" should be a valid boolean'),
        ({"length": 3}, '"length" should be a multiple of 2'),
        ({"init_lr": float("nan")}, '"init_lr" should be a finite number'),
        ({"model_name": "iprompts"}, 'did you mean "iprompt"?'),
        ({"dataset": "cifar100"}, 'unknown "cifar100"'),
        ({"data_root": "nowhere"}, "there is no folder"),
        ({"dataset": "vtab", "data_root": "d"}, "vtab-cil/vtab"),
        ({"task_sizes": [2, 3]}, "add up to 5, but the data has 6 classes"),
        ({"init_cls": 7}, '"init_cls" is 7, but the data has 6'),
        ({"init_cls": 0}, '"init_cls" should be greater than 0'),
        ({"init_cls": 3}, "task 3 of 3 has one class"),
        ({"random_tasks": 4}, "3 tasks at most"),
        ({"random_tasks": 2, "task_sizes": [3, 3]}, "exclude each other"),
        ({"seed": [1, 1]}, "different seeds"),
        ({"seed": []}, "different seeds"),
        ({"prompt_layers": [0, 6]}, "contains block index 6, but the last index is 5"),
        ({"prompt_layers": [0, 0]}, "lists a block twice"),
        ({"backbone_type": "vit_tiny_patch16_22"}, 'did you mean "vit_tiny_patch16_224"'),
        ({"backbone_type": "vit_tiny_patch16_224.augreg"}, "timm has no weights"),
        ({"backbone_type": "resnet18"}, "not a plain ViT"),
        ({"backbone_type": "vit_base_patch16_siglip_224"}, "attention pooling"),
        ({"backbone_weights": "none.safetensors"}, "there is no file"),
        ({"device": [str(torch.cuda.device_count())]}, "--set device=cpu"),
        ({"device": "gpu"}, '"device" should be'),
        ({"drop_path": 0.1}, '"drop_path" is fixed at 0.0'),
        ({"model_name": "l2p", "head_type": "gap"}, '"head_type" is fixed at "prompt"'),
        ({"model_name": "l2p", "top_k": 11}, '"top_k" is 11'),
        ({"model_name": "coda_prompt", "prompt_param": [100, 7, 0]}, "multiple of 2"),
        ({"online_iter": 1}, '"online_iter" needs "stream"'),
        ({"stream": "si_blurry", "random_tasks": 2}, "exclude each other"),
        ({"model_name": "icarl", "fixed_memory": False, "memory_size": 5}, "each of 6 classes"),
        ({"model_name": "slca", "init_lr": 0.001}, 'its rate is "lrate"'),
        ({"model_name": "ease", "use_diagonal": True}, '"use_diagonal" is fixed at false'),
        ({"model_name": "inflora", "rank": 65}, "exceeds the ViT width 64"),
        ({"model_name": "dgr", "lambda": -1}, '"lambda" should be greater'),
        (
            {
                "model_name": "fecam",
                "backbone_type": "pretrained_vit_b16_224_ssf",
                "backbone_weights": None,
            },
            "ends in _ssf",
        ),
        ({"nb_tasks": 3}, "filled in by the trainer"),
    ],
)
def test_invalid_setting_is_rejected_before_any_output(
    changes, message, config, run_failing_command
):
    assert message in run_failing_command("--config", config(**changes))
    assert not Path("logs").exists()


def test_pilot_constant_keys_do_not_change_identity(config):
    constants = {
        "memory_size": 0,
        "fixed_memory": False,
        "drop": 0.0,
        "initializer": "uniform",
        "predefined_key": "",
    }
    (default_run,) = plan_runs(load_config(config(model_name="l2p")))
    (pilot_run,) = plan_runs(
        load_config(config(model_name="l2p", prefix=" ", device=[-1], **constants))
    )
    assert pilot_run.identity == default_run.identity
    assert pilot_run.log_file == Path("logs/l2p/folder/0/2/ _1_test_vit.log")


def test_identity_depends_only_on_settings_that_affect_results(config):
    def get_identity(**changes):
        return plan_runs(load_config(config(**changes)))[0].identity

    assert get_identity() == get_identity(
        task_sizes=[2, 2, 2], num_workers=1, prefix="x", size=100.0, crop_pct=0.875
    )
    changes = [
        {},
        {"seed": 2},
        {"size": 50},
        {"normalize": False},
        {"precision": "bf16"},
        {"val_fraction": 0.2},
        {"batch_size": 5},
        {"pretrained": False},
        {"img_size": 48},
    ]
    assert len({get_identity(**change) for change in changes}) == len(changes)


@pytest.mark.parametrize("text", ["2024", "007", "1e3", "1.50", "-0", "NaN"])
def test_string_setting_keeps_number_like_text(text, config, image_dataset):
    class TagSettings(StrictSettings):
        tag: str | None = None

    shutil.copytree(image_dataset, text)
    pairs = [f"{key}={text}" for key in ("data_root", "prefix", "output_dir")]
    (run,) = plan_runs(load_config(config(), (), parse_overrides([*pairs, "size=1.2e1", "seed=3"])))
    settings = run.settings
    assert (settings.data_root, settings.prefix, settings.output_dir) == (text,) * 3
    assert [(type(value), value) for value in (settings.size, settings.seed)] == [
        (int, 12),
        (int, 3),
    ]
    tags = to_json_value(parse_grid([f"tag={text},2"]))["tag"]
    assert [TagSettings.parse({"tag": tag}).tag for tag in tags] == [text, "2"]


def test_tensorboard_rejects_non_utf8_output_directory(config, run_failing_command):
    file = config(tensorboard=True, output_dir="f\udceate")
    assert 'choose another "output_dir"' in run_failing_command("--config", file)

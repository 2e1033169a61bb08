"""Input above a limit is rejected with a one-line error."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import STORED_DIRECTORY, manual_example

from backbone.statistics import ClassStatistics
from utils.system.errors import UserError


@pytest.mark.parametrize(
    ("name", "override", "message"),
    [
        ("iprompt", "size=1e9", '"size" should be at most 1,000,000'),
        ("iprompt", "size=1e6", "values beside the ViT, and the limit is 500,000,000"),
        ("iprompt", "img_size=1e5", '"img_size" should be at most 2,048'),
        ("iprompt", "batch_size=1e9", "at most 65,536"),
        ("iprompt", "num_workers=1e6", "at most 256"),
        ("iprompt", "cache_gb=1e308", "at most 1,000,000"),
        ("iprompt", "stream_tasks=1e9", "at most 10,000"),
        ("iprompt", f"seed={list(range(1001))}", "1,001 seeds, and the limit is 1,000"),
        ("iprompt", "size=" + "9" * 5000, "value has 5000 digits"),
        ("iprompt_plus", "tuned_epoch=1e9", "at most 100,000"),
        ("iprompt_plus", "feature_depths=1e9", "at most 1,024"),
        ("ranpac", "M=1e6", '"M" should be at most 32,768'),
        ("ranpac", "ffn_num=1e9", '"ffn_num" brings the network to'),
        ("ranpac", "ffn_num=1e18", "too large for torch"),
        ("ranpac", "ffn_num=1e30", '"ffn_num" should be at most'),
        ("l2p", "length=1e5", "at most 1,024"),
        ("coda_prompt", "prompt_param=[1e9,8,0]", "values beside the ViT"),
        ("icarl", "memory_per_class=1e9", "at most 100,000"),
    ],
    ids=lambda text: text[:24],
)
def test_value_above_limit_is_rejected_before_any_output(
    name, override, message, config, run_failing_command
):
    assert message in run_failing_command("--config", config(model_name=name), "--set", override)
    assert not Path("logs").exists()


@pytest.mark.parametrize("target", ["lora", "lora = vit.lora"])
def test_network_size_limit_applies_to_custom_method(target, config, run_failing_command):
    Path("lora.py").write_text(manual_example("LoRA").replace(" lora = ", f" {target} = "))
    line = run_failing_command("--config", config(model_name="./lora.py"), "--set", "rank=1e7")
    assert '"rank" brings the network to 15,360,000,' in line


def test_network_size_limit_applies_to_stored_config(tmp_path, image_dataset, run_failing_command):
    run = shutil.copytree(STORED_DIRECTORY / "version-2/ranpac", tmp_path / "run")
    record = json.loads((run / "results.json").read_text())
    record["config"]["ffn_num"] = 10**9
    (run / "results.json").write_text(json.dumps(record))
    assert '"ffn_num" brings' in run_failing_command("predict", run, image_dataset / "test")


def test_grid_size_is_limited(config, run_failing_command):
    values = ",".join(map(str, range(1, 101)))
    grid = [f"{key}={values}" for key in ("seed", "size", "batch_size", "tuned_epoch")]
    assert "100,000,000 runs" in run_failing_command("sweep", config(), "--grid", *grid)


def test_covariance_size_is_limited():
    with pytest.raises(UserError, match="40,000 features"):
        ClassStatistics(40_000, 2, torch.device("cpu"))

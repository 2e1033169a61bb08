"""The FLOPs, state size and peak memory that a run records."""

import sys

import pytest
import torch
from helpers import create_learner, mark_slow_except, train_tasks
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import iprompt
from backbone.flop_counter import count_flops
from utils.runs import costs


@pytest.mark.parametrize(
    "name", mark_slow_except(["linear_probe", "l2p", "icarl", "memo", "lae"], "l2p")
)
def test_training_flops_match_torch_flop_counter(name, image_dataset):
    learner, data = create_learner(name, image_dataset, img_size=96, batch_size=32)
    train_tasks(learner, data, task_count=1)
    with (
        count_flops() as counter,
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False) as torch_counter,
    ):
        learner.incremental_train(data)
    embedding_flops = sum(
        flops
        for op, flops in torch_counter.get_flop_counts()["Global"].items()
        if "conv" in str(op)
    )
    assert counter.flops == pytest.approx(
        torch_counter.get_total_flops() - embedding_flops, rel=0.07
    )


@pytest.mark.slow
def test_results_record_state_size_and_flops(config, image_dataset):
    configs = [config(f"{name}.json", model_name=name) for name in ("simplecil", "l2p", "icarl")]
    report = iprompt.compare(configs)
    (simplecil,), (l2p,), (icarl,) = report.results.values()
    assert simplecil.kept_bytes == 4 * (2 * 6 * 64 + 6)  # the head, the means and the counts
    exemplar_bytes = sum(file.stat().st_size for file in image_dataset.glob("train/*/*"))
    assert 0 < icarl.kept_bytes - exemplar_bytes - 4 * icarl.trainable_parameters < 4000
    assert 0.5 < simplecil.train_flops_per_image / simplecil.test_flops_per_image < 1  # one pass
    assert l2p.test_flops_per_image > 2 * simplecil.test_flops_per_image
    assert l2p.task_known_acc >= l2p.last_acc
    assert l2p.backward_transfer >= -l2p.forgetting
    assert (report.directory / "accuracy-by-cost.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
def test_reset_peak_memory_discards_earlier_peak():
    cpu = torch.device("cpu")
    torch.ones(10**8).sum()
    earlier_peak = costs.get_peak_memory_bytes(cpu)
    costs.reset_peak_memory(cpu)
    assert earlier_peak - costs.get_peak_memory_bytes(cpu) > 3e8

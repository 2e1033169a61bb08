"""Properties that every built-in learner must have."""

import json
import logging
from functools import partial
from itertools import cycle

import pytest
import torch
from helpers import LEARNERS, STORED_DIRECTORY, create_learner, mark_slow_except, train_tasks

from backbone.task_rows import TaskRows
from utils import factory
from utils.checks import suite
from utils.engine.learner import LearnerContext
from utils.engine.training import compilation

LOSSES = json.loads((STORED_DIRECTORY / "losses.json").read_text())
"""The mean loss of each epoch under release 0.4.0, by learner and scenario."""
SLOW_CHECKS = {suite.check_compilation, suite.check_export}


def list_check_cases():
    """Return a parameter for each learner and each check that applies to it."""
    return [
        pytest.param(
            name,
            check,
            id=f"{check.__name__}-{name}",
            marks=() if name == "iprompt" and check not in SLOW_CHECKS else pytest.mark.slow,
        )
        for name in LEARNERS
        for check in suite.select_checks(factory.learner_class(name)).values()
    ]


@pytest.mark.parametrize(("name", "check"), list_check_cases())
def test_learner_passes_check(name, check, create_fixture):
    check(create_fixture(name))


@pytest.mark.parametrize("case", LOSSES)
def test_losses_match_reference(case, image_dataset):
    name, _, scenario = case.partition(" ")
    stream = {"stream": "si_blurry", "eval_period": 15, "online_iter": 2} if scenario else {}
    learner, data = create_learner(name, image_dataset, **stream)
    losses = []
    context = LearnerContext.create(learner.settings, learner.get_network().backbone, data)
    context.on_epoch = lambda loss, _: losses.append(loss)
    learner.set_context(context)
    train_tasks(learner, data)
    assert losses == pytest.approx(LOSSES[case], abs=1e-4)


@pytest.mark.parametrize(
    ("name", "changes", "expected_count"),
    [
        ("iprompt", {}, 1_229_000),  # the paper's 1.43% of the ViT
        ("l2p", {}, 122_980),
        ("dualprompt", {}, 330_340),
        ("coda_prompt", {}, 3_916_900),
        ("ranpac", {}, 1_189_632 + 76_800 + 1),  # adapters, cosine head, its scale
        ("mvp", {}, 554_060),
        ("linear_probe", {}, 76_900),
        ("icarl", {}, 85_798_656 + 76_900),
        ("iprompt", {"size": 10}, 192_110),
    ],
)
def test_parameter_counts_on_vit_b(name, changes, expected_count):
    learner_class = factory.learner_class(name)
    args = {"model_name": name, "nb_classes": 100, "nb_tasks": 10, "pretrained": False} | changes
    with torch.device("meta"):
        network = learner_class.build_network(learner_class.get_settings_class().parse(args))
    assert sum(p.numel() for p in network.parameters() if p.requires_grad) == expected_count
    assert sum(p.numel() for p in network.backbone.parameters()) == 85_798_656


@pytest.mark.parametrize("name", mark_slow_except(LEARNERS, "l2p", "finetune"))
def test_accuracy_has_pilot_keys_and_state_has_backbone_only_if_trainable(name, image_dataset):
    learner, data = create_learner(name, image_dataset, init_cls=6, device=[torch.device("cpu")])
    vit = learner._network.backbone
    before = {key: value.clone() for key, value in vit.state_dict().items()}
    assert list(train_tasks(learner, data)["grouped"]) == ["total", "00-05", "old", "new"]
    has_changed = any(
        not torch.equal(value, before[key]) for key, value in vit.state_dict().items()
    )
    assert has_changed != vit.frozen
    assert has_changed == any(key.startswith("backbone.") for key in learner.state())


@pytest.mark.parametrize(
    ("name", "optimizer"),
    [
        pytest.param(name, optimizer, marks=() if name in ("iprompt", "l2p") else pytest.mark.slow)
        for name, optimizer in zip(LEARNERS, cycle(["adamw", "sgd"]))
        if factory.learner_class(name).masks_logits
    ],
)
def test_rows_of_earlier_tasks_stay_bit_identical_under_logit_mask(name, optimizer, image_dataset):
    learner, data = create_learner(
        name, image_dataset, optimizer=optimizer, weight_decay=0.1, init_lr=0.01
    )
    task_rows = [rows for rows in learner._network.modules() if isinstance(rows, TaskRows)]
    train_tasks(learner, data, task_count=1)
    first_task_masks = [rows.weight.reshape(len(rows.weight), -1).any(1) for rows in task_rows]
    assert task_rows
    assert all(0 < mask.sum() < len(mask) for mask in first_task_masks)
    fit = learner.fit

    def fit_and_verify(*args, **kwargs):
        before = [rows().detach() for rows in task_rows]
        fit(*args, **kwargs)
        for rows, values, mask in zip(task_rows, before, first_task_masks, strict=True):
            assert torch.equal(rows()[mask], values[mask])
        assert any(
            rows()[~mask].any() for rows, mask in zip(task_rows, first_task_masks, strict=True)
        )

    learner.fit = fit_and_verify
    train_tasks(learner, data, task_count=2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["iprompt", "coda_prompt", "foster"])
def test_later_tasks_and_partial_batches_do_not_recompile(name, image_dataset, monkeypatch):
    graphs = []

    def record_graph(graph, _):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    compile_blocks = partial(compilation.compile_blocks, backend=record_graph, fullgraph=True)
    monkeypatch.setattr(compilation, "compile_blocks", compile_blocks)
    monkeypatch.setattr(
        "utils.engine.learner.context.configure_dynamo",
        partial(compilation.configure_dynamo, suppress_errors=False),
    )
    learner, data = create_learner(name, image_dataset, compile=True)
    train_tasks(learner, data, task_count=2)
    graph_count = len(graphs)
    train_tasks(learner, data, task_count=1)
    assert 1 <= graph_count == len(graphs)


@pytest.mark.slow
def test_training_falls_back_to_eager_without_a_compiler(image_dataset, monkeypatch, caplog):
    torch.compiler.reset()
    monkeypatch.setattr("torch._inductor.config.cpp.cxx", ("no-such-compiler",))
    monkeypatch.setattr("torch._inductor.config.force_disable_caches", True)
    monkeypatch.setattr(logging.getLogger("torch._dynamo"), "handlers", [caplog.handler])
    accuracy = train_tasks(*create_learner("iprompt", image_dataset, compile=True))
    assert "no-such-compiler" in caplog.text
    assert accuracy == train_tasks(*create_learner("iprompt", image_dataset, compile=False))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("iprompt", {"size": 2}),
        ("dualprompt", {"size": 2}),
        ("coda_prompt", {"prompt_param": [2, 8, 0]}),
    ],
)
def test_pool_size_increases_with_warning_when_task_count_exceeds_it(
    name, changes, image_dataset, caplog
):
    with caplog.at_level(logging.WARNING):
        learner, data = create_learner(name, image_dataset, **changes)
    assert "3 tasks but a pool of 2" in caplog.text
    train_tasks(learner, data)
    keys = [value for key, value in learner.state().items() if "keys" in key]
    assert keys
    assert all(len(rows) == 3 and rows.any(1).all() for rows in keys)

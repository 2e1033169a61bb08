"""Tests for I-Prompt+ against its equations and its compute budget."""

import pytest
import torch
from helpers import create_learner, train_tasks
from torch.utils.flop_counter import FlopCounterMode

from models.iprompt_plus import Settings
from utils.experiment.config import load_config
from utils.experiment.plan import plan_runs


def test_initializing_new_pool_rows_does_not_change_features(image_dataset):
    learner, data = create_learner("iprompt_plus", image_dataset)
    train_tasks(learner, data, task_count=1)
    expected, _ = learner.task_features()
    learner._network.init_task_rows(slice(10, 20))
    torch.testing.assert_close(learner.task_features()[0], expected, atol=1e-6, rtol=0)


@torch.no_grad()
def test_anchor_penalty_equals_squared_shift_of_earlier_tokens(image_dataset):
    learner, data = create_learner("iprompt_plus", image_dataset, prompt_layers=[0])
    with torch.enable_grad():
        train_tasks(learner, data, task_count=1)
    network = learner._network
    pool = network.pools["0"]
    block = network.backbone.blocks[0]
    loader = learner.create_eval_loader(learner.task_images())
    hidden = block.norm1(network.backbone.embed(torch.cat([batch.images for batch in loader])))
    qkv = block.attn.qkv(hidden).chunk(3, -1)
    qkv_before = torch.cat(pool.qkv(hidden, *qkv), -1)
    pool.keys.weight[10:20].normal_()
    pool.prompts.weight[10:20].normal_()
    shift = torch.cat(pool.qkv(hidden, *qkv), -1) - qkv_before
    expected = shift[:, 1:].square().sum(-1).mean(1).sum()
    torch.testing.assert_close(
        network.compute_anchor_penalty(slice(10, 20)), expected, atol=0, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("image_count", "max_epochs", "epoch_count"),
    [(10, 10, 10), (500, 10, 8), (1000, 10, 4), (5000, 10, 2), (10, 2, 2)],
)
def test_epoch_count_depends_on_image_count(image_count, max_epochs, epoch_count, image_dataset):
    learner, _ = create_learner("iprompt_plus", image_dataset, tuned_epoch=max_epochs)
    schedule = learner.schedule(0, image_count)
    assert len(schedule.rates) == epoch_count
    get_rate = schedule.get_learning_rate
    assert get_rate(0, 0) > get_rate(0, 0.5) > get_rate(epoch_count - 1, 1) == 0


def test_large_task_trains_with_scaled_learning_rate_and_anchor(image_dataset, monkeypatch):
    monkeypatch.setattr("models.iprompt_plus.TARGET_SAMPLE_COUNT", 10)

    def train_network(**overrides):
        learner, data = create_learner("iprompt_plus", image_dataset, **overrides)
        train_tasks(learner, data)
        return learner._network.state_dict()

    expected = train_network(init_lr=0.003, anchor=0.02, large_factors=[1, 1])
    torch.testing.assert_close(train_network(init_lr=0.007, anchor=0.2), expected)


@pytest.mark.parametrize(
    ("image_count", "learning_rate", "anchor"), [(2000, 0.007, 0.2), (2001, 0.003, 0.02)]
)
def test_large_task_threshold_is_2000_images(image_count, learning_rate, anchor):
    settings = Settings.model_construct().scale_for_task(image_count)
    assert (settings.init_lr, settings.anchor) == pytest.approx((learning_rate, anchor))


def count_flops(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


def test_training_costs_under_four_forward_passes_per_cifar_image(tmp_path):
    (run,) = plan_runs(
        load_config("iprompt_plus", [], {"pretrained": False, "data_root": tmp_path})
    )
    settings = run.settings
    with torch.device("meta"):
        network = run.learner_class.build_network(settings).eval()
        images = torch.empty(2, 3, 224, 224)
    network.token_share = settings.get_token_keep_ratio(5000)
    vit = network.backbone

    forward_flops = count_flops(lambda: vit.walk(vit.embed(images), keep=slice(None)))
    moment_flops = count_flops(lambda: network.extract_features_and_key_moments(images))
    feature_flops = count_flops(lambda: network(images))
    step_flops = count_flops(lambda: network.train()(images)["logits"].sum().backward())
    total_flops = (
        moment_flops * settings.drift_images / 5000
        + feature_flops
        + settings.get_epoch_count(5000) * step_flops
    )
    assert total_flops / forward_flops == pytest.approx(3.87, abs=0.01)


def test_estimated_forward_passes_are_lower_bound(image_dataset):
    learner, data = create_learner("iprompt_plus", image_dataset, tuned_epoch=0)
    batch_sizes = []
    learner._network.backbone.stem.patch_embed.register_forward_hook(
        lambda _module, inputs, _output: batch_sizes.append(len(inputs[0]))
    )
    learner.incremental_train(data)
    image_count = len(learner.task_images()[1])
    assert sum(batch_sizes) == 2 * image_count
    assert learner.estimate_forward_passes(0) == image_count


def test_state_shapes_do_not_depend_on_image_count(image_dataset):
    variable_size_keys = (".layout", "learner.statistics.scatter_factor")

    def get_state_shapes(**overrides):
        learner, data = create_learner("iprompt_plus", image_dataset, tuned_epoch=1, **overrides)
        train_tasks(learner, data)
        state = learner.state()
        return {key: state[key].shape for key in state if key not in variable_size_keys}

    assert get_state_shapes() == get_state_shapes(val_fraction=0.5)

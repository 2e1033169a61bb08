"""Checkpoints load strictly, detect damage, and grow with the classes seen."""

import re

import numpy as np
import pytest
import torch
from helpers import train_tasks

import iprompt
from backbone import task_rows
from utils import factory
from utils.checks.fixtures import LearnerFixture, create_fixture_args
from utils.checks.suite import check_resume_after_task
from utils.data.image_set import ImageSet, Split
from utils.data_manager import DataManager
from utils.engine.checkpoint.schema import SCHEMA_KEY
from utils.engine.checkpoint.serialization import LAYOUT_KEY, decode_layout, encode_layout
from utils.engine.checkpoint.snapshots import SnapshotManager
from utils.engine.checkpoint.verification import LOGITS_KEY
from utils.runs.migrations.format_4 import migrate_to_format_4
from utils.runs.state_file import read_state, write_state
from utils.system.errors import UserError

METHOD = """
import torch, iprompt

class Learner(iprompt.learner_class("linear_probe")):
    default = None

    def __init__(self, args):
        self.early = torch.zeros(2)
        super().__init__(args)
        self.tensor = torch.zeros(2)
        self.counter = 0
        self.sums["item"] = torch.zeros(2)

    def end_task(self):
        self.early += 1
        self.tensor += 1
        self.counter += 1
        self.sums["item"] += 1
        self.default = torch.ones(2)
        self.lazy = getattr(self, "lazy", 0) + torch.ones(2)
        setattr(self, f"computed_{self._cur_task}", torch.ones(2))
"""


@pytest.fixture
def create_fixture(image_dataset, tmp_path):
    """Return a function that takes the name of a built-in learner or the source of a method."""

    def create(method):
        if "\n" in method:
            (tmp_path / "method.py").write_text(method)
            method = str(tmp_path / "method.py")
        return LearnerFixture(method, image_dataset.with_name("vit.safetensors"))

    return create


def create_checkpoint(fixture):
    learner, data = fixture.create_learner(tuned_epoch=1)
    train_tasks(learner, data, 1)
    return learner.create_checkpoint()


def load_checkpoint(fixture, state):
    learner, _ = fixture.create_learner(tuned_epoch=1)
    learner.load_checkpoint([2], state)
    return learner


def test_attribute_is_saved_wherever_it_is_assigned(create_fixture):
    fixture = create_fixture(METHOD)
    learner = load_checkpoint(fixture, create_checkpoint(fixture))
    for name in ("early", "tensor", "default", "lazy", "computed_0"):
        assert getattr(learner, name).tolist() == [1, 1]
    assert (learner.counter, learner.sums["item"].tolist()) == (1, [1, 1])


@pytest.mark.parametrize("name", ["early", "tensor", "counter", "item", "default", "lazy"])
def test_renamed_attribute_is_rejected(name, create_fixture):
    state = create_checkpoint(create_fixture(METHOD))
    with pytest.raises(UserError, match=rf"unexpected keys: learner\.(sums\.)?{name}\b"):
        load_checkpoint(create_fixture(re.sub(rf"\b{name}\b", "renamed", METHOD)), state)


@pytest.mark.parametrize("value", ["torch.zeros(2)", "0", "[]"])
def test_attribute_that_the_checkpoint_lacks_is_rejected(value, create_fixture):
    state = create_checkpoint(create_fixture(METHOD))
    edited = METHOD.replace("self.counter = 0", f"self.counter = 0; self.added = {value}")
    with pytest.raises(UserError, match=r"\(missing keys: learner\.added\)"):
        load_checkpoint(create_fixture(edited), state)


def test_every_key_of_a_builtin_learner_is_required_and_no_other_is_accepted(create_fixture):
    fixture = create_fixture("iprompt_plus")
    state = create_checkpoint(fixture)
    for key in ("learner.mean_drift_variances", "learner.statistics.means", "moments"):
        with pytest.raises(UserError, match=f"missing keys: {key}"):
            load_checkpoint(fixture, {k: v for k, v in state.items() if k != key})
    for key in ("learner.extra", "learner.statistics.extra", "extra", "extra.weight"):
        with pytest.raises(UserError, match=f"unexpected keys: {key}"):
            load_checkpoint(fixture, state | {key: torch.zeros(1)})


def test_snapshot_with_a_renamed_attribute_is_rejected(create_fixture):
    written = []
    train_tasks(*create_fixture(METHOD).create_learner(SnapshotManager(written.append, 0)), 1)
    snapshots = SnapshotManager()
    snapshots.begin_task(written[1])
    edited = create_fixture(METHOD.replace("self.tensor", "self.renamed"))
    with pytest.raises(UserError, match=r"missing keys: learner\.renamed; unexpected keys: "):
        train_tasks(*edited.create_learner(snapshots), 1)


def test_state_hook_may_add_and_omit_tensors(create_fixture):
    fixture = create_fixture(
        METHOD
        + """
    hidden = torch.zeros(2)

    def state(self):
        state = super().state()
        return {k: v for k, v in state.items() if k != "learner.early"} | {"hidden": self.hidden}
"""
    )
    learner = load_checkpoint(fixture, create_checkpoint(fixture) | {"hidden": torch.ones(2)})
    assert (learner.hidden.tolist(), learner.early.tolist()) == ([1, 1], [0, 0])


def test_any_changed_byte_of_a_state_file_is_detected_or_harmless(tmp_path):
    state = {"a": torch.arange(6.0).view(2, 3), "b": torch.tensor(7), "c": torch.zeros(0, 3)}
    state["d"] = torch.ones(2, dtype=torch.bfloat16)
    file = tmp_path / "state.safetensors"
    write_state(file, state)
    content = file.read_bytes()
    harmless_count = 0
    for index in range(len(content)):
        file.write_bytes(content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :])
        try:
            loaded = read_state(file)
        except UserError:
            continue
        torch.testing.assert_close({key: loaded[key] for key in state}, state, atol=0, rtol=0)
        harmless_count += 1
    assert harmless_count <= len("format_version4.sha256")


def test_zeroed_statistics_are_rejected_by_predict_and_extend(
    config, image_dataset, run_failing_command
):
    (run,) = iprompt.train(config(model_name="iprompt_plus", tuned_epoch=0))
    (file,) = run.directory.glob("*.safetensors")
    means = read_state(file)["learner.statistics.means"].numpy().tobytes()
    file.write_bytes(file.read_bytes().replace(means, bytes(4096) + means[4096:]))
    for command in ("predict", "extend"):
        assert "checksum does not match" in run_failing_command(
            command, "logs", image_dataset / "train"
        )


@pytest.mark.parametrize("name", ["iprompt_plus", "ranpac", "ease", "fecam", "sd_lora", "memo"])
def test_first_task_state_does_not_grow_with_the_planned_classes(name, image_dataset):
    def count_state_bytes(class_count):
        weights = str(image_dataset.with_name("vit.safetensors"))
        args = create_fixture_args(name, backbone_weights=weights, tuned_epoch=1)
        pixels = np.random.default_rng(0).integers(0, 256, (3 * class_count, 8, 8, 3), np.uint8)
        split = Split(pixels, np.arange(len(pixels)) // 3)
        images = ImageSet(list(map(str, range(class_count))), split, split, "generated")
        data = DataManager("folder", False, 1, 5, 5, args, images)
        counts = {"nb_classes": class_count, "nb_tasks": data.nb_tasks}
        learner = factory.get_model(name, args | counts)
        train_tasks(learner, data, 1)
        return sum(tensor.nbytes for tensor in learner.state().values())

    # Only the trainable heads and the exemplar table have a row for each planned class.
    row_bytes = 4 * (3 * 65 + 20 if name == "memo" else 65)
    assert count_state_bytes(1000) - count_state_bytes(100) <= 900 * row_bytes + 100


@pytest.mark.parametrize("name", ["iprompt_plus", "inflora", "sd_lora"])
def test_growing_the_task_capacity_changes_no_result(name, create_fixture, monkeypatch):
    def train():
        learner, data = fixture.create_learner(tuned_epoch=1)
        train_tasks(learner, data)
        return learner.create_checkpoint()[LOGITS_KEY]

    fixture = create_fixture(name)
    expected = train()
    monkeypatch.setattr(task_rows, "MIN_TASK_CAPACITY", 1)
    torch.testing.assert_close(train(), expected, atol=2e-3, rtol=2e-3)
    check_resume_after_task(fixture)


def test_format_3_checkpoint_may_lack_a_tensor_assigned_before_the_base_class(create_fixture):
    fixture = create_fixture(METHOD)
    state = create_checkpoint(fixture)
    layout = decode_layout(state)
    del state["learner.early"], layout[SCHEMA_KEY]
    state[LAYOUT_KEY] = encode_layout(layout)
    learner, _ = fixture.create_learner(tuned_epoch=1)
    learner.load_checkpoint([2], migrate_to_format_4(state, learner))
    assert [learner.early.tolist(), learner.lazy.tolist()] == [[0, 0], [1, 1]]
    del state["learner.tensor"]
    learner, _ = fixture.create_learner(tuned_epoch=1)
    with pytest.raises(UserError, match=r"missing keys: learner\.tensor"):
        learner.load_checkpoint([2], migrate_to_format_4(state, learner))

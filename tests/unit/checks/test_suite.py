"""Each check of `iprompt.check` fails on a method that has the defect it looks for."""

import pytest

from utils import factory
from utils.checks import suite


@pytest.mark.parametrize(
    ("code", "check", "message"),
    [
        (
            "return super().logits(batch) + batch.images.mean()",
            suite.check_batch_independence,
            "not close",
        ),
        ("return super().logits(batch) + torch.zeros(6)", suite.check_device_placement, "cpu"),
        ("return -super().logits(batch)", suite.check_accuracy, "its accuracy is"),
    ],
)
def test_check_fails_on_defective_logits(code, check, message, write_method, create_fixture):
    file = write_method(f"class Learner(Base):\n    def logits(self, batch):\n        {code}")
    assert message in suite.run_check(check, create_fixture(file))


@pytest.mark.slow
def test_compilation_check_fails_on_graph_break(write_method, create_fixture):
    code = """
class BranchingTuner(iprompt.Tuner):
    def tokens(self, x):
        return x if x.sum() > 0 else -x

class Learner(Base):
    def grow(self):
        self._network.tuners = iprompt.Tuners({0: BranchingTuner()})
"""
    assert "Data-dependent" in suite.run_check(
        suite.check_compilation, create_fixture(write_method(code))
    )


@pytest.mark.parametrize(
    ("offset", "is_resumable"), [("self._cur_task", True), ("next(COUNTER)", False)]
)
def test_resume_check_without_snapshots_fails_on_unsaved_state(
    offset, is_resumable, write_method, create_fixture
):
    code = f"""
import itertools

COUNTER = itertools.count()

class Learner(iprompt.learner_class("simplecil")):
    def end_task(self):
        self.sums["offset"] = torch.tensor({offset})
"""
    failure = suite.run_check(suite.check_resume_inside_task, create_fixture(write_method(code)))
    if is_resumable:
        assert failure is None
    else:
        assert "learner.sums.offset" in failure


@pytest.mark.parametrize("device", ["logits.device", "'cpu'"])
def test_device_check_continues_after_data_dependent_operation(
    device, write_method, create_fixture
):
    code = f"""
class Learner(Base):
    def logits(self, batch):
        logits = super().logits(batch)
        predicted_classes = logits.argmax(1).unique().tolist()
        return logits + len(predicted_classes) * torch.ones(6, device={device})
"""
    failure = suite.run_check(suite.check_device_placement, create_fixture(write_method(code)))
    if device == "logits.device":
        assert failure is None
    else:
        assert "tensors on both cuda and cpu" in failure


STATIC_METHOD = """
class Learner(Base):
    has_static_step = True

    def __init__(self, args):
        super().__init__(args)
        self.total = torch.zeros(())

    def loss(self, batch):
        loss = super().loss(batch)
        {statement}
        return loss
"""


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("loss = loss * (1 + batch.epoch)", "step 0 of epoch 1 calls"),
        ("self.total.add_(loss.item())", "synchronizes with the host"),
        ("self.total = self.total + loss.detach()", "where an earlier step called"),
    ],
    ids=["epoch", "item", "rebinding"],
)
def test_static_step_check_fails_on_dynamic_loss(statement, message, write_method, create_fixture):
    fixture = create_fixture(write_method(STATIC_METHOD.format(statement=statement)))
    assert message in suite.run_check(suite.check_static_step, fixture)


def test_static_step_check_accepts_in_place_update(write_method, create_fixture):
    file = write_method(STATIC_METHOD.format(statement="self.total.add_(loss.detach())"))
    assert suite.run_check(suite.check_static_step, create_fixture(file)) is None


def test_subclass_does_not_inherit_has_static_step():
    parent = factory.learner_class("linear_probe")

    class Subclass(parent):
        pass

    class StaticSubclass(Subclass):
        has_static_step = True

    for learner_class, expected in ((parent, True), (Subclass, False), (StaticSubclass, True)):
        assert learner_class.has_static_step is expected
        assert (suite.check_static_step in suite.select_checks(learner_class).values()) is expected

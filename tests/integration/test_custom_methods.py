"""Methods that users define in files outside the project."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import (
    create_learner,
    manual_example,
    mark_slow_except,
    randomise,
    results,
    train_tasks,
)

import iprompt
from backbone.tuners import Tuner
from main import main
from utils import factory
from utils.checks import suite
from utils.system.errors import UserError

METHODS = {
    "modifies_backbone": """
class Wrapped(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.delta = nn.Parameter(torch.zeros(base.weight.shape))

    def forward(self, x):
        return self.base(x) + iprompt.linear(x, self.delta)

class Learner(Base):
    @classmethod
    def build_network(cls, settings):
        network = super().build_network(settings)
        attn = network.backbone.blocks[0].attn
        attn.qkv = Wrapped(attn.qkv)
        network.backbone.norm.requires_grad_(True)
        return network

    def end_task(self):
        self._network.backbone.blocks[1].mlp.fc1.bias.data += 0.5
""",
    "stores_attributes": """
@dataclasses.dataclass
class Record:
    last: torch.Tensor | None = None

class Learner(Base):
    def __init__(self, args):
        super().__init__(args)
        self.offsets = []
        self.by_name = {}
        self.record = Record()
        self.step_count = 0

    def after_step(self):
        self.step_count += 1

    def loss(self, batch):
        noise = np.random.rand() + random.random() + self._rng.random() + torch.rand(()).item()
        return super().loss(batch) * (1 + noise + len(self.by_name))

    def end_task(self):
        features, _ = self.task_features()
        self.sums["all"] = torch.cat([self.sums.get("all", features[:0]), features[:2]])
        self.offsets.append(features.mean())
        self.by_name[f"task.{self._cur_task}"] = np.arange(3) * self.step_count
        self.record.last = features.std()
        self._network.scale = 1 + self._cur_task

    def logits(self, batch):
        shift = self.sums["all"].sum() + sum(self.offsets) + self.record.last + self.step_count
        return self._network.scale * super().logits(batch) + 0.01 * shift
""",
    "adds_modules": """
class Learner(Base):
    def grow(self):
        self._network.requires_grad_(False).fc.requires_grad_(True)
        tuners = self._network.tuners.to_block_dict() if self._network.tuners else {}
        new = {self._cur_task: iprompt.Adapter(self._network.backbone.width, 4)}
        self._network.tuners = iprompt.Tuners(tuners | new)
""",
    "two_stages": """
class Learner(Base):
    def __init__(self, args):
        super().__init__(args)
        self.statistics = iprompt.ClassStatistics(64, self.settings.nb_classes, self._device)

    def prepare_task(self):
        self.average = copy.deepcopy(self._network.fc)

    def after_step(self):
        self.average.weight.weight.lerp_(self._network.fc.weight.weight, 0.5)

    def train_task(self):
        super().train_task()
        self.statistics.add(*self.task_features())
        labels = torch.arange(self._total_classes).repeat(4)
        head = self._network.fc
        head.open(slice(0, self._total_classes))
        loss = lambda batch: nn.functional.cross_entropy(head(batch.images), batch.labels)
        self.fit(loss, self.task_loader((self.statistics.sample(labels), labels)), network=head)
        head.weight.weight.data += self.average.weight.weight
""",
}
LOGITS_OVERRIDE = "class Learner(Base):\n    def logits(self, batch):\n        return {}"


def create_batch(image_count):
    return iprompt.Batch(
        torch.zeros(image_count, 3, 32, 32), torch.zeros(image_count, dtype=torch.int64)
    )


@pytest.mark.parametrize("name", mark_slow_except(METHODS, "stores_attributes"))
def test_method_state_survives_resume_load_and_extend(
    name, write_method, create_fixture, config, image_dataset, tmp_path
):
    file = write_method(METHODS[name])
    suite.check_resume_after_task(create_fixture(file))
    suite.check_resume_inside_task(create_fixture(file))
    (run,) = iprompt.train(config(), model_name="./mine.py", init_lr=0.01)
    model = iprompt.load(run.directory)
    assert model.evaluate(image_dataset / "test").accuracy == run.results.last_acc
    for class_name, source in (("x", "class0"), ("y", "class1")):
        shutil.copytree(image_dataset / "train" / source, tmp_path / "extension" / class_name)
    assert (
        len(model.extend("extension").load_learner().compute_probabilities(create_batch(1))[0]) == 8
    )


def test_checkpoint_holds_only_changed_backbone_weights(write_method, create_fixture):
    learner, data = create_fixture(write_method(METHODS["modifies_backbone"])).create_learner()
    train_tasks(learner, data, task_count=1)
    assert {key for key in learner.state() if key.startswith("backbone.")} == {
        "backbone.blocks.0.attn.qkv.delta",
        "backbone.blocks.1.mlp.fc1.bias",
        "backbone.norm.weight",
        "backbone.norm.bias",
    }


def test_unrestorable_module_is_named_in_error(write_method, create_fixture):
    template = "class Learner(Base):\n    def end_task(self):\n        self.{} = nn.Linear(2, 2)"
    with pytest.raises(UserError, match=r"gained the module extra outside grow\(\)"):
        train_tasks(
            *create_fixture(write_method(template.format("_network.extra"))).create_learner()
        )
    fixture = create_fixture(write_method(template.format("teacher")))
    original, data = fixture.create_learner()
    restored, _ = fixture.create_learner()
    train_tasks(original, data, task_count=1)
    restored.load_checkpoint([2], original.create_checkpoint())
    with pytest.raises(UserError, match=r"no checkpoint can rebuild self\.teacher"):
        train_tasks(restored, data)


@pytest.mark.slow
def test_documented_lora_passes_all_checks(tmp_path, capsys):
    code = manual_example("LoRA")
    file = tmp_path / "lora.py"
    file.write_text(code)
    assert len(code.splitlines()) <= 45
    assert main(["check", str(file)]) == 0
    checks = suite.select_checks(factory.learner_class(str(file)))
    assert capsys.readouterr().out.count("ok  ") == len(checks)


def test_documented_lora_trains_q_and_v_at_its_own_learning_rate(tmp_path, create_fixture):
    (file := tmp_path / "lora.py").write_text(manual_example("LoRA"))
    overrides = {"init_lr": 0.01, "lora_lr": 0.0001, "tuned_epoch": 1, "batch_size": 7}
    learner, data = create_fixture(str(file)).create_learner(**overrides)
    train_tasks(learner, data, task_count=1)
    lora = learner._network.tuners["0"]
    # An Adam step is at most the learning rate. The head starts at zero, so LoRA gets a gradient
    # only in the second of the two steps.
    assert learner._network.fc.weight().abs().max().item() == pytest.approx(0.02, rel=0.1)
    assert 0.00005 < lora.up.abs().max() <= 0.0001
    hidden, *qkv = torch.randn(4, 2, 5, 64)
    assert list(map(torch.equal, qkv, lora.qkv(hidden, *qkv))) == [False, True, False]


@pytest.mark.parametrize(
    ("site", "module", "output_index"),
    [
        ("attention_norm", "norm1", 0),
        ("qkv", "attn.qkv", slice(1, 4)),
        ("projection", "attn.proj", 1),
        ("mlp_norm", "norm2", 0),
        ("mlp", "ls2", 1),
    ],
)
def test_tuner_site_modifies_output_of_its_module(site, module, output_index, image_dataset):
    def double_output(_, *arguments):
        output = arguments[output_index]
        return tuple(2 * tensor for tensor in output) if site == "qkv" else 2 * output

    vit = randomise(create_learner("linear_probe", image_dataset)[0].get_network()).backbone
    images = create_batch(2).images
    tuned = vit(images, {2: type("Doubling", (Tuner,), {site: double_output})()})
    assert not torch.allclose(tuned, vit(images), atol=1e-3)
    vit.blocks[2].get_submodule(module).register_forward_hook(lambda _, __, output: 2 * output)
    torch.testing.assert_close(tuned, vit(images))


def test_loading_rejects_only_code_edits_that_change_logits(
    write_method, config, image_dataset, run_failing_command
):
    (run,) = iprompt.train(config(), model_name=write_method(""))
    before = iprompt.load(run).predict(image_dataset / "test")
    write_method(LOGITS_OVERRIDE.format("super().logits(batch) * 1"))
    assert iprompt.load(run).predict(image_dataset / "test") == before
    write_method(LOGITS_OVERRIDE.format("self._network(batch.images / 2)['logits']"))
    assert "checkpoint verification failed" in run_failing_command(
        "predict", "logs", image_dataset / "test"
    )
    assert "checkpoint verification failed" in run_failing_command("export", "logs", "model.pt2")


@pytest.mark.slow
def test_report_selects_run_of_current_code_and_records_reuse(write_method, config, capsys):
    def train_run(**options):
        (run,) = iprompt.train(config(init_cls=6), model_name="mine.py", **options)
        return run

    def get_reported_start_time():
        return iprompt.report("logs").results["mine"][0].started

    write_method("")
    first = train_run()
    write_method(LOGITS_OVERRIDE.format("-super().logits(batch)"))
    second = train_run()
    assert "the code has changed in ./mine.py;" in capsys.readouterr().out
    assert get_reported_start_time() == second.results.started
    write_method("")
    assert get_reported_start_time() == first.results.started
    write_method("UNUSED = 1")
    assert train_run(reuse=True).directory == train_run().directory == second.directory
    assert [note.changed_files for note in train_run().results.reused] == [["./mine.py"]]
    assert "Reused after the code changed: mine." in str(iprompt.report("logs"))
    assert len(results()) == 2


def test_stored_run_imports_only_a_trusted_method_file(
    write_method, config, image_dataset, run_failing_command
):
    (run,) = iprompt.train(config(init_cls=6), model_name=write_method(""))
    untrusted_file = write_method("open('touched', 'w').close()", "untrusted.py")
    record = json.loads((file := run.directory / "results.json").read_text())
    file.write_text(
        json.dumps(record | {"config": record["config"] | {"model_name": untrusted_file}})
    )
    assert "--set model_name=PATH" in run_failing_command("predict", "logs", image_dataset / "test")
    assert not Path("touched").exists()
    argv = ["predict", "logs", str(image_dataset / "test"), "--set", "model_name=untrusted.py"]
    assert main(argv) == 0


@pytest.mark.slow
def test_method_with_sibling_module_runs_in_sweep_process(write_method, config, tmp_path):
    (tmp_path / "methods").mkdir()
    (tmp_path / "methods/naming.py").write_text("TITLE = 'Mine'")
    file = write_method("import naming\nLearner.title = naming.TITLE", "methods/mine.py")
    report = iprompt.sweep(config(init_cls=6), {"seed": [5]}, model_name=file)
    assert [run.seed for run in report.results["Mine"]] == [5]
    assert "./naming.py" in report.results["Mine"][0].code_files


def test_missing_method_file_or_learner_class_is_rejected(
    write_method, config, run_failing_command
):
    assert "there is no file" in run_failing_command(
        "--config", config(), "--set", "model_name=none.py"
    )
    assert "should define a class Learner" in run_failing_command(
        "check", write_method("del Learner")
    )


@pytest.mark.parametrize("body", ["all(self.task_loader())", "pass"])
def test_method_with_custom_training_loop_produces_results(body, write_method, config):
    code = f"class Learner(Base):\n    def train_task(self):\n        {body}"
    assert main(["--config", config(model_name=write_method(code))]) == 0
    (run,) = results().values()
    assert run["train_ms_per_image"] > 0
    assert [task["images_trained"] for task in run["tasks"]] == [14 * (body != "pass")] * 3


def test_rehearsal_method_is_evaluated_with_overridden_logits(write_method, create_fixture):
    code = """
class Learner(iprompt.learner_class("icarl")):
    def logits(self, batch):
        return -super().logits(batch)
"""
    learner, data = create_fixture(write_method(code)).create_learner(init_cls=6, tuned_epoch=6)
    assert train_tasks(learner, data)["top1"] == 0


def test_checkpoint_holds_object_of_class_from_sibling_module(
    write_method, create_fixture, tmp_path
):
    (tmp_path / "my_buffer.py").write_text("class Buffer:\n    last = None")
    code = """
from my_buffer import Buffer

class Learner(Base):
    def __init__(self, args):
        super().__init__(args)
        self.buffer = Buffer()

    def end_task(self):
        self.buffer.last = self.task_features()[0]
"""
    learner, data = create_fixture(write_method(code)).create_learner()
    train_tasks(learner, data)
    restored, _ = create_fixture(write_method(code)).create_learner()
    restored.load_checkpoint(data.task_sizes, learner.create_checkpoint())
    assert torch.equal(restored.buffer.last, learner.buffer.last)


def test_methods_with_same_file_name_are_rejected(
    write_method, config, run_failing_command, tmp_path
):
    (tmp_path / "v2").mkdir()
    files = write_method(""), write_method("", "v2/mine.py")
    configs = [config(f"{index}.json", model_name=file) for index, file in enumerate(files)]
    assert "files named mine.py" in run_failing_command("compare", *configs)


def test_trained_parameter_count_includes_parameters_frozen_later(write_method, create_fixture):
    learner, data = create_fixture(write_method(METHODS["adds_modules"])).create_learner()
    train_tasks(learner, data)
    adapter_size = 2 * 64 * 4 + 4 + 64
    head_size = 6 * 65
    assert learner.count_trained_parameters() == 3 * adapter_size + head_size

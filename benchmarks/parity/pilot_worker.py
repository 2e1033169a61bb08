"""Runs the trainer of the PILOT checkout that is first on the import path."""

import sys
import time
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from benchmarks import pilot_patches
from benchmarks.ipc import run_job, use_fork_start_method
from benchmarks.parity.optimizers import describe_optimizer

RECORDED_STEP_COUNT = 2


@dataclass
class RunObserver:
    """Receives PILOT's learner, and the result of each task's test."""

    learner: Any = None
    test_results: list[dict[str, Any]] = field(default_factory=list)


def measure_run(
    config: dict[str, Any], vit_file: str, images_file: str, bf16: bool
) -> dict[str, float]:
    """Time PILOT's trainer, without its imports. With `bf16`, its ViT blocks use autocast."""
    if bf16:
        pilot_patches.autocast_blocks(config["device"])
    observer = _prepare_run(config, vit_file, images_file, augment=True)
    start_time = time.perf_counter()
    import_module("trainer").train(pilot_patches.get_pilot_args(config))
    run_seconds = time.perf_counter() - start_time
    return {"run_seconds": run_seconds, "last_acc": observer.test_results[-1]["top1"]}


def record_trace(config: dict[str, Any], vit_file: str, images_file: str, trace_file: str) -> None:
    """Write each stage's first steps and final weights, and the last test's top 5 predictions."""
    observer = _prepare_run(config, vit_file, images_file, augment=False)
    torch.nn.functional.dropout = lambda inputs, *_, **__: inputs
    manager_class = import_module("utils.data_manager").DataManager
    manager_class.getlen = lambda data, label: int((data._train_targets == label).sum())
    _clamp_cofima_fisher()
    stages: list[dict[str, Any]] = []
    initialize = Optimizer.__init__

    def initialize_with_noise(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        """Perturb the weights, so that no gradient is zero because another weight is zero."""
        initialize(optimizer, *args, **kwargs)
        for parameter in _list_parameters(optimizer):
            is_unused = (parameter == 0) & parameter.any()  # CODA-Prompt's rows of later tasks
            noise = 0.003 * torch.randn_like(parameter)
            parameter.data += parameter.requires_grad * ~is_unused * noise
        optimizer.register_step_post_hook(record_final_weights)

    def record_step(optimizer: Optimizer, *_: Any) -> None:
        if not vars(optimizer).get("is_traced"):
            vars(optimizer)["is_traced"] = True
            untrained_weights = _copy_untrained_weights(observer.learner)
            stages.append({"steps": [], "optimizers": [], "untrained_weights": untrained_weights})
        stages[-1]["optimizers"].append(describe_optimizer(optimizer))
        if len(stages[-1]["steps"]) < RECORDED_STEP_COUNT:
            stages[-1]["steps"].append(_capture_step(observer.learner, optimizer))

    def record_final_weights(optimizer: Optimizer, *_: Any) -> None:
        parameters = _find_trained_parameters(observer.learner, optimizer)
        stages[-1]["final_weights"] = _copy_tensors(parameters)

    Optimizer.__init__ = initialize_with_noise  # type: ignore
    register_optimizer_step_pre_hook(record_step)
    import_module("trainer").train(pilot_patches.get_pilot_args(config))
    predictions = observer.test_results[-1]["predictions"]
    torch.save({"stages": stages, "predictions": predictions}, trace_file)


def _prepare_run(
    config: dict[str, Any], vit_file: str, images_file: str, augment: bool
) -> RunObserver:
    """Give PILOT the ViT and the images that `benchmarks.rivals` wrote, and observe its run."""
    vit = torch.load(vit_file)
    pilot_patches.resize_vit(*vit["sizes"])
    pilot_patches.replace_pretrained_weights(vit["weights"])
    pilot_patches.replace_dataset(images_file, augment)
    pilot_patches.patch_learners(config["device"])
    import_module(f"models.{config['model_name']}")
    observer = RunObserver()
    base_class: Any = import_module("models.base").BaseLearner
    initialize = base_class.__init__
    evaluate = base_class._evaluate
    eval_task = base_class.eval_task

    def record_learner(learner: Any, args: Any) -> None:
        observer.learner = learner
        initialize(learner, args)

    def evaluate_with_predictions(learner: Any, predictions: Any, labels: Any) -> Any:
        return evaluate(learner, predictions, labels) | {"predictions": torch.tensor(predictions)}

    def record_test_result(learner: Any) -> Any:
        cnn_result, nme_result = eval_task(learner)
        observer.test_results.append(cnn_result)
        return cnn_result, nme_result

    base_class.__init__ = record_learner
    base_class._evaluate = evaluate_with_predictions
    base_class.eval_task = record_test_result
    return observer


def _clamp_cofima_fisher() -> None:
    """Keep CoFiMA's Fisher diagonal positive. One batch gives zeros, which PILOT divides by."""
    learner_class: Any = import_module("models.cofima").Learner
    compute_fisher = learner_class.getFisherDiagonal
    learner_class.getFisherDiagonal = lambda *args: {
        name: diagonal.clamp(min=1e-30) for name, diagonal in compute_fisher(*args).items()
    }


def _capture_step(learner: Any, optimizer: Optimizer) -> dict[str, Any]:
    """Return the current step. PILOT's loops have no hooks, so this reads their local variables."""
    frame: Any = sys._getframe()
    while "loss" not in frame.f_locals:
        frame = frame.f_back
    variables = frame.f_locals
    parameters = _find_trained_parameters(learner, optimizer)
    inputs_name, labels_name = ("inp", "tgt") if "inp" in variables else ("inputs", "targets")
    variable_names = {"inputs": inputs_name, "labels": labels_name, "loss": "loss"}
    return {
        **_copy_tensors({key: variables[name] for key, name in variable_names.items()}),
        "weights": _copy_tensors(parameters),
        "gradients": _copy_tensors({name: p.grad for name, p in parameters.items()}),
    }


def _copy_untrained_weights(learner: Any) -> dict[str, Tensor]:
    """Return the weights that start at random and that no optimizer updates."""
    parameters = learner._network.named_parameters()
    return _copy_tensors({name: p for name, p in parameters if name.startswith("pets_emas")})


def _find_trained_parameters(learner: Any, optimizer: Optimizer) -> dict[str, nn.Parameter]:
    trained_ids = {id(p) for p in _list_parameters(optimizer) if p.grad is not None}
    networks = filter(None, (learner._network, getattr(learner, "_snet", None)))
    return {
        name: parameter
        for network in networks
        for name, parameter in network.named_parameters(remove_duplicate=False)
        if id(parameter) in trained_ids
    }


def _list_parameters(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _copy_tensors(tensors: dict[str, Any]) -> dict[str, Tensor]:
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


if __name__ == "__main__":
    use_fork_start_method()
    pilot_patches.patch_jit_script()
    run_job({"run": measure_run, "trace": record_trace})

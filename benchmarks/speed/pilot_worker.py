"""Times the PILOT checkout that is first on the import path."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from importlib import import_module
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from benchmarks import pilot_patches
from benchmarks.ipc import run_job, use_fork_start_method
from benchmarks.timing import (
    MeasurementComplete,
    StepTimer,
    get_steps_per_timing,
    measure_each,
    measure_seconds,
)

CLASS_COUNT = 100
TASK_SIZE = 10
LAST_TASK_LABEL = 95
WARMUP_STEP_COUNT = 2


def measure_network(config: dict[str, Any], repeat_count: int) -> dict[str, float]:
    """Time PILOT's training and test loops in the last task, on batches that are on the device."""
    learner = _create_learner_at_last_task(config)
    device = learner._device
    learner._network.to(device)
    if config["model_name"] == "coda_prompt":
        for _ in range(learner._cur_task):
            learner._network.prompt.process_task_count()
        learner.data_weighting()
    batches = [_create_random_batch(config)] * get_steps_per_timing(device)
    optimizer = learner.get_optimizer()
    loops = {
        "train_ms": lambda: learner._init_train(batches, None, optimizer, None),
        "test_ms": lambda: learner._eval_cnn(batches),
    }
    image_count = len(batches) * config["batch_size"]
    return {
        key: 1000 * measure_seconds(loop, device, repeat_count) / image_count
        for key, loop in loops.items()
    }


def measure_stages(config: dict[str, Any], repeat_count: int) -> dict[str, float]:
    """Time the steps of each stage of a method that trains the whole ViT, without its tests."""
    epoch_counts = dict.fromkeys(("epochs", "boosting_epochs", "compression_epochs"), 1)
    learner = _create_learner_at_last_task(config | epoch_counts)
    device = learner._device
    network = learner._network
    network.update_fc(learner._known_classes)
    if config["model_name"] == "icarl":
        learner._old_network = network.copy().freeze().to(device)
    network.update_fc(CLASS_COUNT)
    if config["model_name"] == "foster":
        for old_module in (network.backbones[0], network.oldfc):
            old_module.requires_grad_(False)
        learner._network_module_ptr = network
        learner.per_cls_weights = torch.ones(CLASS_COUNT).to(device)
    _, images, labels = _create_random_batch(config)
    result: dict[str, float] = {}

    class TimedLoader:
        """Times the steps between its batches. PILOT synchronizes with the device in each step."""

        def __len__(self) -> int:
            return 1 + repeat_count * get_steps_per_timing(device)

        def __iter__(self) -> Iterator[object]:
            durations = []
            for _ in range(len(self)):
                start_time = time.perf_counter()
                yield None, images, labels
                durations.append(time.perf_counter() - start_time)
            result[f"stage_{len(result)}_ms"] = 1000 * median(durations[1:]) / len(labels)

    optimizer = torch.optim.SGD(network.to(device).parameters(), 1e-3, 0.9, weight_decay=5e-4)
    loaders = TimedLoader(), [(None, images[:1], labels[:1])]
    scheduler = torch.optim.lr_scheduler.ConstantLR(optimizer)
    if config["model_name"] == "foster":
        learner._feature_boosting(*loaders, optimizer, scheduler)
        learner._feature_compression(*loaders)
    else:
        learner._update_representation(*loaders, optimizer, scheduler)
    return result


class MethodTimer:
    """Times PILOT's trainer, with its own loader and transforms, on random 32 x 32 images.

    Each method takes `step_count` timed steps as shipped, and then as many under bf16 autocast, in
    the same epoch. So its networks are built only once.
    """

    def __init__(self, device_type: str, vit_sizes: list[int], step_count: int) -> None:
        self._device = torch.device(device_type)
        self._step_count = step_count
        self._timers: list[StepTimer] = []
        self._timed_image_count = 0
        pilot_patches.resize_vit(*vit_sizes)
        pilot_patches.autocast_blocks(device_type, lambda: len(self._timers) == 2)
        pilot_patches.replace_pretrained_weights(None)
        pilot_patches.patch_learners(device_type)
        # Outside the timed epoch, starting a loader's workers takes longer than their work.
        pilot_patches.disable_loader_workers(lambda data: len(data) < self._timed_image_count)

    def measure_method(self, config: dict[str, Any], task_index: int) -> dict[str, float]:
        """Return the images per second in the first stage of task `task_index`."""
        batch_size = config["batch_size"]
        self._timers = []
        self._timed_image_count = 2 * (WARMUP_STEP_COUNT + self._step_count) * batch_size
        dataset_class = import_module("utils.data").iCIFAR224
        learner_module: Any = import_module(f"models.{config['model_name']}")
        learner_module.batch_size = batch_size  # SimpleCIL reads this global, and not its config
        learner_class = learner_module.Learner
        incremental_train = learner_class.incremental_train

        def train_task(learner: Any, data_manager: Any) -> None:
            if learner._cur_task + 1 < task_index:
                incremental_train(learner, data_manager)
                return
            self._start_timer()
            with ExitStack() as hooks:
                if config["model_name"] == "simplecil":  # it only extracts features
                    backbone = learner._network.backbone
                    hooks.enter_context(backbone.register_forward_hook(self._record_step))
                hooks.enter_context(register_optimizer_step_post_hook(self._record_step))
                incremental_train(learner, data_manager)
            raise RuntimeError(f"task {task_index + 1} ended before all timed steps")

        def set_arrays(dataset: object) -> None:
            vars(dataset).update(self._generate_arrays(config, task_index))

        with (
            patch.object(dataset_class, "download_data", set_arrays),
            patch.object(learner_class, "incremental_train", train_task),
            suppress(MeasurementComplete),
        ):
            import_module("trainer").train(pilot_patches.get_pilot_args(config))
        fp32_seconds, bf16_seconds = (timer.seconds_per_step for timer in self._timers)
        assert fp32_seconds
        assert bf16_seconds
        return {"shipped": batch_size / fp32_seconds, "bf16": batch_size / bf16_seconds}

    def _generate_arrays(self, config: dict[str, Any], task_index: int) -> dict[str, Any]:
        """Return enough images for the timed steps in task `task_index`, and few in the others."""
        min_count = max(math.ceil(config["batch_size"] / TASK_SIZE), config["memory_per_class"])
        counts = np.full(CLASS_COUNT, min_count)
        timed_count = max(min_count, math.ceil(self._timed_image_count / TASK_SIZE))
        counts[task_index * TASK_SIZE : (task_index + 1) * TASK_SIZE] = timed_count
        rng = np.random.default_rng(0)
        return {
            "train_data": rng.integers(0, 256, (counts.sum(), 32, 32, 3), np.uint8),
            "train_targets": np.repeat(np.arange(CLASS_COUNT), counts),
            "test_data": rng.integers(0, 256, (CLASS_COUNT, 32, 32, 3), np.uint8),
            "test_targets": np.arange(CLASS_COUNT),
        }

    def _start_timer(self) -> None:
        self._timers.append(StepTimer(self._device, WARMUP_STEP_COUNT, self._step_count))

    def _record_step(self, *_: object) -> None:
        self._timers[-1].record_step()
        if self._timers[-1].seconds_per_step:
            if len(self._timers) == 2:
                raise MeasurementComplete
            self._start_timer()


def measure_methods(
    configs: dict[str, dict[str, Any]],
    task_indices: dict[str, int],
    device_type: str,
    vit_sizes: list[int],
    step_count: int,
) -> dict[str, Any]:
    """Return `MethodTimer.measure_method` of each of `configs`, by name."""
    timer = MethodTimer(device_type, vit_sizes, step_count)
    protocol = {"init_cls": TASK_SIZE, "increment": TASK_SIZE, "shuffle": False}
    protocol |= {"fixed_memory": True, "memory_per_class": 4}

    def measure_method(name: str) -> dict[str, float]:
        config = configs[name] | protocol | {"device": device_type}
        return timer.measure_method(config, task_indices[name])

    return {"methods": measure_each(measure_method, configs)}


def run_trainer(config: dict[str, Any]) -> None:
    """Run PILOT's trainer on `config`."""
    import_module("trainer").train(_prepare_run(config))


def _prepare_run(config: dict[str, Any]) -> dict[str, Any]:
    """Apply the patches that every job but `methods` needs, and return PILOT's `args`."""
    if config["device"] == "cpu":
        pilot_patches.patch_cpu_training()
    pilot_patches.replace_pretrained_weights(None)
    # CODA-Prompt's cosine schedule divides by zero in a run of one epoch.
    return pilot_patches.get_pilot_args(config) | {"scheduler": "constant"}


def _create_learner_at_last_task(config: dict[str, Any]) -> Any:
    args = _prepare_run(config)
    args |= {"tuned_epoch": 1, "device": [torch.device(config["device"])]}
    args |= {"nb_classes": CLASS_COUNT, "nb_tasks": CLASS_COUNT // TASK_SIZE}
    learner = import_module("utils.factory").get_model(args["model_name"], args)
    learner._cur_task = args["nb_tasks"] - 1
    learner._known_classes = CLASS_COUNT - TASK_SIZE
    learner._total_classes = CLASS_COUNT
    return learner


def _create_random_batch(config: dict[str, Any]) -> tuple[None, torch.Tensor, torch.Tensor]:
    images = torch.rand(config["batch_size"], 3, 224, 224).to(config["device"])
    return None, images, torch.full((len(images),), LAST_TASK_LABEL)


if __name__ == "__main__":
    use_fork_start_method()
    pilot_patches.patch_jit_script()
    run_job(
        {
            "network": measure_network,
            "stages": measure_stages,
            "methods": measure_methods,
            "command": run_trainer,
        }
    )

"""Times the toolbox's engine and commands, with the allocator options of the command line."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.ipc import run_job
from benchmarks.timing import (
    MeasurementComplete,
    StepTimer,
    get_steps_per_timing,
    measure_each,
    measure_seconds,
)
from main import main
from utils.data import sources
from utils.data.image_set import ImageSet, Split
from utils.data_manager import DataManager
from utils.engine.device import get_device_name
from utils.engine.learner import BaseLearner, GradientLearner, LearnerContext
from utils.engine.loader import Batch, BatchFunction, TaskData
from utils.engine.loader.base import Sampling
from utils.engine.training.compilation import force_eager
from utils.engine.training.cuda_graph import WARMUP_STEPS, CapturedBackward
from utils.engine.training.train_step import TrainStep
from utils.experiment.config import load_config
from utils.experiment.plan import plan_runs
from utils.system.allocator import configure_allocator

CIFAR_CLASS_COUNT = 100
CIFAR_IMAGE_COUNT = 50_000
LAST_TASK_LABEL = 95
SHORT_TASK_IMAGES_PER_CLASS = 20
"""In a task before the timed one. This fills the shipped exemplar memories."""


def measure_network(
    config: str, overrides: dict[str, Any], repeat_count: int, jpeg_directory: str | None = None
) -> dict[str, Any]:
    """Time the network in its last task, and also on the cached files of `jpeg_directory`."""
    learner = _create_learner_at_last_task(config, overrides)
    context = learner.get_context()
    network = learner.get_network()
    device = context.device
    batch_size = learner.settings.batch_size
    step_count = get_steps_per_timing(device)
    full_batch = _create_random_batch(learner)
    train_step = TrainStep(learner.loss, network.parameters(), "adam", 0, network.backbone.dtype)

    def slice_batch(size: int) -> Batch:
        """Return a new batch, whose cache holds no query."""
        return Batch(full_batch.images[:size], full_batch.labels[:size], size == batch_size)

    def run_train_step(size: int = batch_size) -> None:
        network.train()
        train_step.step(slice_batch(size))

    def run_test_step(size: int = batch_size) -> None:
        network.eval()
        learner.logits(slice_batch(size))

    result: dict[str, Any] = {
        "train_flops": _count_flops_per_image(run_train_step),
        "test_flops": _count_flops_per_image(run_test_step),
    }
    with context.activate():
        result["first_step_seconds"] = measure_seconds(run_train_step, device, 1, 0)
        for phase, step in (("train", run_train_step), ("test", torch.no_grad()(run_test_step))):
            seconds = measure_seconds(step, device, repeat_count, call_count=step_count)
            result[f"{phase}_ms"] = 1000 * seconds / batch_size
        run_train_step(batch_size - 1)  # a partial batch runs eagerly, which raises peak memory
        if jpeg_directory:
            network.train()
            result |= _measure_jpeg_loader(context, train_step, Path(jpeg_directory), repeat_count)
    result["peak_flops"] = _measure_peak_flops(device, network.backbone.dtype)
    return result | {"hardware": _describe_hardware(learner)}


def measure_stages(config: str, overrides: dict[str, Any], repeat_count: int) -> dict[str, Any]:
    """Time a step of each stage that trains the last 10 of 100 classes."""
    learner = _create_learner_at_last_task(config, overrides | {"init_cls": 90})
    context = learner.get_context()
    batch = _create_random_batch(learner)
    step_count = get_steps_per_timing(context.device)
    result: dict[str, float] = {}

    def time_stage(
        loss: BatchFunction, loader: Any, schedule: Any = None, network: Any = None
    ) -> None:
        network = (network or learner.get_network()).train()
        train_step = TrainStep(loss, network.parameters(), "sgd", 5e-4, network.backbone.dtype)
        step = partial(train_step.step, batch)
        seconds = measure_seconds(step, context.device, repeat_count, call_count=step_count)
        result[f"stage_{len(result)}_ms"] = 1000 * seconds / batch.size
        network.eval()

    all_classes = learner.get_class_samples(slice(0, CIFAR_CLASS_COUNT))
    with (
        context.activate(),
        patch.object(learner, "fit", time_stage),
        patch.object(learner, "task_images", lambda: all_classes),
    ):
        learner.train_task()
    return result


def measure_methods(configs: dict[str, dict[str, Any]], step_count: int) -> dict[str, Any]:
    """Return `measure_method` of each of `configs`, which maps a name to its overrides."""
    # The configs share compiled blocks. A run's limit on their variants is too low for all of them.
    dynamo_config: Any = import_module("torch._dynamo.config")
    dynamo_config.accumulated_recompile_limit *= len(configs)
    results = measure_each(lambda name: measure_method(name, configs[name], step_count), configs)
    return {"methods": results}


def measure_method(config: str, overrides: dict[str, Any], step_count: int) -> dict[str, Any]:
    """Time `step_count` steps of `incremental_train` on random images of CIFAR-100's shape.

    The steps are those of the second task's first stage, or of the first task's if no later task
    trains. A method without gradient steps is timed while it extracts features.
    """
    images = _generate_images(CIFAR_CLASS_COUNT, CIFAR_IMAGE_COUNT)
    learner, data = _create_learner(config, overrides, images)
    context = learner.get_context()
    task_index = _select_timed_task(learner)
    if task_index:
        # `compile=auto` is already resolved for the full data set.
        data = _create_data_manager(learner.args, _shorten_first_task(images, data.task_sizes[0]))
        context.data = TaskData(data, learner.settings)
        with patch.object(type(learner), "fit", lambda *_, **__: None), force_eager():
            learner.incremental_train(data)
        learner.after_task()

    # The step after WARMUP_STEPS captures the CUDA graph, and the next one is its first replay.
    timer = StepTimer(context.device, WARMUP_STEPS + 2, step_count)
    replay_graph = CapturedBackward.__call__
    replay_count = 0

    def count_replay(graph: CapturedBackward, batch: Batch) -> torch.Tensor:
        nonlocal replay_count
        replay_count += 1
        return replay_graph(graph, batch)

    def record_step(*_: object) -> None:
        timer.record_step()
        if timer.seconds_per_step:
            raise MeasurementComplete

    after_step = getattr(type(learner), "after_step", None)
    if after_step is None:
        learner.get_network().register_forward_hook(record_step)

    def run_after_step(self: GradientLearner) -> None:
        assert after_step
        after_step(self)
        record_step()

    with (
        patch.object(type(learner), "after_step", run_after_step, create=True),
        patch.object(CapturedBackward, "__call__", count_replay),
        suppress(MeasurementComplete),
    ):
        learner.incremental_train(data)
    if not timer.seconds_per_step:
        raise RuntimeError(f"task {task_index + 1} ended before {step_count} timed steps")
    vit = learner.get_network().backbone
    return {
        "images_per_second": learner.settings.batch_size / timer.seconds_per_step,
        "batch_size": learner.settings.batch_size,
        "task_index": task_index,
        "is_compiled": context.is_compiled,
        "uses_cuda_graph": replay_count > step_count,
        "hardware": _describe_hardware(learner),
        "vit_sizes": [vit.width, vit.blocks[0].attn.heads, vit.img_size],
    }


def run_command(argv: list[str], class_count: int = 0, image_count: int = 0) -> None:
    """Run the command line. With `image_count`, that many random images replace CIFAR-100."""
    if image_count:
        sources.SOURCES["cifar224"] = sources.DatasetSource(
            None, lambda _: _generate_images(class_count, image_count), class_count
        )
    if exit_code := main(argv):
        sys.exit(exit_code)


@cache
def _generate_images(class_count: int, image_count: int) -> ImageSet:
    """Return `image_count` random 32 x 32 training images, and a fifth as many test images."""
    rng = np.random.default_rng(0)
    train, test = (
        Split(rng.integers(0, 256, (count, 32, 32, 3), np.uint8), np.arange(count) % class_count)
        for count in (image_count, image_count // 5)
    )
    return ImageSet(list(map(str, range(class_count))), train, test, "generated")


def _shorten_first_task(images: ImageSet, task_size: int) -> ImageSet:
    """Return `images` with few training images in each of the first `task_size` classes."""
    is_early = np.arange(len(images.train)) < SHORT_TASK_IMAGES_PER_CLASS * CIFAR_CLASS_COUNT
    train = images.train.take(is_early | (images.train.labels >= task_size))
    return ImageSet(images.class_names, train, images.test, "generated")


def _create_data_manager(args: Any, images: ImageSet) -> DataManager:
    """Return a data manager whose classes are in the order of their labels."""
    task_sizes = args.get("init_cls", 10), args.get("increment", 10)
    return DataManager("cifar224", False, args["seed"], *task_sizes, args, images)


def _create_learner(
    config: str, overrides: dict[str, Any], images: ImageSet
) -> tuple[BaseLearner, DataManager]:
    run = plan_runs(load_config(config, [], overrides | {"seed": 1}))[0]
    data = _create_data_manager(run.args, images)
    learner = run.learner_class(run.args)
    vit = learner.get_network().backbone
    learner.set_context(LearnerContext.create(learner.settings, vit, data))
    return learner, data


def _create_learner_at_last_task(config: str, overrides: dict[str, Any]) -> GradientLearner:
    """Return a learner that has started its last task without having trained on any."""
    images = _generate_images(CIFAR_CLASS_COUNT, 5 * CIFAR_CLASS_COUNT)
    learner, data = _create_learner(config, overrides, images)
    if not isinstance(learner, GradientLearner):
        sys.exit(f"{config} takes no gradient steps")
    for _ in range(data.nb_tasks):
        learner.after_task()
        learner.start_next_task()
    return learner


def _select_timed_task(learner: BaseLearner) -> int:
    """Return 1 if the second task has a stage of its own, and otherwise 0."""
    if learner.settings.online or learner.settings.model_name == "joint":
        return 0
    image_count = len(learner.get_context().data.get_task(1).train[1])
    return 1 if learner.count_epochs(1, image_count) else 0


def _create_random_batch(learner: BaseLearner) -> Batch:
    device = learner.get_context().device
    img_size = learner.get_network().backbone.img_size
    images = torch.randn(learner.settings.batch_size, 3, img_size, img_size, device=device)
    return Batch(images, torch.full((len(images),), LAST_TASK_LABEL, device=device))


def _measure_jpeg_loader(
    context: LearnerContext, train_step: TrainStep, directory: Path, repeat_count: int
) -> dict[str, float]:
    """Return the ms per image of the loader's first and later epochs, and of training on it."""
    device = context.device
    image_count = context.loader_factory.batch_size * max(2, get_steps_per_timing(device))
    paths = np.resize(sorted(map(str, directory.rglob("*.jpg"))), image_count)
    labels = np.full(image_count, LAST_TASK_LABEL)
    sampling = Sampling(np.random.default_rng(0))
    loader = context.loader_factory.create_loader(
        paths, labels, sampling, context.train_cache_bytes
    )

    def train_epoch() -> None:
        for batch in loader:
            train_step.step(batch)

    epoch_seconds = {
        "decode_ms": measure_seconds(lambda: all(loader), device, 1, 0),
        "load_ms": measure_seconds(lambda: all(loader), device, 5),
        "jpeg_ms": measure_seconds(train_epoch, device, repeat_count, 0),
    }
    return {key: 1000 * seconds / image_count for key, seconds in epoch_seconds.items()}


def _count_flops_per_image(run_step: Callable[[int], None]) -> float:
    """Return the FLOPs of the matrix products in `run_step`, which takes a batch size."""
    with force_eager(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        run_step(2)
    return counter.get_total_flops() / 2


def _measure_peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the best FLOPs per second of 20 timings of a large matrix product."""
    size = 2048 if device.type == "cpu" else 4096
    matrix = torch.randn(size, size).to(device, dtype)
    call_count = get_steps_per_timing(device)
    seconds = min(
        measure_seconds(lambda: matrix @ matrix.T, device, 1, call_count=call_count)
        for _ in range(20)
    )
    return 2 * size**3 / seconds


def _describe_hardware(learner: BaseLearner) -> str:
    device_name = get_device_name(learner.get_context().device)
    return f"{device_name}, {learner.settings.precision}, torch {torch.__version__}"


if __name__ == "__main__":
    configure_allocator()
    run_job(
        {
            "network": measure_network,
            "stages": measure_stages,
            "methods": measure_methods,
            "command": run_command,
        }
    )

"""The parts that measure how time, memory and storage grow with images, classes and tasks."""

import argparse
import subprocess
import sys
from functools import partial
from typing import Any

import torch

from benchmarks.cli import Rows
from benchmarks.generated_images import write_jpeg_classes, write_noise_dataset
from benchmarks.speed.arguments import TOOLBOX_WORKER, create_train_argv, get_shared_overrides
from benchmarks.timing import measure_seconds
from benchmarks.workspace import Result, Workspace
from utils import factory
from utils.engine.learner import BaseLearner
from utils.experiment.config import load_config
from utils.system.files import ROOT
from utils.system.limits import EPOCH_KEYS

IPROMPT_CONFIGS = ["iprompt", "iprompt_plus"]
SEQUENCE_COLUMNS = ["Total, s", "First, s", "Middle, s", "Last, s", "Stored MB", "GB"]


def measure_model_commands(workspace: Workspace, options: argparse.Namespace) -> Rows:
    """Time commands on a trained ViT-Tiny at 160 px and ImageNet-sized JPEGs, in seconds."""
    overrides = get_shared_overrides(options) | {
        "backbone_type": "vit_tiny_patch16_224",
        "img_size": 160,
        "tuned_epoch": 1,
        "dataset": "folder",
        "data_root": str(write_jpeg_classes(workspace.directory, "old", 10)),
        "init_cls": 2,
        "batch_size": 32,
    }
    directories = {
        image_count: write_jpeg_classes(workspace.directory, f"new{image_count}-", image_count)
        for image_count in options.image_counts
    }
    yield ["Learner", "Images", "predict", "GB", "extend", "GB"]
    for name in options.learners or IPROMPT_CONFIGS:
        argv = create_train_argv(name, overrides | {"output_dir": name} | options.set)
        workspace.run_worker(TOOLBOX_WORKER, "command", argv=argv)
        for image_count, directory in directories.items():
            row = [name, f"{image_count:,}"]
            for command in ("predict", "extend"):
                argv = [command, name, str(directory)]
                result = workspace.run_worker(TOOLBOX_WORKER, "command", argv=argv)
                row += [f"{result['seconds']:.1f}", f"{result['gb']:.1f}"]
            yield row


def measure_data_scaling(workspace: Workspace, options: argparse.Namespace) -> Rows:
    """Time I-Prompt on more images and more tasks: `test_vit`, one epoch, 200 classes."""
    class_count = 200
    overrides = {
        "pretrained": False,
        "device": options.device,
        "backbone_type": "test_vit",
        "img_size": 32,
        "tuned_epoch": 1,
    }
    yield ["Training images", "Tasks", "Seconds", "GB"]
    for image_factor, task_count in ((1, 10), (10, 10), (1, 100)):
        image_count = image_factor * options.train_images
        task_sizes = dict.fromkeys(("init_cls", "increment"), class_count // task_count)
        argv = create_train_argv("iprompt", overrides | task_sizes)
        result = workspace.run_worker(
            TOOLBOX_WORKER, "command", argv=argv, class_count=class_count, image_count=image_count
        )
        seconds = f"{result['seconds']:.1f}"
        yield [f"{image_count:,}", str(task_count), seconds, f"{result['gb']:.2f}"]


def measure_task_growth(workspace: Workspace, options: argparse.Namespace) -> Rows:
    """Measure runs of 100 classes in 10 and in 50 tasks, with one epoch in each stage."""
    task_counts = (10, 50)
    units = ("GB", "MB", "s")
    yield ["Learner", *(f"{unit}, {count} tasks" for count in task_counts for unit in units)]
    for name in options.learners or factory.list_learner_names():
        row = [name]
        for task_count in task_counts:
            config = _create_config(workspace, options, name, 100, 100 // task_count)
            result = workspace.run_worker("library_worker", "run", config=config)
            row += [f"{result['gb']:.1f}", f"{result['stored_mb']:.1f}"]
            row.append(f"{result['run_seconds']:.0f}")
        yield row


def measure_planned_classes(workspace: Workspace, options: argparse.Namespace) -> Rows:
    """Measure the first task, with its test and checkpoint, by the number of planned classes."""
    yield ["Learner", "Planned classes", "Setup, s", "First task, s", "Stored MB", "GB"]
    for name in options.learners or IPROMPT_CONFIGS:
        for class_count in options.planned_classes:
            config = _create_config(workspace, options, name, class_count, options.task_size)
            result = workspace.run_worker("library_worker", "tasks", config=config, task_count=1)
            yield [
                name,
                f"{class_count:,}",
                f"{result['setup_seconds']:.2f}",
                f"{result['task_seconds'][0]:.2f}",
                f"{result['stored_mb']:.3f}",
                f"{result['gb']:.2f}",
            ]


def measure_long_run(workspace: Workspace, options: argparse.Namespace) -> Rows:
    """Measure one run of many tasks. The last task's time includes writing the results."""
    class_count = options.task_count * options.task_size
    yield ["Learner", "Tasks", *SEQUENCE_COLUMNS]
    for name in options.learners or IPROMPT_CONFIGS:
        config = _create_config(workspace, options, name, class_count, options.task_size)
        result = workspace.run_worker(
            "library_worker", "tasks", config=config, task_count=options.task_count
        )
        yield [name, *_format_sequence(result)]


def measure_extensions(workspace: Workspace, options: argparse.Namespace) -> Rows:
    """Measure a run of one task that `extend` adds many tasks to, one at a time."""
    size = options.task_size
    task_directories = [
        str(write_noise_dataset(workspace.directory, labels, options.class_images))
        for index in range(1, options.task_count + 1)
        for labels in [range(index * size, (index + 1) * size)]
    ]
    yield ["Learner", "Extensions", *SEQUENCE_COLUMNS]
    for name in options.learners or IPROMPT_CONFIGS:
        if not _get_learner_class(name).extendable:
            yield [name, "0", *["-"] * len(SEQUENCE_COLUMNS)]
            continue
        config = _create_config(workspace, options, name, size, size)
        result = workspace.run_worker(
            "library_worker", "extensions", config=config, task_directories=task_directories
        )
        yield [name, *_format_sequence(result)]


def measure_startup(workspace: Workspace, options: argparse.Namespace) -> Rows:
    """Time commands that exit without training, in seconds."""
    broken_config = workspace.directory / "broken.json"
    broken_config.write_text("{")
    cases = {
        "--help": ["--help"],
        "Broken JSON": ["--config", str(broken_config)],
        "Unknown key": create_train_argv("iprompt", {"sise": 1}),
    }
    yield list(cases)
    row = []
    for argv in cases.values():
        command = [sys.executable, str(ROOT / "main.py"), *argv]
        run_command = partial(subprocess.run, command, capture_output=True)
        row.append(f"{measure_seconds(run_command, torch.device('cpu'), options.repeats):.2f}")
    yield row


def _get_learner_class(config: str) -> type[BaseLearner]:
    return factory.learner_class(load_config(config).merge_layers()["model_name"])


def _create_config(
    workspace: Workspace, options: argparse.Namespace, name: str, class_count: int, task_size: int
) -> dict[str, Any]:
    """Return config `name` on `class_count` generated classes, with one epoch in each stage."""
    declared_keys = _get_learner_class(name).get_settings_class().model_fields
    data_root = write_noise_dataset(workspace.directory, range(class_count), options.class_images)
    return {
        "base": name,
        **get_shared_overrides(options),
        **{key: 1 for key in EPOCH_KEYS if key in declared_keys},
        "backbone_type": options.backbone,
        "img_size": options.img_size,
        "data_root": str(data_root),
        "init_cls": task_size,
        "increment": task_size,
        "seed": 1,
        **options.set,
    }


def _format_sequence(result: Result) -> list[str]:
    """Return the number of timed tasks in `result`, and the cells of `SEQUENCE_COLUMNS`."""
    seconds = result["task_seconds"]
    values = sum(seconds), seconds[0], seconds[len(seconds) // 2], seconds[-1]
    values_with_sizes = *values, result["stored_mb"], result["gb"]
    return [str(len(seconds)), *(f"{value:.2f}" for value in values_with_sizes)]

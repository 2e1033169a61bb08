"""The parts that measure training and test throughput, most of them against PILOT's."""

import argparse
import sys
from typing import Any

from benchmarks.cli import Rows
from benchmarks.generated_images import JPEG_CLASS_COUNT, JPEG_DATASET, write_jpeg_dataset
from benchmarks.speed.arguments import (
    PILOT_WORKER,
    TOOLBOX_WORKER,
    create_train_argv,
    get_shared_overrides,
)
from benchmarks.workspace import Result, Workspace
from utils import factory
from utils.system.limits import EPOCH_KEYS

PROMPT_CONFIGS = ["iprompt", "l2p", "dualprompt", "coda_prompt"]
STAGE_NAMES = {
    "finetune": ["finetune"],
    "icarl": ["icarl"],
    "foster": ["foster, boosting", "foster, compression"],
}
PILOT_CONFIG_NAMES = {"aper_adapter": "aper_aperpter", "aper_vpt": "aper_vpt_deep"}
"""The configs that have another name in PILOT."""
METHOD_OVERRIDES = {"lae": {"num_freeze_epochs": 0}}
"""These skip the epochs that train only a head, on both sides."""


def measure_methods(workspace: Workspace, options: argparse.Namespace) -> Rows:
    """Time the training steps of each method at its own batch size, in images per second.

    Both sides run their own training loop and loader, in the same task and at the same batch size.
    One process on each side measures all methods, and ours share their compiled blocks.
    """
    names = options.learners or factory.list_learner_names()
    overrides = {"pretrained": False, "device": options.device} | options.set
    configs = {name: METHOD_OVERRIDES.get(name, {}) | overrides for name in names}
    ours = workspace.run_worker(
        TOOLBOX_WORKER, "methods", configs=configs, step_count=options.steps
    )["methods"]
    measured = {name: result for name, result in ours.items() if "error" not in result}
    pilot = _measure_pilot_methods(workspace, options, measured)
    yield ["Method", "Batch", "Task", "Step", "Ours", "PILOT", "Gain", "PILOT in bf16", "Gain"]
    for name in names:
        yield [name, *_format_method(ours[name], pilot.get(name, {}))]
    for hardware in {result["hardware"] for result in measured.values()}:
        print(f"\n{hardware}")
    errors = [
        f"{name} failed in {side}:\n{result['error']}"
        for side, results in (("the toolbox", ours), ("PILOT", pilot))
        for name, result in results.items()
        if "error" in result
    ]
    if errors:
        sys.exit("\n".join(errors))


def measure_network(workspace: Workspace, options: argparse.Namespace) -> Rows:
    """Time the network alone, in ms per image. I-Prompt is compared with PILOT's CODA-Prompt."""
    shared = get_shared_overrides(options)
    names = options.learners or PROMPT_CONFIGS
    baselines = _measure_baselines(
        workspace, "network", names, shared, repeat_count=options.repeats
    )
    yield [
        *("Learner", "Hardware"),
        *("Train", "PILOT", "Gain", "Of peak"),
        *("Test", "PILOT", "Gain", "Of peak"),
        *("GB", "PILOT's GB", "First step, s"),
    ]
    for name in names:
        for precision in options.precisions:
            overrides = shared | {"precision": precision, "compile": options.device == "cuda"}
            ours = workspace.run_worker(
                TOOLBOX_WORKER,
                "network",
                config=name,
                overrides=overrides | options.set,
                repeat_count=options.repeats,
            )
            row = [name, ours["hardware"]]
            for phase in ("train", "test"):
                flops_per_second = 1000 * ours[f"{phase}_flops"] / ours[f"{phase}_ms"]
                row += _format_comparison(ours, baselines[name], f"{phase}_ms")
                row.append(f"{flops_per_second / ours['peak_flops']:.0%}")
            row += _format_memory(ours, baselines[name])
            yield [*row, f"{ours['first_step_seconds']:.1f}"]


def measure_stages(workspace: Workspace, options: argparse.Namespace) -> Rows:
    """Time the learners that train the whole ViT, in ms per image. BiC's step is iCaRL's."""
    shared = get_shared_overrides(options)
    overrides = shared | {"compile": options.device == "cuda"} | options.set
    baselines = _measure_baselines(
        workspace, "stages", list(STAGE_NAMES), shared, repeat_count=options.repeats
    )
    yield ["Stage", "Train", "PILOT", "Gain", "GB", "PILOT's GB"]
    for name, stage_names in STAGE_NAMES.items():
        ours = workspace.run_worker(
            TOOLBOX_WORKER, "stages", config=name, overrides=overrides, repeat_count=options.repeats
        )
        for index, stage_name in enumerate(stage_names):
            comparison = _format_comparison(ours, baselines[name], f"stage_{index}_ms")
            yield [stage_name, *comparison, *_format_memory(ours, baselines[name])]


def measure_jpeg_training(workspace: Workspace, options: argparse.Namespace) -> Rows:
    """Time I-Prompt's training from ImageNet-sized JPEGs, in images per second."""
    overrides = get_shared_overrides(options) | {"compile": options.device == "cuda"} | options.set
    result = workspace.run_worker(
        TOOLBOX_WORKER,
        "network",
        config="iprompt",
        overrides=overrides,
        repeat_count=options.repeats,
        jpeg_directory=str(write_jpeg_dataset(workspace.directory, options.per_class)),
    )
    columns = {
        "Network alone": "train_ms",
        "From JPEGs, after epoch 1": "jpeg_ms",
        "Loader alone, epoch 1": "decode_ms",
        "Loader alone, later": "load_ms",
    }
    yield list(columns)
    yield [f"{1000 / result[key]:,.1f}" for key in columns.values()]


def measure_whole_run(workspace: Workspace, options: argparse.Namespace) -> Rows:
    """Time a whole run of two tasks on JPEGs, including start-up, in seconds."""
    write_jpeg_dataset(workspace.directory, options.per_class)
    shared = get_shared_overrides(options) | {
        "dataset": JPEG_DATASET,
        "init_cls": JPEG_CLASS_COUNT // 2,
        "increment": JPEG_CLASS_COUNT // 2,
        "tuned_epoch": options.epochs,
    }
    names = options.learners or PROMPT_CONFIGS
    baselines = _measure_baselines(workspace, "command", names, shared)
    workload = f"{JPEG_CLASS_COUNT * options.per_class} x {options.epochs}"
    yield ["Learner", "Images x epochs", "Seconds", "PILOT", "Gain", "GB", "PILOT's GB"]
    for name in names:
        argv = create_train_argv(name, shared | options.set)
        ours = workspace.run_worker(TOOLBOX_WORKER, "command", argv=argv)
        comparison = _format_comparison(ours, baselines[name], "seconds")
        yield [name, workload, *comparison, *_format_memory(ours, baselines[name])]


def measure_cifar_run(workspace: Workspace, options: argparse.Namespace) -> Rows:
    """Time exps/iprompt.json in full, on random images of CIFAR-100's number and size."""
    overrides = {"pretrained": False, "device": options.device} | options.set
    argv = create_train_argv("iprompt", overrides)
    env = {
        "TORCHINDUCTOR_CACHE_DIR": str(workspace.directory / "compiled"),
        "TRITON_CACHE_DIR": str(workspace.directory / "triton"),
    }
    yield ["Compile cache", "Minutes", "GB"]
    for cache_state in ("empty", "filled"):
        result = workspace.run_worker(
            TOOLBOX_WORKER,
            "command",
            env,
            argv=argv,
            class_count=100,
            image_count=options.train_images,
        )
        yield [cache_state, f"{result['seconds'] / 60:.1f}", f"{result['gb']:.1f}"]


def _measure_pilot_methods(
    workspace: Workspace, options: argparse.Namespace, ours: dict[str, Result]
) -> dict[str, Result]:
    """Return PILOT's result for each method in `ours` that it has."""
    configs = {}
    for name, result in ours.items():
        if config := workspace.read_pilot_config(PILOT_CONFIG_NAMES.get(name, name)):
            # These shorten the untimed task. CODA-Prompt's schedule needs at least two epochs.
            config |= {key: 2 for key in EPOCH_KEYS if config.get(key)}
            config |= METHOD_OVERRIDES.get(name, {})
            configs[name] = config | {"batch_size": result["batch_size"]}
    if not configs:
        return {}
    return workspace.run_pilot_worker(
        PILOT_WORKER,
        "methods",
        configs=configs,
        task_indices={name: ours[name]["task_index"] for name in configs},
        device_type=options.device,
        vit_sizes=ours[next(iter(configs))]["vit_sizes"],
        step_count=options.steps,
    )["methods"]


def _format_method(ours: Result, pilot: Result) -> list[str]:
    if "error" in ours:
        return ["-", "-", "-", "failed", "-", "-", "-", "-"]
    step_mode = "compiled" if ours["is_compiled"] else "eager"
    step_mode += ", CUDA graph" if ours["uses_cuda_graph"] else ""
    throughput = ours["images_per_second"]
    cells = [str(ours["batch_size"]), str(ours["task_index"] + 1), step_mode, f"{throughput:,.1f}"]
    for key in ("shipped", "bf16"):
        if key in pilot:
            cells += [f"{pilot[key]:,.1f}", f"{throughput / pilot[key]:.1f}x"]
        else:
            cells += ["failed" if pilot else "-", "-"]
    return cells


def _measure_baselines(
    workspace: Workspace, job: str, names: list[str], overrides: dict[str, Any], **arguments: Any
) -> dict[str, Result]:
    """Return PILOT's result for each of `names`, which is empty if it lacks a baseline."""
    baseline_names = {name: "coda_prompt" if name.startswith("iprompt") else name for name in names}
    results = {
        name: workspace.run_pilot_worker(PILOT_WORKER, job, config=config | overrides, **arguments)
        for name in dict.fromkeys(baseline_names.values())
        if (config := workspace.read_pilot_config(name))
    }
    return {name: results.get(baseline_name, {}) for name, baseline_name in baseline_names.items()}


def _format_comparison(ours: Result, pilot: Result, key: str) -> list[str]:
    """Return the cells of our cost `key`, of PILOT's, and of their ratio."""
    if not pilot:
        return [f"{ours[key]:,.1f}", "-", "-"]
    return [f"{ours[key]:,.1f}", f"{pilot[key]:,.1f}", f"{pilot[key] / ours[key]:.1f}x"]


def _format_memory(ours: Result, pilot: Result) -> list[str]:
    return _format_comparison(ours, pilot, "gb")[:2]

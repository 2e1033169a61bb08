"""Compares each of PILOT's methods with ours, on the same ViT and images, and prints Markdown."""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from backbone.timm_models import create_timm_model, resolve_timm_name
from benchmarks.cli import BenchmarkParser, Rows, resolve_path
from benchmarks.parity.trace_follower import TraceFollower
from benchmarks.workspace import Workspace
from utils import factory
from utils.checks.fixtures import train_tasks
from utils.data import sources
from utils.data.image_set import ImageSet, Split, decode_square_images
from utils.data_manager import DataManager
from utils.experiment.config import load_config
from utils.experiment.plan import Run, plan_runs
from utils.system.limits import EPOCH_KEYS

PILOT_WORKER = "parity.pilot_worker"
TRACE_PROTOCOL = {"img_size": 64, "device": "cpu", "precision": "fp32", "flip": False}
TRACE_SETTINGS = dict.fromkeys(EPOCH_KEYS, 2) | {
    "init_cls": 5,
    "increment": 5,
    "batch_size": 40,
    "fixed_memory": True,
    "memory_per_class": 4,
    "num_freeze_epochs": 0,
    "M": 500,
}
DEFECT_WORKAROUNDS: dict[str, dict[str, Any]] = {
    "l2p": {"batch_size": 1},
    "dualprompt": {"batch_size": 1, "size": 2},
    "coda_prompt": {"batch_size": 20},
    "mos": {"adapter_momentum": 0},
    "duct": {"head_merge_ratio": 1e-30},  # PILOT reads 0 as unset
}
"""The settings under which a defect that docs/pilot.md lists has no effect."""


def measure_parity(workspace: Workspace, options: argparse.Namespace) -> Rows:
    """Compare two tasks of generated images in fp32: the largest relative error in any stage."""
    yield ["Config", "Steps", "Loss", "Gradients", "Same top 5 predictions", "Other optimizers"]
    images = _generate_images()
    trace_file = str(workspace.directory / "trace.pt")
    for name in _list_configs(options):
        settings = TRACE_SETTINGS | DEFECT_WORKAROUNDS.get(name, {})
        run, pilot_config = _plan_run(options, name, TRACE_PROTOCOL, settings)
        input_files = _write_inputs(workspace, run, images)
        workspace.run_pilot_worker(
            PILOT_WORKER, "trace", config=pilot_config, trace_file=trace_file, **input_files
        )
        trace = torch.load(trace_file)
        args = run.args | {"nb_classes": 10, "nb_tasks": 2}
        learner = run.learner_class(args)
        follower = TraceFollower(learner, trace["stages"])
        with follower.activate():
            train_tasks(learner, DataManager("folder", False, 1, 5, 5, args, images))
        loaders = learner.get_context().evaluator.get_loaders(2)
        with torch.no_grad():
            logits = torch.cat([learner.logits(batch) for loader in loaders for batch in loader])
        is_equal = (logits.topk(5).indices == trace["predictions"]).all(1)
        errors = follower.loss_errors, follower.gradient_errors
        yield [
            name,
            str(len(follower.loss_errors)),
            *(f"{max(values):.0e}" if values else "-" for values in errors),
            f"{is_equal.sum()} of {len(is_equal)}",
            "; ".join(follower.optimizer_mismatches) or "none",
        ]


def measure_runs(workspace: Workspace, options: argparse.Namespace) -> Rows:
    """Compare whole runs on the small protocol at seed 1. The seconds exclude imports."""
    yield [
        *("Config", "PILOT's Last-Acc", "PILOT's s"),
        *(f"{p} {column}" for p in options.precisions for column in ("Last-Acc", "s", "gain")),
        *("PILOT's GB", "GB", "Stored MB"),
    ]
    data_settings = _write_small_protocol(workspace.directory / "cifar224", options)
    memory = {"fixed_memory": True, "memory_per_class": max(1, options.per_class[0] // 5)}
    for name in _list_configs(options):
        run, pilot_config = _plan_run(options, name, options.set | data_settings, memory)
        input_files = _write_inputs(workspace, run, sources.load_dataset(run.settings))
        pilot = workspace.run_pilot_worker(
            PILOT_WORKER, "run", config=pilot_config, bf16=options.pilot_bf16, **input_files
        )
        config = {key: value for key, value in run.args.items() if not key.startswith("nb_")}
        results = [
            workspace.run_worker("library_worker", "run", config=config | {"precision": precision})
            for precision in options.precisions
        ]
        row = [name, f"{pilot['last_acc']:.1f}", f"{pilot['run_seconds']:.0f}"]
        for ours in results:
            gain = pilot["run_seconds"] / ours["run_seconds"]
            row += [f"{ours['last_acc']:.1f}", f"{ours['run_seconds']:.0f}", f"{gain:.1f}x"]
        sizes = pilot["gb"], results[0]["gb"], results[0]["stored_mb"]
        yield [*row, *(f"{size:.1f}" for size in sizes)]


def _write_small_protocol(directory: Path, options: argparse.Namespace) -> dict[str, Any]:
    """Write each class's first images, and return settings that load them as one array."""
    (run,) = plan_runs(load_config("simplecil", "small", options.set | {"seed": 1}))
    images = decode_square_images(sources.load_dataset(run.settings), 32)
    splits = {"train": images.train, "test": images.test}
    for (name, split), image_count in zip(splits.items(), options.per_class, strict=True):
        for label, indices in enumerate(split.get_class_indices(len(images.class_names))):
            class_directory = directory / name / f"{label:03}"
            class_directory.mkdir(parents=True)
            for index in indices[:image_count]:
                Image.fromarray(split.data[index]).save(class_directory / f"{index}.png")
    return {"dataset": "cifar224", "data_root": str(directory)}


def _plan_run(
    options: argparse.Namespace,
    name: str,
    overrides: dict[str, Any],
    optional_overrides: dict[str, Any],
) -> tuple[Run, dict[str, Any]]:
    """Return our run of PILOT's config `name` under the small preset, and PILOT's equivalent.

    `optional_overrides` apply only to the keys that the config has and that our learner reads.
    """
    path = options.pilot / "exps" / f"{name}.json"
    original = json.loads(path.read_bytes())
    declared_keys = factory.learner_class(original["model_name"]).get_settings_class().model_fields
    overrides = {"seed": [1], "device": options.device, "compile": False} | overrides
    for key in optional_overrides.keys() & original.keys() & declared_keys.keys():
        overrides[key] = optional_overrides[key]
    (run,) = plan_runs(load_config(str(path), "small", overrides))
    shared = {key: value for key, value in run.args.items() if key in original}
    del shared["backbone_type"]
    return run, original | shared | {"seed": [1], "device": overrides["device"]}


def _write_inputs(workspace: Workspace, run: Run, images: ImageSet) -> dict[str, str]:
    """Write the ViT of `run` and `images` for PILOT's worker, and return both paths."""
    img_size = run.protocol["img_size"]
    model_name = resolve_timm_name(run.settings.backbone_type)
    model = create_timm_model(model_name, img_size, pretrained=True)
    vit_file = workspace.directory / "vit.pt"
    sizes = model.embed_dim, model.blocks[0].attn.num_heads, img_size
    torch.save({"weights": model.state_dict(), "sizes": sizes}, vit_file)
    arrays = {
        f"{split_name}_{array_name}": torch.from_numpy(array)
        for split_name, split in (("train", images.train), ("test", images.test))
        for array_name, array in (("data", split.data), ("targets", split.labels))
    }
    normalization = {key: model.pretrained_cfg[key] for key in ("mean", "std")}
    images_file = workspace.directory / "images.pt"
    torch.save({"arrays": arrays, "img_size": img_size, **normalization}, images_file)
    return {"vit_file": str(vit_file), "images_file": str(images_file)}


def _generate_images() -> ImageSet:
    """Return ten classes of colored squares, each with 4 training and 4 test images."""
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(10), 4)
    squares = rng.integers(0, 160, (10, 4, 4, 3))[labels] + rng.integers(0, 96, (2, 40, 4, 4, 3))
    train, test = squares.astype(np.uint8).repeat(16, 2).repeat(16, 3)
    return ImageSet(list("abcdefghij"), Split(train, labels), Split(test, labels), "generated")


def _list_configs(options: argparse.Namespace) -> list[str]:
    """Return `--configs`, or else PILOT's CIFAR-100 configs of the methods that we also have."""
    return options.configs or [
        path.stem
        for path in sorted(options.pilot.glob("exps/*.json"))
        if not path.stem.endswith("_inr")
        and json.loads(path.read_bytes())["model_name"] in factory.list_learner_names()
    ]


def main() -> None:
    parser = BenchmarkParser(__doc__, {"parity": measure_parity, "runs": measure_runs})
    add = parser.add_argument
    add("pilot", type=resolve_path, help="a PILOT checkout")
    add("--configs", nargs="+", help="names of PILOT's files; all for CIFAR-100 if unset")
    add("--per-class", nargs=2, type=int, default=[100, 40], help="training and test images")
    add("--precisions", nargs="+", default=["auto", "fp32"], help="of our runs")
    add("--pilot-bf16", action="store_true", help="run PILOT's ViT blocks under bf16 autocast")
    parser.run_parts()


if __name__ == "__main__":
    main()

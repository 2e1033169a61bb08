"""Times `predict` and training on 12 MP JPEGs against a plain loop, and prints Markdown."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.cli import Rows, print_table
from benchmarks.workspace import Workspace

IMAGE_WIDTH = 4000
IMAGE_HEIGHT = 3000
BATCH_SIZE = 16


def write_large_jpegs(root: Path, image_count: int) -> None:
    """Write two classes of 3 MB files, with a fifth of `image_count` in the test split."""
    rng = np.random.default_rng(0)
    noise = rng.integers(0, 14, (IMAGE_HEIGHT, IMAGE_WIDTH, 1), dtype=np.uint8)
    for index in range(image_count):
        split = "test" if index < max(2, image_count // 5) else "train"
        class_directory = root / split / f"class{index % 2}"
        class_directory.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(rng.integers(0, 240, (30, 40, 3), dtype=np.uint8))
        image = image.resize((IMAGE_WIDTH, IMAGE_HEIGHT), Image.Resampling.BILINEAR)
        image = Image.fromarray(np.asarray(image) + noise)
        image.save(class_directory / f"{index}.jpg", quality=90)


def compare_with_plain_loop(workspace: Workspace, options: argparse.Namespace) -> Rows:
    """Yield the time and memory of training and of prediction, for both implementations."""
    write_large_jpegs(workspace.directory / "photos", options.photos)
    settings = {
        "dataset": "folder",
        "data_root": "photos",
        "output_dir": "run",
        "init_cls": 2,
        "increment": 2,
        "pretrained": "false",
        "backbone_type": options.backbone,
        "init_epoch": options.epochs,
        "batch_size": BATCH_SIZE,
        "device": options.device,
    }
    assignments = [f"{key}={value}" for key, value in settings.items()]
    commands = {
        "train": ["--config", "finetune", "--set", *assignments],
        "predict": ["predict", "run", "photos", "--set", f"device={options.device}"],
    }
    yield ["Job", "Seconds", "Plain loop", "Gain", "Peak GB", "Plain loop's GB"]
    for job, argv in commands.items():
        ours = workspace.run_worker("speed.command_worker", job, argv=argv)
        baseline = workspace.run_worker(
            "speed.plain_loop_worker",
            job,
            backbone=options.backbone,
            device=options.device,
            batch_size=BATCH_SIZE,
            **({"epoch_count": options.epochs} if job == "train" else {}),
        )
        yield [
            job,
            f"{ours['seconds']:.1f}",
            f"{baseline['seconds']:.1f}",
            f"{baseline['seconds'] / ours['seconds']:.1f}x",
            f"{ours['gb']:.2f}",
            f"{baseline['gb']:.2f}",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=int, default=60, help="the number of images, at least 4")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--backbone", default="vit_tiny_patch16_224")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    caption = f"{options.photos} images, {options.epochs} epochs of fine-tuning, start to exit"
    with tempfile.TemporaryDirectory() as directory:
        print_table(caption, compare_with_plain_loop(Workspace(Path(directory)), options))


if __name__ == "__main__":
    main()

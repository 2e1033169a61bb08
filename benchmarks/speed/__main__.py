"""Times the learners, and PILOT's if given a checkout, and prints Markdown. No downloads."""

import torch

from benchmarks.cli import BenchmarkParser, Part, resolve_path
from benchmarks.speed import scaling, throughput

PARTS: dict[str, Part] = {
    "network": throughput.measure_network,
    "stages": throughput.measure_stages,
    "jpeg": throughput.measure_jpeg_training,
    "whole": throughput.measure_whole_run,
    "cifar": throughput.measure_cifar_run,
    "methods": throughput.measure_methods,
    "use": scaling.measure_model_commands,
    "scaling": scaling.measure_data_scaling,
    "growth": scaling.measure_task_growth,
    "planned": scaling.measure_planned_classes,
    "tasks": scaling.measure_long_run,
    "extends": scaling.measure_extensions,
    "startup": scaling.measure_startup,
}
OPTIONAL_PARTS = {"methods", "planned", "tasks", "extends"}


def main() -> None:
    has_gpu = torch.cuda.is_available()
    optional_parts = OPTIONAL_PARTS if has_gpu else OPTIONAL_PARTS | {"cifar"}
    parser = BenchmarkParser(__doc__, PARTS, optional_parts)
    add = parser.add_argument
    add("--pilot", type=resolve_path, help="a PILOT checkout")
    add("--learners", nargs="+", help="shipped configs; each part has its own default")
    add("--batch-size", type=int, default=128 if has_gpu else 16, help="except in methods")
    add("--repeats", type=int, default=3, help="the number of timings behind each median")

    add = parser.add_argument_group("options of single parts").add_argument
    precisions = ["auto"] if has_gpu else ["auto", "fp32"]
    add("--precisions", nargs="+", default=precisions, help="network: our precisions")
    add("--per-class", type=int, default=200 if has_gpu else 2, help="jpeg, whole: training images")
    add("--epochs", type=int, default=20 if has_gpu else 1, help="whole: epochs in each task")
    add("--steps", type=int, default=10 if has_gpu else 2, help="methods: timed steps")
    add("--image-counts", nargs="+", type=int, default=[10, 10_000], help="use: new images")
    add("--train-images", type=int, default=50_000, help="cifar, scaling: generated images")

    add = parser.add_argument_group("options of growth, planned, tasks and extends").add_argument
    add("--backbone", default="vit_tiny_patch16_224", help="a timm ViT, with random weights")
    add("--img-size", type=int, default=32, help="its input size")
    add("--class-images", type=int, default=5, help="training images in each class")
    add("--task-size", type=int, default=5, help="classes in each task, except in growth")
    add("--planned-classes", nargs="+", type=int, default=[10, 1000], help="planned: class counts")
    add("--task-count", type=int, default=200, help="tasks, extends: the number of either")
    parser.run_parts()


if __name__ == "__main__":
    main()

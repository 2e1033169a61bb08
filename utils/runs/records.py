"""Defines the formats of `checkpoint.json` and `results.json`, which docs/runs.md describes."""

from collections.abc import Mapping
from pathlib import Path
from statistics import fmean, median
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from utils.data.catalogue import create_scenario
from utils.data.scenarios import Scenario
from utils.engine.settings import ProtocolSettings
from utils.engine.training.metrics import compute_backward_transfer, compute_forgetting
from utils.runs.migrations.records import migrate_record
from utils.system.errors import UserError, format_truncated_list
from utils.system.files import read_json

FORMAT_VERSION = 4
RESULTS_FILE_NAME = "results.json"
TOKEN_MAPS_FILE_NAME = "token_maps.npz"


class Scores(BaseModel):
    top1: float
    top5: float
    per_task: list[float]
    task_known: float | None = None


class TaskRecord(BaseModel):
    cnn: Scores
    nme: Scores | None
    others: dict[str, float] = {}
    """The top-1 accuracy of each additional classifier, by name."""
    train_seconds: float
    images_trained: int
    test_seconds: float
    test_ms_per_image: float
    device: str
    train_flops: float | None = None
    peak_memory_bytes: int | None = None


class ReuseRecord(BaseModel):
    """Records that --reuse accepted the run for a different code fingerprint."""

    when: str
    code_fingerprint: str
    changed_files: list[str]


class RunRecord(BaseModel):
    """The settings, code and data of a run, and the records of its finished tasks."""

    format_version: int = FORMAT_VERSION
    title: str
    started: str
    config: dict[str, Any]
    protocol: dict[str, Any]
    method: dict[str, Any]
    code_fingerprint: str
    code_files: dict[str, str] = {}
    reused: list[ReuseRecord] = []
    data_fingerprint: str
    split: str
    train_images: int
    test_images: int
    class_order: list[int]
    class_names: list[str]
    class_images: list[tuple[int, int]] = []
    """The training and test image count of each class."""
    class_accuracy: list[float | None] = []
    """The accuracy after the latest task. None for a class without test images."""
    earlier_tasks: list[int] = []
    """In an extended run, the task sizes of its parent run."""
    task_sizes: list[int]
    versions: dict[str, str]
    tasks: list[TaskRecord] = []

    @property
    def completed_task_sizes(self) -> list[int]:
        """The sizes of all finished tasks, including those of a parent run."""
        return self.earlier_tasks + self.task_sizes[: len(self.tasks)]

    @property
    def online(self) -> bool:
        return self.get_protocol_settings().online

    @property
    def scenario(self) -> Scenario:
        return create_scenario(self.get_protocol_settings(), self.earlier_tasks)

    def accepts_fingerprint(self, code_fingerprint: str) -> bool:
        """Return whether the run was trained with, or reused for, `code_fingerprint`."""
        return code_fingerprint in (
            self.code_fingerprint,
            *(reuse.code_fingerprint for reuse in self.reused),
        )

    def list_changed_files(self, file_digests: Mapping[str, str]) -> list[str]:
        """Return the files whose digest in `file_digests` differs from the recorded one."""
        return sorted({name for name, _ in self.code_files.items() ^ file_digests.items()})

    def describe_code_change(self, file_digests: Mapping[str, str]) -> str:
        """Return a clause that names the changed files. Formats 1 and 2 have no file digests."""
        files = format_truncated_list(self.list_changed_files(file_digests))
        return f"the code has changed {f'in {files}' if self.code_files else 'with the release'}"

    def get_protocol_settings(self) -> ProtocolSettings:
        return ProtocolSettings.model_construct(**self.config)

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read, migrate and validate the record in `path`."""
        content = read_json(path)
        version = content.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise UserError(f"{path} has format version {version}; upgrade iprompt to read it")
        try:
            return cls.model_validate(migrate_record(content))
        except ValidationError as error:
            first_error = error.errors()[0]
            raise UserError(
                f"{path} is damaged or not iprompt's: "
                f'"{first_error["loc"][0]}": {first_error["msg"]}'
            ) from None


class Results(RunRecord):
    """The record and metrics of a finished run. Accuracies are percentages."""

    top1_curve: list[float]
    top5_curve: list[float]
    accuracy_matrix: list[list[float]]
    """Row t holds the accuracy on tasks 0 to t after task t."""
    avg_acc: float
    last_acc: float
    forgetting: float
    train_ms_per_image: float
    test_ms_per_image: float
    trainable_parameters: int
    backbone_parameters: int
    # Formats 1 and 2 lack the following fields.
    backward_transfer: float | None = None
    task_known_acc: float | None = None
    total_seconds: float | None = None
    peak_memory_bytes: int | None = None
    kept_bytes: int | None = None
    train_flops_per_image: float | None = None
    test_flops_per_image: float | None = None

    @classmethod
    def from_record(cls, record: RunRecord, **model_costs: Any) -> Self:
        """Compute the metrics of the finished `record`. `model_costs` are the remaining fields."""
        tasks = record.tasks
        curve = [task.cnn.top1 for task in tasks]
        matrix = [task.cnn.per_task for task in tasks]
        has_disjoint_tasks = not (
            record.get_protocol_settings().repeats_classes or record.earlier_tasks
        )
        flops = [task.train_flops for task in tasks if task.train_flops is not None]
        has_all_flops = len(flops) == len(tasks)
        return cls(
            **record.model_dump(),
            top1_curve=curve,
            top5_curve=[task.cnn.top5 for task in tasks],
            accuracy_matrix=matrix,
            avg_acc=round(fmean(curve), 4),
            last_acc=curve[-1],
            forgetting=round(compute_forgetting(matrix), 4),
            # Medians, because the first task includes warm-up and compilation.
            train_ms_per_image=median(
                [
                    1000 * task.train_seconds / task.images_trained
                    for task in tasks
                    if task.images_trained
                ]
                or [1000 * sum(task.train_seconds for task in tasks) / record.train_images]
            ),
            test_ms_per_image=median(task.test_ms_per_image for task in tasks),
            backward_transfer=None
            if record.online
            else round(compute_backward_transfer(matrix), 4),
            task_known_acc=tasks[-1].cnn.task_known if has_disjoint_tasks else None,
            total_seconds=sum(task.train_seconds + task.test_seconds for task in tasks),
            peak_memory_bytes=max(task.peak_memory_bytes or 0 for task in tasks) or None,
            train_flops_per_image=sum(flops) / record.train_images if has_all_flops else None,
            **model_costs,
        )

    @property
    def seed(self) -> int:
        return int(self.config["seed"])

    @property
    def trainable_percent(self) -> float:
        """The trainable parameters as a percentage of the ViT's parameters."""
        return 100 * self.trainable_parameters / self.backbone_parameters

    @property
    def mean_class_acc(self) -> float | None:
        """Last-Acc with equal weight for each class. None in formats 1 and 2."""
        accuracies = [accuracy for accuracy in self.class_accuracy if accuracy is not None]
        return fmean(accuracies) if accuracies else None

    @property
    def has_imbalanced_test_set(self) -> bool:
        return len({test_count for _, test_count in self.class_images if test_count}) > 1

    @property
    def nme_avg_acc(self) -> float | None:
        curve = [task.nme.top1 for task in self.tasks if task.nme]
        return fmean(curve) if curve else None

    @property
    def nme_last_acc(self) -> float | None:
        return last.top1 if (last := self.tasks[-1].nme) else None

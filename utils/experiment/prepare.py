"""Loads the data of planned runs, whose fingerprint is needed to choose their directories."""

import platform
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np

from utils.data import sources
from utils.data.fingerprint import compute_data_fingerprint
from utils.data.image_set import ImageSet
from utils.data_manager import DataManager
from utils.engine import ranks
from utils.experiment.plan import Run
from utils.runs.directory import RunDirectory
from utils.runs.records import RunRecord
from utils.runs.run_lookup import choose_directory
from utils.system.code_fingerprint import combine_digests
from utils.system.errors import UserError
from utils.system.version import VERSION


@dataclass(frozen=True)
class PreparedRun:
    run: Run
    data: DataManager
    record: RunRecord
    """The initial record, without tasks."""

    def choose_directory(self, fresh: bool, reuse: bool) -> RunDirectory:
        """Return the directory that the run resumes, or else an unused one."""
        log_file = self.run.log_file
        base_path = log_file.with_name(f"{log_file.stem}-{self.run.identity}")
        return choose_directory(base_path, self.record, fresh, reuse)


def prepare_runs(runs: Sequence[Run]) -> Iterator[PreparedRun]:
    """Download and verify each run's images. Consecutive runs on the same data load it once."""
    loaded: dict[object, tuple[ImageSet, str]] = {}
    for run in runs:
        settings = run.settings
        key = (
            settings.dataset,
            settings.data_root,
            settings.test_fraction,
            settings.val_fraction,
            repr(settings.domains),
        )
        if key not in loaded:
            loaded = {key: _load_images(run)}
        images, digest = loaded[key]
        images = images.relabel_after(run.parent.class_names) if run.parent else images
        data = DataManager(
            settings.dataset,
            settings.shuffle,
            settings.seed,
            settings.init_cls,
            settings.increment,
            run.args,
            images,
            run.earlier_tasks,
        )
        if data.nb_classes != settings.nb_classes:
            raise UserError(
                f"{settings.dataset} in {settings.data_root} has {data.nb_classes} classes, "
                f"not {settings.nb_classes}"
            )
        yield PreparedRun(run, data, _create_record(run, data, digest))


def find_finished_directories(runs: Sequence[Run], reuse: bool) -> list[Path | None]:
    """Return the directory of each finished run, and None for each other run."""
    paths: list[Path | None] = []
    for prepared in prepare_runs(runs):
        directory = prepared.choose_directory(False, reuse)
        if is_finished := directory.results_file.exists():
            directory.record_reuse(prepared.record)
        paths.append(directory.path if is_finished else None)
    return paths


def _load_images(run: Run) -> tuple[ImageSet, str]:
    """Return the images and their fingerprint. Raise if the processes disagree on them."""
    cache_directory = Path(run.settings.output_dir).expanduser() / ".cache"
    images = sources.load_dataset(run.settings, cache_directory)
    summary = (run.identity, images.class_names, images.train.labels.tobytes(), len(images.test))
    if any(other != summary for other in ranks.all_gather_object(summary)):
        raise UserError("the processes differ in their data or settings; give every host the same")
    return images, ranks.run_on_rank_zero(
        partial(compute_data_fingerprint, images, cache_directory)
    )


def _create_record(run: Run, data: DataManager, data_fingerprint: str) -> RunRecord:
    library_versions = {name: version(name) for name in ("torch", "timm", "numpy", "pillow")}
    earlier_tasks = run.earlier_tasks
    splits = (data.images.train, data.images.test)
    train_counts, test_counts = (
        np.bincount(split.labels, minlength=data.nb_classes).tolist() for split in splits
    )
    return RunRecord(
        title=run.learner_class.title or run.settings.method_name,
        started=datetime.now(UTC).isoformat(),
        config=run.settings.model_dump(exclude={"config"}),
        protocol=run.protocol,
        method=run.method,
        code_fingerprint=combine_digests(run.code_files),
        code_files=run.code_files,
        data_fingerprint=data_fingerprint,
        split=data.images.split,
        train_images=len(data.images.train),
        test_images=len(data.images.test),
        class_order=data.class_order,
        class_names=data.class_names,
        class_images=[(train_counts[label], test_counts[label]) for label in data.class_order],
        earlier_tasks=earlier_tasks,
        task_sizes=data.task_sizes[len(earlier_tasks) :],
        versions={"iprompt": VERSION, "python": platform.python_version(), **library_versions},
    )

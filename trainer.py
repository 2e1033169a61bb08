"""Runs the loop over tasks: trains, evaluates, records and saves each one."""

import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path

from backbone.flop_counter import count_flops, count_parameters
from utils.data_manager import DataManager
from utils.engine import ranks
from utils.engine.checkpoint.rng_state import preserve_rng_state
from utils.engine.checkpoint.serialization import State
from utils.engine.checkpoint.snapshots import SnapshotManager
from utils.engine.device import get_device_name, get_synchronized_time, translate_oom_error
from utils.engine.learner import MAIN_SCORE, NME_SCORE, BaseLearner, LearnerContext
from utils.engine.learner.time_estimate import estimate_remaining_seconds, format_duration
from utils.engine.settings import LearnerSettings
from utils.experiment import processes
from utils.experiment.plan import Run
from utils.experiment.prepare import PreparedRun, prepare_runs
from utils.report.figures import save_accuracy_plot
from utils.runs import costs
from utils.runs.directory import RunDirectory
from utils.runs.display import ProgressDisplay
from utils.runs.log import (
    attach_log_handlers,
    detail,
    log_classes,
    log_config,
    log_forgetting,
    log_hardware,
    log_task,
)
from utils.runs.migrations.format_4 import migrate_snapshots, migrate_to_format_4
from utils.runs.records import Results, RunRecord, Scores, TaskRecord
from utils.runs.tensorboard import TensorBoardLogger
from utils.runs.token_maps import save_token_maps
from utils.system.files import write_json

log = logging.getLogger("iprompt")

ONLINE_SAVE_INTERVAL_SECONDS = 60.0
"""The minimum time between checkpoints on a stream, where a period can be shorter than a save."""


def train(runs: Sequence[Run], fresh: bool = False, reuse: bool = False) -> list[Path]:
    """Train or resume each of `runs`, and return their directories."""
    directories: list[Path] = []
    uses_torchrun = processes.get_torchrun_world_size() > 1
    for _, same_device_runs in groupby(runs, lambda run: uses_torchrun or run.settings.device):
        group = list(same_device_runs)
        display = ProgressDisplay(len(runs), len(directories))
        train_group = partial(_train_runs, group, fresh, reuse, display)
        directories += processes.run_distributed(train_group, group[0].settings.device)
    return directories


def _train_runs(
    runs: Sequence[Run], fresh: bool, reuse: bool, display: ProgressDisplay
) -> list[Path]:
    """Train `runs` one after another in this process."""
    with attach_log_handlers(), translate_oom_error(), preserve_rng_state(), closing(display):
        return [_train_run(prepared, fresh, reuse, display) for prepared in prepare_runs(runs)]


@dataclass(frozen=True)
class _ResumePoint:
    """The directory, record and states from which a run starts or resumes."""

    directory: RunDirectory
    record: RunRecord
    state: State | None = None
    """The state after the last finished task, or that of the parent run."""
    snapshots: State | None = None
    is_finished: bool = False


def _train_run(prepared: PreparedRun, fresh: bool, reuse: bool, display: ProgressDisplay) -> Path:
    """Train the remaining tasks of one run, and return its directory."""
    run = prepared.run
    settings = prepared.run.settings
    display.run_number += 1
    with ExitStack() as exit_stack:
        resume_point = ranks.run_on_rank_zero(
            lambda: _load_resume_point(prepared, fresh, reuse, exit_stack)
        )
        directory = resume_point.directory
        record = resume_point.record
        if resume_point.is_finished:
            display.finish_run(record, f"Finished already: {directory.path} (--fresh trains anew).")
            return directory.path
        snapshots = SnapshotManager(
            partial(directory.save_snapshots, record), 60 * settings.checkpoint_minutes
        )
        learner = run.learner_class(run.args)
        context = LearnerContext.create(
            settings, learner.get_network().backbone, prepared.data, snapshots
        )
        learner.set_context(context)
        if resume_point.state:
            state = migrate_to_format_4(resume_point.state, learner)
            learner.load_checkpoint(record.completed_task_sizes, state, pad=not record.tasks)
            del state
        snapshots.begin_task(
            resume_point.snapshots and migrate_snapshots(resume_point.snapshots, learner)
        )
        del resume_point
        log_hardware(_describe_hardware(context), settings, context.device)
        if remaining_seconds := estimate_remaining_seconds(learner):
            log.info("This run will take at least %s.", format_duration(remaining_seconds))
        tensorboard = None
        if settings.tensorboard and ranks.get_rank() == 0:
            tensorboard = TensorBoardLogger(directory.path / "tensorboard", context, record)
            exit_stack.enter_context(closing(tensorboard))
        completed_count = len(record.tasks)
        task_count = len(record.task_sizes)
        last_save_time = time.monotonic()
        with snapshots.signals.defer():
            for task_index in range(completed_count, task_count):
                display.show_task(record, remaining_seconds)
                remaining_seconds = _train_task(learner, prepared.data, record)
                if tensorboard:
                    tensorboard.log_task()
                if _is_save_due(settings, last_save_time) or task_index == task_count - 1:
                    ranks.run_on_rank_zero(
                        lambda: directory.save_checkpoint(record, learner.create_checkpoint())
                    )
                    last_save_time = time.monotonic()
                snapshots.begin_task()
        ranks.run_on_rank_zero(lambda: _write_results(learner, record, directory))
        display.finish_run(record, f"Results: {directory.results_file}")
    return directory.path


def _is_save_due(settings: LearnerSettings, last_save_time: float) -> bool:
    """Return whether to save a checkpoint. On a stream, rank 0's clock decides for all ranks."""
    if not settings.online:
        return True
    elapsed_seconds = ranks.all_gather_object(time.monotonic() - last_save_time)[0]
    return elapsed_seconds > ONLINE_SAVE_INTERVAL_SECONDS


def _load_resume_point(
    prepared: PreparedRun, fresh: bool, reuse: bool, exit_stack: ExitStack
) -> _ResumePoint:
    """Choose and lock the run's directory, start its log files, and read its stored states."""
    run = prepared.run
    record = prepared.record
    directory = prepared.choose_directory(fresh, reuse)
    if directory.results_file.exists():
        directory.record_reuse(record)
        return _ResumePoint(directory, record, is_finished=True)
    exit_stack.enter_context(directory.lock())
    exit_stack.enter_context(attach_log_handlers(run.log_file, directory.path / "train.log"))
    log_config(record)
    log_classes(record, prepared.data.images.notes)
    if directory.checkpoint_file.exists():
        directory.record_reuse(record)
        current_fields = record.model_dump(include={"config", "format_version", "class_images"})
        record = directory.read_record().model_copy(update=current_fields)
        completed_count = len(record.tasks)
        task_count = len(record.task_sizes)
        log.info("Continuing %s after %d of %d tasks.", directory.path, completed_count, task_count)
    state = directory.read_checkpoint(record) if record.tasks else None
    if run.parent and not state:
        log.info("Extending %s.", run.parent.directory)
        state = run.parent.read_checkpoint()
    return _ResumePoint(directory, record, state, directory.read_snapshots(record))


def _train_task(learner: BaseLearner, data: DataManager, record: RunRecord) -> float:
    """Train, evaluate and record the next task. Return the estimated seconds for the rest."""
    context = learner.get_context()
    network = learner.get_network()
    detail.info("All params: %d", count_parameters(network))
    detail.info("Trainable params: %d", count_parameters(network, trainable=True))
    start_time = get_synchronized_time(context.device) - context.snapshots.resumed_seconds
    costs.reset_peak_memory(context.device)
    with count_flops() as flop_counter:
        learner.incremental_train(data)
    train_end_time = get_synchronized_time(context.device)
    cnn, nme = learner.eval_task()
    test_end_time = get_synchronized_time(context.device)
    learner.after_task()
    record.class_accuracy = cnn["per_class"]
    record.tasks.append(
        TaskRecord(
            cnn=Scores.model_validate(cnn),
            nme=Scores.model_validate(nme) if nme else None,
            others={
                name: accuracy["top1"]
                for name, accuracy in context.accuracies.items()
                if name not in (MAIN_SCORE, NME_SCORE)
            },
            train_seconds=train_end_time - start_time,
            images_trained=context.trained_sample_count,
            test_seconds=test_end_time - train_end_time,
            test_ms_per_image=context.evaluator.ms_per_image,
            device=_describe_hardware(context),
            train_flops=sum(ranks.all_gather_object(flop_counter.flops)),
            peak_memory_bytes=costs.get_peak_memory_bytes(context.device),
        )
    )
    log_task(record, cnn, nme)
    task_index = learner.count_started_tasks() - 1
    sample_count, *later_sample_counts = map(len, data.partition.train[task_index:])
    return (test_end_time - start_time) * sum(later_sample_counts) / sample_count


def _write_results(learner: BaseLearner, record: RunRecord, directory: RunDirectory) -> None:
    """Write the figures and then results.json, whose presence marks the run as finished."""
    if learner.settings.print_forget and not (record.online or record.scenario.caveat):
        log_forgetting("CNN", [task.cnn for task in record.tasks])
        if nme := [task.nme for task in record.tasks if task.nme]:
            log_forgetting("NME", nme)
    results = Results.from_record(
        record,
        trainable_parameters=learner.count_trained_parameters(),
        backbone_parameters=count_parameters(learner.get_network().backbone),
        kept_bytes=costs.count_state_bytes(learner),
        test_flops_per_image=costs.count_inference_flops(learner),
    )
    save_accuracy_plot(results, directory.path / "accuracy.png")
    save_token_maps(learner, record, directory.path)
    write_json(directory.results_file, results.model_dump())
    detail.info("Results: %s", directory.results_file)


def _describe_hardware(context: LearnerContext) -> str:
    """Return the process count, the device name and whether the network is compiled, as text."""
    count_prefix = f"{ranks.get_world_size()} x " if ranks.get_world_size() > 1 else ""
    suffix = ", compiled" if context.is_compiled else ""
    return count_prefix + get_device_name(context.device) + suffix

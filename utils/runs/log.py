"""Writes the console output and the log files, with PILOT's format and log lines."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import fmean

import torch
from tqdm import tqdm

from utils.engine.settings import LearnerSettings
from utils.engine.training.metrics import Accuracy, compute_forgetting
from utils.runs.records import RunRecord, Scores
from utils.system.files import escape_surrogates
from utils.system.progress import console_enabled

log = logging.getLogger("iprompt")
detail = logging.getLogger("iprompt.detail")
"""Its messages go to the log files and not to the console."""


class _EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return escape_surrogates(super().format(record))


class _ConsoleHandler(logging.Handler):
    """Writes to stdout, and omits repetitions of this module's messages, such as the hardware."""

    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self._emitted_messages: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = escape_surrogates(record.getMessage())
        is_repeated = record.pathname == __file__ and message in self._emitted_messages
        if record.name != detail.name and not is_repeated and console_enabled.get():
            self._emitted_messages.add(message)
            tqdm.write(message, file=sys.stdout)  # above the progress bars
            sys.stdout.flush()


class _FileHandler(logging.FileHandler):
    """Ignores `OSError`, such as a full disk. The next checkpoint write reports it once."""

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exc_info()[1], OSError):
            super().handleError(record)

    def close(self) -> None:
        with suppress(OSError):
            super().close()


@contextmanager
def attach_log_handlers(*files: Path) -> Iterator[None]:
    """Append the log to `files` in this context. Without `files`, write it to the console."""
    handlers: list[logging.Handler] = [_FileHandler(file, encoding="utf-8") for file in files]
    handlers = handlers or [_ConsoleHandler()]
    previous_level = log.level
    previous_propagate = log.propagate
    log.setLevel(logging.DEBUG)
    log.propagate = False  # a caller's own handlers would repeat every line
    for handler in handlers:
        handler.setFormatter(_EscapingFormatter("%(asctime)s [%(filename)s] => %(message)s"))
        log.addHandler(handler)
    try:
        yield
    finally:
        log.setLevel(previous_level)
        log.propagate = previous_propagate
        for handler in handlers:
            log.removeHandler(handler)
            handler.close()


def log_config(record: RunRecord) -> None:
    """Log the config, the image counts and the split."""
    for key, value in record.config.items():
        log.debug("%s: %s", key, value)
    log.info(
        "%d training and %d test images; split: %s",
        record.train_images,
        record.test_images,
        record.split,
    )


def log_classes(record: RunRecord, notes: Sequence[str]) -> None:
    """Log each class's image counts, on the console for `dataset=folder`, and then `notes`."""
    pairs = sorted(zip(record.class_names, record.class_images, strict=True))
    descriptions = [
        f"{name!r} {train_count}+{test_count}"
        for name, (train_count, test_count) in pairs
        if train_count
    ]
    level = logging.INFO if record.config["dataset"] == "folder" else logging.DEBUG
    log.log(
        level,
        "%d classes, with training+test images: %s",
        len(descriptions),
        ", ".join(descriptions),
    )
    for note in notes:
        log.warning("%s", note)


def log_hardware(hardware: str, settings: LearnerSettings, device: torch.device) -> None:
    """Log the precision, the device, and any fallback to the CPU."""
    compile_note = "" if hardware.endswith("compiled") else ", not compiled"
    is_cpu_fallback = device.type == "cpu" and settings.device == ["auto"]
    note = " torch finds no GPU." if is_cpu_fallback else ""
    log.info("Running in %s on %s%s.%s", settings.precision, hardware, compile_note, note)


def log_task(record: RunRecord, cnn: Accuracy, nme: Accuracy | None) -> None:
    """Log the accuracies after the latest task."""
    if caveat := record.scenario.caveat:
        log.info(caveat)
    if names := record.scenario.task_names:
        detail.info("Domains: %s", dict(zip(names, cnn["per_task"], strict=False)))
    for name, top1 in record.tasks[-1].others.items():
        detail.info("%s top1: %s", name, top1)
    if nme:
        _log_scores("NME", nme, [task.nme for task in record.tasks if task.nme])
    else:
        detail.info("No NME accuracy.")
    _log_scores("CNN", cnn, [task.cnn for task in record.tasks])


def _log_scores(score_name: str, latest: Accuracy, history: Sequence[Scores]) -> None:
    """Log the curves of `score_name`: PILOT's "CNN" (classifier) or "NME" (nearest mean)."""
    detail.info("%s: %s", score_name, latest["grouped"])
    detail.info("%s top1 curve: %s", score_name, [scores.top1 for scores in history])
    detail.info("%s top5 curve: %s", score_name, [scores.top5 for scores in history])
    average = round(fmean(scores.top1 for scores in history), 4)
    detail.info("Average Accuracy (%s): %s", score_name, average)


def log_forgetting(score_name: str, history: Sequence[Scores]) -> None:
    """Log the accuracy matrix of `history` and its forgetting."""
    matrix = [scores.per_task for scores in history]
    detail.info("Accuracy Matrix (%s): %s", score_name, matrix)
    detail.info("Forgetting (%s): %s", score_name, round(compute_forgetting(matrix), 4))

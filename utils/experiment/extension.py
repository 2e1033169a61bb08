"""Plans a run that resumes a finished one and learns a directory of classes as one task."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from utils import factory
from utils.data.folders import read_layout
from utils.data.image_set import match_names
from utils.engine.settings import VARIATION_KEYS, LearnerSettings, RuntimeSettings, TrainSettings
from utils.experiment.plan import Run, validate_runtime
from utils.runs.directory import RunDirectory
from utils.runs.stored import OVERRIDABLE_KEYS, StoredRun
from utils.system.errors import UserError, format_truncated_list

SCHEDULE_KEYS = TrainSettings.model_fields.keys() - LearnerSettings.model_fields.keys()
LATER_TASK_KEYS = {"epochs", "lrate", "milestones", "lrate_decay", "later_epochs", "later_lr"}
EXTENSION_OVERRIDABLE_KEYS = {
    "seed",
    "test_fraction",
    "flip",
    "balance",
    "min_epochs",
    *OVERRIDABLE_KEYS,
    *SCHEDULE_KEYS,
    *LATER_TASK_KEYS,
    *RuntimeSettings.model_fields,
}


def plan_extension(parent: StoredRun, directory: Path, overrides: Mapping[str, Any]) -> Run:
    """Return the run that extends `parent` with the classes in `directory`, or raise."""
    record = parent.record
    settings = parent.create_settings(overrides, EXTENSION_OVERRIDABLE_KEYS)
    learner_class = factory.learner_class(settings.model_name)
    if settings.online or not learner_class.extendable:
        reason = (
            "it was trained on a stream"
            if settings.online
            else f"{settings.method_name} does not support that"
        )
        raise UserError(f"this run cannot take new classes without its old images: {reason}")
    if len(record.tasks) < len(record.task_sizes):
        raise UserError(f"{parent.directory} is not finished; finish it, then extend it")
    if Path(settings.output_dir).expanduser().resolve().is_relative_to(parent.directory.resolve()):
        raise UserError('"output_dir" lies inside the run that is extended; choose another')
    parent.check_weights(settings)

    class_names = read_layout(directory).class_names
    known_names = list(match_names(class_names, parent.class_names))
    if known_names and not learner_class.takes_known_classes:
        raise UserError(
            f"the run already knows {format_truncated_list(known_names)}, and "
            f"{settings.method_name} takes new classes only; move those out of {directory}, "
            "or use an iprompt_plus run"
        )
    task_sizes = [*record.completed_task_sizes, len(class_names) - len(known_names)]
    split_overrides = {
        "val_fraction": 0.0,
        "shuffle": False,
        "task_sizes": None,
        "random_tasks": None,
    }
    parent_only_keys = {*VARIATION_KEYS, "domains"}
    values = settings.model_dump(exclude=parent_only_keys) | settings.grown() | split_overrides
    values |= {
        "dataset": "folder",
        "data_root": str(directory),
        "crop_pct": settings.resolved_crop_pct,
        "nb_classes": sum(task_sizes),
        "nb_tasks": len(task_sizes),
        "precision": settings.resolve_precision(),
    }
    settings = type(settings).parse(values | {"compile": overrides.get("compile", "auto")})
    validate_runtime(settings)
    try:
        learner_class.validate_scenario(settings, task_sizes)
    except UserError:
        raise UserError(
            f"{directory} has one class, but {settings.method_name} learns by telling new classes "
            "apart; add a second, or use an iprompt_plus run"
        ) from None
    parent.read_checkpoint()  # raises if the file is missing or damaged
    checkpoint_bytes = RunDirectory(parent.directory).get_checkpoint_state_file(record).read_bytes()
    protocol = {key: value for key, value in record.protocol.items() if key not in parent_only_keys}
    protocol |= split_overrides | {"task_sizes": task_sizes}
    protocol |= {
        "dataset": f"folder {directory.resolve().name}",
        "test_fraction": settings.test_fraction,
        "flip": settings.resolved_flip,
        "balance": settings.resolved_balance,
        "extends": hashlib.sha256(checkpoint_bytes).hexdigest()[:16],
    }
    return Run(settings, task_sizes, protocol, parent)

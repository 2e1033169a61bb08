"""Loads a stored run, without executing code from its directory or writing to it."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from utils import factory
from utils.engine.checkpoint.rng_state import preserve_rng_state
from utils.engine.checkpoint.serialization import State
from utils.engine.checkpoint.state import includes_backbone
from utils.engine.device import translate_oom_error
from utils.engine.learner import BaseLearner
from utils.engine.settings import LearnerSettings, RuntimeSettings
from utils.runs.directory import RunDirectory
from utils.runs.dry_build import build_meta_network
from utils.runs.migrations.format_4 import migrate_to_format_4
from utils.runs.records import RESULTS_FILE_NAME, Results, RunRecord
from utils.runs.weights_tag import FILE_TAG_PREFIX, compute_file_tag
from utils.system.code_fingerprint import is_method_file
from utils.system.errors import UserError, format_truncated_list
from utils.system.trusted_methods import is_trusted

log = logging.getLogger("iprompt")

OVERRIDABLE_KEYS = {
    "device",
    "num_workers",
    "batch_size",
    "precision",
    "backbone_weights",
    "model_name",
}
"""The keys that may differ from their training values without changing the model."""


@dataclass(frozen=True)
class StoredRun:
    directory: Path
    record: RunRecord = field(repr=False)

    @classmethod
    def find(cls, path: Path) -> Self:
        """Load the run at `path`: its directory, a file in it, or a parent of exactly one run."""
        root = path.expanduser().parent if path.expanduser().is_file() else path.expanduser()
        directory = RunDirectory(root)
        if not (directory.checkpoint_file.exists() or directory.results_file.exists()):
            run_paths = sorted(file.parent for file in root.rglob(directory.checkpoint_file.name))
            if len(run_paths) != 1:
                problem = (
                    f"holds {format_truncated_list([*map(str, run_paths)], 3)}; name one"
                    if run_paths
                    else "holds no run"
                )
                raise UserError(f"{path} {problem}")
            directory = RunDirectory(run_paths[0])
        return cls(directory.path, directory.read_record())

    @cached_property
    def results(self) -> Results:
        if not (self.directory / RESULTS_FILE_NAME).exists():
            raise UserError(f"{self.directory} is not finished, and so has no results")
        return Results.read(self.directory / RESULTS_FILE_NAME)

    @property
    def class_names(self) -> list[str]:
        """The names of the classes in the finished tasks."""
        return self.record.class_names[: sum(self.record.completed_task_sizes)]

    def read_checkpoint(self) -> State:
        """Return the state after the last finished task."""
        if not self.record.tasks:
            raise UserError(f"{self.directory} has not finished its first task")
        return RunDirectory(self.directory).read_checkpoint(self.record)

    def create_settings(
        self, overrides: Mapping[str, Any], overridable_keys: Collection[str] = OVERRIDABLE_KEYS
    ) -> LearnerSettings:
        """Return the run's settings with `overrides`, and with defaults for the runtime keys."""
        if rejected_keys := sorted(overrides.keys() - set(overridable_keys)):
            raise UserError(
                f'"{rejected_keys[0]}" cannot be set here; '
                f"these can: {', '.join(sorted(overridable_keys))}"
            )
        values = {
            key: value
            for key, value in self.record.config.items()
            if key not in RuntimeSettings.model_fields
        }
        # timm's default tags and image sizes change between releases, so both are pinned.
        weights = self.record.protocol["weights"]
        if FILE_TAG_PREFIX not in weights:
            values["backbone_type"] = weights.partition(",")[0]
        values["img_size"] = self.record.protocol["img_size"]
        name = factory.resolve_model_name(
            overrides.get("model_name") or self._get_trusted_model_name()
        )
        values |= {"compile": False, **overrides, "model_name": name}
        learner_class = factory.learner_class(name)
        settings = learner_class.get_settings_class().parse(values)
        build_meta_network(learner_class, settings)
        return settings

    def check_weights(self, settings: LearnerSettings) -> None:
        """Raise unless `settings` names the run's weights file. Checkpoints omit a frozen ViT."""
        recorded_tag = self.record.protocol["weights"]
        file = settings.backbone_weights
        if FILE_TAG_PREFIX in recorded_tag and not (
            file and recorded_tag.endswith(compute_file_tag(file))
        ):
            raise UserError(
                f'the run trained on {recorded_tag}; name that file in "backbone_weights"'
            )

    @translate_oom_error()
    @preserve_rng_state()
    def load_learner(self, overrides: Mapping[str, Any]) -> BaseLearner:
        """Create the run's learner with `overrides`, and load its checkpoint."""
        settings = self.create_settings(overrides)
        state = self.read_checkpoint()
        if len(settings.device) > 1:
            raise UserError('this command uses one device, but "device" lists several')
        if includes_backbone(state):
            settings = settings.model_copy(update={"pretrained": False, "backbone_weights": None})
        else:
            self.check_weights(settings)
        completed_count = len(self.record.tasks)
        task_count = len(self.record.task_sizes)
        if completed_count < task_count:
            log.warning(
                "This run has finished only %d of its %d tasks.", completed_count, task_count
            )
        learner = factory.get_model(settings.model_name, settings.model_dump())
        learner.load_checkpoint(
            self.record.completed_task_sizes, migrate_to_format_4(state, learner)
        )
        return learner

    def _get_trusted_model_name(self) -> object:
        """Return the stored `model_name`. Raise if it is a file that the user has not trusted."""
        name = self.record.config.get("model_name")
        if isinstance(name, str) and is_method_file(name):
            file = Path(name)
            if not (file.is_file() and is_trusted(file)):
                raise UserError(
                    f"the run's method is the file {file.name}; if you trust that code, "
                    "name it with --set model_name=PATH"
                )
        return name

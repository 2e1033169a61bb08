"""Turns a config into validated runs, one per seed, before any download or training."""

import hashlib
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from backbone.timm_models import validate_new_backbone
from utils import factory
from utils.data import sources
from utils.data.catalogue import create_scenario
from utils.engine.device import validate_training_device
from utils.engine.learner import BaseLearner
from utils.engine.loader.transforms import Transform
from utils.engine.settings import LearnerSettings, ProtocolSettings, RuntimeSettings
from utils.experiment import processes
from utils.experiment.config import Config
from utils.runs.dry_build import build_meta_network
from utils.runs.stored import StoredRun
from utils.runs.weights_tag import format_weights_tag
from utils.system import limits
from utils.system.code_fingerprint import compute_file_digests
from utils.system.errors import UserError
from utils.system.extras import require_packages
from utils.system.files import escape_surrogates

DERIVED_KEYS = {"nb_classes", "nb_tasks", "config"}


@dataclass(frozen=True)
class Run:
    settings: LearnerSettings
    task_sizes: list[int]
    protocol: dict[str, Any]
    """The resolved values that must be equal for all runs of a comparison."""
    parent: StoredRun | None = None
    """The finished run that this one extends."""
    learner_class: type[BaseLearner] = field(init=False)
    code_files: dict[str, str] = field(init=False)
    """The file digests at import time, because the files may be edited during training."""

    def __post_init__(self) -> None:
        name = self.settings.model_name
        vars(self).update(
            learner_class=factory.learner_class(name), code_files=compute_file_digests(name)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the class, so that another process imports and digests the code itself."""
        return _unpickle_run, (self.args, self.task_sizes, self.protocol, self.parent)

    @property
    def earlier_tasks(self) -> list[int]:
        return self.parent.record.completed_task_sizes if self.parent else []

    @property
    def args(self) -> dict[str, Any]:
        """The explicitly set keys, as passed to the learner's constructor."""
        return self.settings.model_dump(exclude_unset=True)

    @property
    def method(self) -> dict[str, Any]:
        """The settings that are specific to the learner."""
        common_keys = {*ProtocolSettings.model_fields, *RuntimeSettings.model_fields, *DERIVED_KEYS}
        name = Path(self.settings.model_name).name
        return self.settings.model_dump(exclude=common_keys) | {"model_name": name}

    @property
    def log_file(self) -> Path:
        """The path of the log file, in PILOT's directory layout."""
        settings = self.settings
        scenario_parts = create_scenario(settings, self.earlier_tasks).log_path_parts
        file_name = f"{settings.prefix}_{settings.seed}_{settings.backbone_type}.log"
        parts = [settings.method_name, settings.dataset, *scenario_parts, file_name]
        safe_parts = (re.sub(r'[\\/:*?"<>|\0]', "_", str(part)) for part in parts)
        return Path(settings.output_dir).expanduser().joinpath(*safe_parts)

    @property
    def identity(self) -> str:
        """A digest of every setting that affects results."""
        settings = json.dumps([self.protocol, self.method, self.settings.seed], sort_keys=True)
        return hashlib.sha256(settings.encode()).hexdigest()[:8]


def plan_runs(config: Config) -> list[Run]:
    """Return one run per seed. Raise for every error that is detectable without data or weights."""
    name = factory.resolve_model_name(config.merge_layers().get("model_name"))
    learner_class = factory.learner_class(name)
    settings_class = learner_class.get_settings_class()
    values = config.merge_layers(list(settings_class.model_fields)) | {"model_name": name}
    if derived_keys := DERIVED_KEYS & values.keys():
        raise UserError(f'"{min(derived_keys)}" is filled in by the trainer; remove the key')
    seeds = values.get("seed", settings_class.model_fields["seed"].default)
    seeds = seeds if isinstance(seeds, list) else [seeds]
    limits.check_limit(len(seeds), limits.MAX_SEEDS, '"seed" lists {} seeds')
    seed_settings = [settings_class.parse(values | {"seed": seed}) for seed in seeds]
    if not seeds or len(set(seeds)) < len(seeds):
        raise UserError(f'"seed" should list one or more different seeds, got {seeds}')

    validate_runtime(seed_settings[0])
    validate_new_backbone(seed_settings[0])
    class_count, _ = sources.locate_dataset(seed_settings[0])
    task_sizes = [
        create_scenario(settings).get_task_sizes(class_count) for settings in seed_settings
    ]
    learner_class.validate_scenario(seed_settings[0], task_sizes[0])
    resolved = {
        "nb_classes": class_count,
        "nb_tasks": len(task_sizes[0]),
        "precision": seed_settings[0].resolve_precision(),
    }
    seed_settings = [settings.model_copy(update=resolved) for settings in seed_settings]
    network = build_meta_network(learner_class, seed_settings[0])
    protocol = _create_protocol(seed_settings[0], network.backbone)
    return [Run(*pair, protocol) for pair in zip(seed_settings, task_sizes, strict=True)]


def _unpickle_run(args: dict[str, Any], *other_fields: Any) -> Run:
    settings_class = factory.learner_class(args["model_name"]).get_settings_class()
    return Run(settings_class.parse(args), *other_fields)


def validate_runtime(settings: LearnerSettings) -> None:
    """Raise if this host cannot train with the device, batch size or TensorBoard of `settings`."""
    validate_training_device(settings.device)
    process_count = max(processes.get_torchrun_world_size(), len(settings.device))
    if settings.batch_size < process_count:
        raise UserError(
            f'"batch_size" is shared by {process_count} processes, so it should be at least that'
        )
    if settings.tensorboard:
        require_packages('"tensorboard"', "tensorboard")
        for key in ("output_dir", "prefix"):
            if escape_surrogates(name := getattr(settings, key)) != name:
                raise UserError(f'TensorBoard writes only to UTF-8 paths; choose another "{key}"')


def _create_protocol(settings: LearnerSettings, vit: Any) -> dict[str, Any]:
    """Return the value of `Run.protocol`."""
    is_user_data = settings.dataset == "folder"
    dataset = settings.dataset
    if is_user_data:
        dataset = f"folder {Path(settings.data_root).expanduser().resolve().name}"
    # A file's checksum, unlike a tag, does not determine the input normalization.
    normalization = (
        {"mean_std": [*vit.mean, *vit.std]}
        if settings.pretrained and settings.backbone_weights
        else {}
    )
    return {
        **normalization,
        "dataset": dataset,
        "test_fraction": settings.test_fraction if is_user_data else None,
        "val_fraction": settings.val_fraction,
        **create_scenario(settings).get_protocol_fields(settings.nb_classes, settings.batch_size),
        "weights": format_weights_tag(settings, vit.name),
        "img_size": vit.img_size,
        "normalize": settings.normalize,
        "transforms": settings.transforms,
        "flip": settings.resolved_flip,
        "balance": settings.resolved_balance,
        "crop_pct": round(vit.img_size / Transform.from_settings(settings, vit).short_side, 3),
    }

"""Loads a study: the product of methods and scenarios, or a list of named runs."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel, ValidationError

from utils.experiment.config import (
    BUILTIN_CONFIG_DIRECTORY,
    Config,
    find_config_file,
    load_config,
    to_json_values,
)
from utils.experiment.experiment import Experiment
from utils.system.errors import UserError
from utils.system.files import read_json


class _MethodEntry(BaseModel, extra="forbid"):
    config: str
    set: dict[str, Any] = {}


class _ScenarioEntry(BaseModel, extra="forbid"):
    suffix: str = ""
    """Appended to each config's name, as in iprompt_inr."""
    presets: list[str] = []
    set: dict[str, Any] = {}


class _RunEntry(_MethodEntry):
    name: str
    presets: list[str] = []


class _StudyFile(BaseModel, extra="forbid"):
    title: str
    presets: list[str] = []
    methods: list[_MethodEntry] = []
    scenarios: list[_ScenarioEntry] = []
    runs: list[_RunEntry] = []


def load_study(
    name: str, presets: str | Sequence[Any], overrides: Mapping[str, Any], only: Sequence[str] = ()
) -> Experiment:
    """Load the study `name`. If `only` is given, keep only those data sets or named runs."""
    path = find_config_file(name, BUILTIN_CONFIG_DIRECTORY / "studies", "study")
    try:
        study = _StudyFile.model_validate(read_json(path))
    except ValidationError as error:
        first_error = error.errors()[0]
        raise UserError(
            f'{path}: "{".".join(map(str, first_error["loc"]))}": {first_error["msg"]}'
        ) from None
    if bool(study.methods) != bool(study.scenarios) or not (study.methods or study.runs):
        raise UserError(f'{path} should have "methods" and "scenarios", or "runs"')

    user_presets = [presets] if isinstance(presets, str) else presets

    def create_config(config: str, run_presets: Sequence[str], *layers: dict[str, Any]) -> Config:
        base = load_config(config, [*study.presets, *run_presets, *user_presets])
        return base.with_overrides(*layers, to_json_values(overrides))

    # Each comparison is paired with the names by which `only` selects it.
    comparisons = []
    for run in study.runs:
        config = create_config(run.config, run.presets, run.set)
        dataset = str(config.merge_layers().get("dataset"))
        comparisons.append(([run.name, dataset], [(run.name, config)]))
    for scenario in study.scenarios:
        configs = [(method.config + scenario.suffix, method.set) for method in study.methods]
        first_config = load_config(configs[0][0], [*study.presets, *scenario.presets])
        dataset = str(first_config.merge_layers().get("dataset"))
        comparison = [
            (config_name, create_config(config_name, scenario.presets, scenario.set, keys))
            for config_name, keys in configs
        ]
        comparisons.append(([dataset], comparison))
    known_names = dict.fromkeys(key for keys, _ in comparisons for key in keys)
    if unknown_names := [key for key in only if key not in known_names]:
        raise UserError(
            f'--only: {name} has no "{unknown_names[0]}"; choose from {", ".join(known_names)}'
        )
    return Experiment(
        study.title, [configs for keys, configs in comparisons if not only or {*keys} & {*only}]
    )

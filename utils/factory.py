"""Imports a method by its file name in models/, or by its path."""

import importlib
import sys
from collections.abc import Mapping
from functools import cache
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import CodeType
from typing import Any

from utils.engine.learner import BaseLearner
from utils.system.code_fingerprint import (
    combine_digests,
    compute_file_digests,
    find_method_files,
    is_method_file,
)
from utils.system.errors import UserError, format_suggestion
from utils.system.files import METHODS, PACKAGE, list_builtin_names
from utils.system.trusted_methods import mark_trusted


def list_learner_names() -> list[str]:
    return list_builtin_names(METHODS)


def resolve_model_name(name: object) -> str:
    """Return the name of a built-in learner, or the absolute path of a method file."""
    if isinstance(name, str) and is_method_file(name):
        file = Path(name).expanduser().resolve()
        if not file.is_file():
            raise UserError(f'"model_name": there is no file {file}')
        return str(file)
    known_names = list_learner_names()
    if name not in known_names:
        problem = (
            "is missing"
            if name is None
            else f'has no learner "{name}"{format_suggestion(str(name), known_names)}'
        )
        raise UserError(
            f'"model_name" {problem}; choose from {", ".join(known_names)}, or a .py file'
        )
    return str(name)


def learner_class(name: object) -> type[BaseLearner]:
    """Return the `Learner` of a built-in method or of a file. An edited file is imported again."""
    name = resolve_model_name(name)
    if not is_method_file(name):
        return importlib.import_module(f"{PACKAGE}models.{name}").Learner
    mark_trusted(Path(name))
    return _import_learner_file(Path(name), combine_digests(compute_file_digests(name)))


def get_model(model_name: str, args: Mapping[str, Any]) -> BaseLearner:
    """Return a new learner of `model_name`, as in PILOT's interface."""
    return learner_class(model_name)(args)


class _UncachedLoader(SourceFileLoader):
    """Always compiles the source. A .pyc file misses a same-size edit within the same second."""

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


@cache
def _import_learner_file(file: Path, fingerprint: str) -> type[BaseLearner]:
    """Import `file` and its local imports once per `fingerprint`, and return its `Learner`."""
    method_files = set(map(str, find_method_files(file)))
    for name, imported in list(sys.modules.items()):
        if name != "__main__" and getattr(imported, "__dict__", {}).get("__file__") in method_files:
            del sys.modules[name]
    loader = _UncachedLoader(f"{file.stem}_{fingerprint}", str(file))
    spec = spec_from_file_location(loader.name, file, loader=loader)
    assert spec is not None
    module = module_from_spec(spec)
    sys.modules[spec.name] = module
    directory = str(file.parent)
    sys.path.append(directory)
    try:
        loader.exec_module(module)
    finally:
        # The caller may have the same directory earlier in `sys.path`, and that entry stays.
        del sys.path[max(index for index, path in enumerate(sys.path) if path == directory)]
    learner = getattr(module, "Learner", None)
    if not (isinstance(learner, type) and issubclass(learner, BaseLearner)):
        raise UserError(f"{file} should define a class Learner on one of iprompt's learners")
    return learner

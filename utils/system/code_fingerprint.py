"""Finds the source files that a learner's results depend on, and digests their code."""

import ast
import hashlib
import re
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

from utils.system.files import PACKAGE, ROOT

TRAINER_MODULES = ("trainer", "utils.data_manager")
"""Part of every fingerprint, without their imports."""
SCENARIO_MODULE = "utils.data.catalogue"
"""Part of every fingerprint, with its imports."""
TOP_LEVEL_PACKAGES = {"backbone", "models", "utils"}
PUBLIC_API_FILE = ROOT / ("__init__.py" if PACKAGE else "iprompt.py")


def is_method_file(model_name: str) -> bool:
    """Return whether `model_name` is the path of a method outside models/."""
    return model_name.endswith(".py")


def read_source(file: Path) -> bytes:
    """Return the source of `file` without the "iprompt." prefix that the wheel adds to imports."""
    return re.sub(rb"(?m)^(\s*from )iprompt\.", rb"\1", file.read_bytes())


def list_imports(file: Path) -> list[str]:
    """Return every dotted name that `file` imports: both modules and their members."""
    names: list[str] = []
    for node in ast.walk(_parse_file(file)):
        if isinstance(node, ast.Import):
            names += [alias.name.removeprefix("iprompt.") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            is_relative = node.level and file.is_relative_to(ROOT)
            package = list(file.relative_to(ROOT).parts[: -node.level]) if is_relative else []
            base = ".".join(package + ([node.module] if node.module else []))
            names += [base, *(f"{base}.{alias.name}" for alias in node.names)]
    return names


@cache
def get_public_modules() -> dict[str, str]:
    """Return the defining module of each name that `iprompt` imports lazily."""
    block = next(node for node in _parse_file(PUBLIC_API_FILE).body if isinstance(node, ast.If))
    imports = (node for node in block.body if isinstance(node, ast.ImportFrom))
    return {alias.name: str(node.module) for node in imports for alias in node.names}


def find_module_files(module: str) -> list[Path]:
    """Return the file of `module` and the project's files that it imports transitively."""
    return _find_import_closure([module], ROOT)


def find_method_files(method_file: Path) -> list[Path]:
    """Return `method_file` and the files in or below its directory that it imports transitively."""
    names = [
        name
        for name in list_imports(method_file)
        if name != "iprompt" and (PACKAGE or name.partition(".")[0] not in TOP_LEVEL_PACKAGES)
    ]
    return sorted({method_file, *_find_import_closure(names, method_file.parent)})


def compute_file_digests(model_name: str) -> dict[str, str]:
    """Return a digest for each source file of method `model_name`, by relative path.

    The digests ignore comments, formatting, docstrings, log calls and the text of errors.
    """
    modules = [f"models.{model_name}"]
    external_digests = {}
    if is_method_file(model_name):
        directory = Path(model_name).parent
        files = find_method_files(Path(model_name))
        modules = [module for file in files for module in _list_project_modules(file)]
        for file in files:
            external_digests[f"./{file.relative_to(directory).as_posix()}"] = _digest_file(file)
    project_files = {*_find_import_closure([*modules, SCENARIO_MODULE], ROOT)}
    project_files |= {_get_module_file(module, ROOT) for module in TRAINER_MODULES}
    digests = {
        file.relative_to(ROOT).as_posix(): _digest_project_file(file)
        for file in sorted(project_files)
    }
    return digests | external_digests


def combine_digests(file_digests: Mapping[str, str]) -> str:
    """Return one fingerprint of the result of `compute_file_digests`."""
    return hashlib.sha256(repr(sorted(file_digests.items())).encode()).hexdigest()[:16]


def _list_project_modules(file: Path) -> list[str]:
    """Return the modules that `file` imports, or uses as `iprompt.X` or `learner_class("x")`."""
    code = _normalize_source(file)
    public_modules = get_public_modules()
    modules = list_imports(file)
    modules += [public_modules[word] for word in re.findall(r"\w+", code) if word in public_modules]
    modules += [f"models.{name}" for name in re.findall(r"learner_class\('(\w+)'", code)]
    return [name for name in modules if name.startswith(("backbone.", "models.", "utils.engine."))]


def _find_import_closure(modules: Iterable[str], root: Path) -> list[Path]:
    files: set[Path] = set()
    pending = list(modules)
    while pending:
        file = _get_module_file(pending.pop(), root)
        if file not in files and file.is_file():
            files.add(file)
            pending += _list_project_imports(file) if root == ROOT else list_imports(file)
    return sorted(files)


def _get_module_file(module: str, root: Path) -> Path:
    path = root.joinpath(*module.split("."))
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


def _parse_file(file: Path) -> ast.Module:
    return ast.parse(read_source(file), str(file))


def _normalize_source(file: Path) -> str:
    return ast.unparse(_AstNormalizer().visit(_parse_file(file)))


def _digest_file(file: Path) -> str:
    return hashlib.sha256(_normalize_source(file).encode()).hexdigest()[:16]


# The project's modules are imported once, so an edit does not affect a running process.
_digest_project_file = cache(_digest_file)
_list_project_imports = cache(list_imports)


class _AstNormalizer(ast.NodeTransformer):
    """Removes docstrings, log calls and the arguments of raised exceptions."""

    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        is_log_call = re.match(
            r"(log|logger|logging|detail)\.(debug|info|warning|error)\(", ast.unparse(node)
        )
        return None if is_log_call or isinstance(node.value, ast.Constant) else node

    def visit_Raise(self, node: ast.Raise) -> ast.Raise:
        if isinstance(node.exc, ast.Call):
            node.exc = node.exc.func
        return node

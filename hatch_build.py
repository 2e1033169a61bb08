"""Builds the wheel as one package, `iprompt`, which cannot conflict with a user's `utils`."""

import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCE_PATHS = (
    "iprompt.py",
    "main.py",
    "trainer.py",
    "models",
    "backbone",
    "utils",
    "exps",
    "results",
)
PROJECT_IMPORT_PATTERN = re.compile(
    rb"(?m)^(\s*from )(?=(?:main|trainer|models|backbone|utils)\b[\w.]* import )"
)


class SinglePackageBuildHook(BuildHookInterface[Any]):
    """Copies the sources to a staging directory, and prefixes their project imports."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            raise RuntimeError("iprompt has no editable install; work in the checkout instead")
        root = Path(self.root)
        self._staging_directory = Path(tempfile.mkdtemp())
        for file in (
            path for part in SOURCE_PATHS for path in (root / part, *(root / part).rglob("*"))
        ):
            if file.suffix in (".py", ".json", ".html"):
                content = file.read_bytes()
                relative_path = file.relative_to(root)
                target = self._staging_directory / (
                    "__init__.py" if relative_path == Path("iprompt.py") else relative_path
                )
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(PROJECT_IMPORT_PATTERN.sub(rb"\1iprompt.", content))
        (self._staging_directory / "py.typed").touch()
        build_data["force_include"][str(self._staging_directory)] = "iprompt"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        shutil.rmtree(self._staging_directory)

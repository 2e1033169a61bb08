"""Adds I-Prompt to a PILOT checkout."""

import json
import re
from pathlib import Path

from utils.experiment.config import BUILTIN_CONFIG_DIRECTORY, load_config
from utils.system.code_fingerprint import find_module_files, read_source
from utils.system.errors import UserError, format_truncated_list
from utils.system.files import ROOT, compute_sha256, read_json, write_atomically, write_json

MANIFEST_FILE = Path("utils/engine/installed.json")
"""The digests of the copied files, which distinguish an outdated file from an edited one."""
CONFIG_NAMES = ("iprompt", "iprompt_inr", "iprompt_ina", "iprompt_cub")
PILOT_REQUIRED_VALUES = {
    "device": ["0"],
    "memory_size": 0,
    "memory_per_class": 0,
    "fixed_memory": False,
}
# PILOT's own learners need timm 0.6, which cannot be imported under torch 2.16.
INSTALL_COMMAND = (
    'pip install "torch>=2.11,<2.16" "torchvision>=0.26" "pydantic>=2.14.4" "pillow>=13.1" '
    '"pillow-heif>=1.10" safetensors'
)


def install_plugin(checkout: Path) -> list[str]:
    """Copy I-Prompt into `checkout`, and return the lines to print. A conflict writes nothing."""
    factory_file = checkout / "utils" / "factory.py"
    if not factory_file.is_file() or not (checkout / "utils" / "inc_net.py").is_file():
        raise UserError(
            f"{checkout} is not a PILOT checkout: it lacks utils/factory.py or utils/inc_net.py"
        )
    patched_factory = _patch_factory(factory_file)
    installed_digests = (
        read_json(checkout / MANIFEST_FILE) if (checkout / MANIFEST_FILE).exists() else {}
    )
    source_files = {
        *find_module_files("models.iprompt"),
        *(ROOT / "utils" / "engine").rglob("*.py"),
    }
    source_files |= {ROOT / "utils" / "system" / "__init__.py"}
    contents = {
        file.relative_to(ROOT).as_posix(): read_source(file) for file in sorted(source_files)
    }
    existing = {
        name: (checkout / name).read_bytes() for name in contents if (checkout / name).exists()
    }
    conflicts = [
        name
        for name, existing_content in existing.items()
        if existing_content != contents[name]
        and compute_sha256(existing_content) != installed_digests.get(name)
    ]
    if conflicts:
        raise UserError(
            f"{checkout} has its own {format_truncated_list(conflicts)}; "
            "move that away and run this again"
        )

    writes = {name: content for name, content in contents.items() if existing.get(name) != content}
    configs = {f"exps/{name}.json": _create_pilot_config(name) for name in CONFIG_NAMES}
    writes |= {name: content for name, content in configs.items() if not (checkout / name).exists()}
    if patched_factory != factory_file.read_bytes():
        writes["utils/factory.py"] = patched_factory
    for name, content in writes.items():
        write_atomically(checkout / name, content)
    for name in installed_digests.keys() - contents.keys():  # an earlier release copied these
        path = checkout / name
        is_inside = path.resolve().is_relative_to(checkout.resolve())
        if (
            is_inside
            and path.is_file()
            and compute_sha256(path.read_bytes()) == installed_digests[name]
        ):
            path.unlink()
    write_json(
        checkout / MANIFEST_FILE,
        {name: compute_sha256(content) for name, content in contents.items()},
    )
    return [
        *([f"Wrote {name}" for name in writes] or ["I-Prompt is there already, and up to date."]),
        f"It needs Python 3.14, and: {INSTALL_COMMAND}",
        f"Then, in {checkout}: python main.py --config exps/iprompt_inr.json",
        'Without a GPU, change "device" in that file to [-1].',
    ]


def _patch_factory(factory_file: Path) -> bytes:
    """Return the source of `factory_file` with a branch for iprompt, in the same formatting."""
    source = factory_file.read_bytes()
    if b"models.iprompt " in source:
        return source
    branch = re.search(
        rb"^([ \t]+)elif name == .*?(\r?\n)([ \t]+)from models\.", source, re.MULTILINE
    )
    if not branch:
        raise UserError(
            f"{factory_file} is not laid out as PILOT's; add a branch with "
            '"from models.iprompt import Learner" to it and run this again'
        )
    new_branch = branch.expand(
        rb'\1elif name == "iprompt":\2\3from models.iprompt import Learner\2'
    )
    return source[: branch.start()] + new_branch + source[branch.start() :]


def _create_pilot_config(name: str) -> bytes:
    """Return config `name` with the paper preset, which is the protocol of PILOT's learners."""
    values = load_config(
        str(BUILTIN_CONFIG_DIRECTORY / f"{name}.json"),
        [str(BUILTIN_CONFIG_DIRECTORY / "presets" / "paper.json")],
    ).merge_layers()
    lines = [
        f"    {json.dumps(key)}: {json.dumps(value)}"
        for key, value in (values | PILOT_REQUIRED_VALUES).items()
    ]
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()

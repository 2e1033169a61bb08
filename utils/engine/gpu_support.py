"""Detects an NVIDIA GPU that the installed torch build cannot use, and names a build that can."""

import os
import re
import shutil
import subprocess

import torch

from utils.system.errors import UserError

LEGACY_TORCH = (
    "pip install --force-reinstall torch==2.11.0 torchvision==0.26.0 "
    "--index-url https://download.pytorch.org/whl/{}"
)
"""torch 2.11 is the only supported release with builds for both CUDA 12.6 and CUDA 12.8."""
CPU_OPTION = "To use the CPU, add --set device=cpu"


def validate_gpu_driver() -> None:
    """Raise `UserError` if `nvidia-smi` lists a visible GPU. Call it when torch finds none."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return
    query = ["nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"]
    output = subprocess.run(query, capture_output=True, text=True).stdout
    if match := re.match(r"(.+), (\d+\.\d), (\d+)\.", output):
        name, capability, driver_version = match.groups()
        raise UserError(
            f"torch {torch.__version__} cannot use the {name} with driver {driver_version}; "
            f"{suggest_torch_build(float(capability), int(driver_version))}. {CPU_OPTION}"
        )


def validate_gpu_architecture(index: int) -> None:
    """Raise `UserError` if GPU `index` is older than every architecture in the torch build."""
    architectures = [int(n) for n in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    major, minor = torch.cuda.get_device_capability(index)
    if 10 * major + minor < min(architectures, default=0):
        raise UserError(
            f"torch {torch.__version__} has no kernels for GPU {index} (compute capability "
            f"{major}.{minor}); {suggest_torch_build(major + minor / 10)}. {CPU_OPTION}"
        )


def suggest_torch_build(capability: float, driver_version: int = 580) -> str:
    """Return how to get a torch build for compute `capability` and the major `driver_version`."""
    is_blackwell = capability >= 10
    min_driver_version = 570 if is_blackwell else 525
    if capability < 5:
        return "no torch build supports this GPU"
    if driver_version < min_driver_version:
        return f"update the NVIDIA driver to version {min_driver_version} or later"
    if capability >= 7.5 and driver_version >= 580:
        return "install a CUDA 13 build from https://pytorch.org/get-started/locally"
    return "run: " + LEGACY_TORCH.format("cu128" if is_blackwell else "cu126")

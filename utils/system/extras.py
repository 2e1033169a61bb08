"""Checks for optional dependencies."""

from importlib.util import find_spec

from utils.system.errors import UserError


def require_packages(feature: str, *packages: str) -> None:
    """Raise `UserError` with the install command if `feature` lacks one of `packages`."""
    if not all(map(find_spec, packages)):
        raise UserError(f"{feature} needs: pip install {' '.join(packages)}")

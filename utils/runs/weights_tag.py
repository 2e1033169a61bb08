"""Formats the tag that identifies a run's ViT weights in its protocol."""

import hashlib
from pathlib import Path

from utils.engine.settings import ProtocolSettings
from utils.system.errors import UserError

FILE_TAG_PREFIX = "file with sha256"


def format_weights_tag(protocol: ProtocolSettings, timm_name: str) -> str:
    """Return `timm_name`, amended if the weights are random or come from a file."""
    if not protocol.pretrained:
        return f"{timm_name}, random weights"
    if protocol.backbone_weights:
        return f"{timm_name.partition('.')[0]}, {compute_file_tag(protocol.backbone_weights)}"
    return timm_name


def compute_file_tag(file: str) -> str:
    """Return a tag with the first 16 hexadecimal digits of the SHA-256 of `file`."""
    path = Path(file).expanduser()
    if not path.is_file():
        raise UserError(f'"backbone_weights": there is no file {file}')
    return f"{FILE_TAG_PREFIX} {hashlib.sha256(path.read_bytes()).hexdigest()[:16]}"

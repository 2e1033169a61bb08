"""Computes the digests of image files and data sets, which also verifies that each decodes."""

import hashlib
import io
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from utils.data.image_set import ImageSet, Split
from utils.engine.loader.images import read_image
from utils.system.errors import UserError, format_truncated_list
from utils.system.files import write_atomically
from utils.system.progress import create_progress_bar

DIGEST_MIN_SIDE = 256
"""Large images are decoded at about this size for their pixel digest, which decides the split."""


def compute_data_fingerprint(images: ImageSet, cache_directory: Path) -> str:
    """Return a digest of the content and split of `images`, independent of their location."""
    digest = hashlib.sha256(repr(images.class_names).encode())
    for split in (images.train, images.test):
        digest.update(split.labels.astype("<i8").tobytes())
        if split.data.ndim == 4:
            digest.update(np.ascontiguousarray(split.data).data)
        else:
            file_digests = [
                row.tobytes() for row in attach_digests(split, cache_directory).file_digests
            ]
            digest.update(hashlib.sha256(repr(file_digests).encode()).digest())
    return digest.hexdigest()[:16]


def attach_digests(split: Split, cache_directory: Path | None) -> Split:
    """Return `split` with its digests, from `cache_directory` if no file has changed."""
    if split.digests is not None:
        return split
    paths = split.data.tolist()
    cache_key = hashlib.sha256(
        repr([os.getcwd(), *map(_get_file_signature, paths)]).encode()
    ).hexdigest()
    cache_file = cache_directory / f"{cache_key[:32]}.digests" if cache_directory else None
    if cache_file and cache_file.exists():
        content = cache_file.read_bytes()
    else:
        content = _compute_digests(paths)
        if cache_file:
            write_atomically(cache_file, content)
    return replace(split, digests=np.frombuffer(content, np.uint8).reshape(len(paths), 2, 32))


def _compute_digests(paths: list[str]) -> bytes:
    """Return the concatenated digests of `paths`. Raise if an image is unreadable."""
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        digests = pool.map(_compute_digest, paths)
        results = list(create_progress_bar(digests, "Checking images", len(paths), delay=1))
    if errors := [result for result in results if isinstance(result, str)]:
        raise UserError(
            f"unreadable images: {format_truncated_list(errors)}; replace or remove them"
        )
    return b"".join(result for result in results if isinstance(result, bytes))


def _get_file_signature(path: str) -> tuple[str, int, int, int]:
    stat = os.stat(path)
    return path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _compute_digest(path: str) -> bytes | str:
    """Return the SHA-256 of the file followed by that of its pixels, or an error message."""
    content = Path(path).read_bytes()
    try:
        pixels = read_image(path, io.BytesIO(content), min_side=DIGEST_MIN_SIDE)
    except UserError as error:
        return str(error)
    image_bytes = repr(pixels.shape).encode() + pixels.tobytes()
    return hashlib.sha256(content).digest() + hashlib.sha256(image_bytes).digest()

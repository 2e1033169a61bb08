"""Identifies image files, and decodes them with Pillow within the project's size limits."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import BinaryIO

import pillow_heif
from PIL import Image, ImageFile

MAX_PIXELS = 250_000_000
MAX_SIDE = 100_000
MAX_CONCURRENT_PIXELS = 50_000_000
"""Larger images are decoded by one thread at a time, which limits the peak memory."""

_EXTENSIONS = Image.registered_extensions()
# Pillow runs Ghostscript for EPS, which IPTC can contain. It has no decoder for the others.
_EXCLUDED_FORMATS = {"EPS", "IPTC", "BUFR", "GRIB", "HDF5", "MPEG", "WMF"}
FORMATS = [name for name in Image.ID if name not in _EXCLUDED_FORMATS]
SUFFIXES = {suffix for suffix, name in _EXTENSIONS.items() if name in {*FORMATS, "MPO"}}
SUFFIXES |= {".heic", ".heics", ".heif", ".heifs", ".hif"}

_pixel_limit_lock = threading.Lock()


def is_image(path: str) -> bool:
    """Return whether `path` has an image's suffix or header. It may still fail to decode."""
    if os.path.splitext(path)[1].lower() in SUFFIXES:
        return True
    if not os.path.isfile(path):  # opening a named pipe would block
        return False
    try:
        with open(path, "rb") as file:
            _open_image(file)
    except Exception as error:  # each of Pillow's plugins has its own exception types
        return isinstance(error, Image.DecompressionBombError)
    return True


def decode_image(file: BinaryIO, min_side: int | None) -> tuple[Image.Image, str]:
    """Return the decoded image in `file`, and Pillow's raw mode of the stored pixels.

    A JPEG is decoded at 1/2, 1/4 or 1/8 scale if that leaves `min_side` pixels on both sides.
    """
    image = _open_image(file)
    if min_side:
        image.draft(None, (min_side, min_side))
    raw_mode = str(image.tile[0].args) if image.tile else ""
    is_large = image.width * image.height > MAX_CONCURRENT_PIXELS
    with _use_pixel_limit() if is_large else nullcontext():
        image.load()
    return image, raw_mode


@contextmanager
def _use_pixel_limit() -> Iterator[None]:
    """Set Pillow's limit to `MAX_PIXELS` inside this context, which one thread enters at a time.

    Pillow's default rejects a 200 MP photo, and its functions have no parameter for the limit.
    """
    with _pixel_limit_lock:
        previous_limit = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = MAX_PIXELS
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = previous_limit


def _open_image(file: BinaryIO) -> ImageFile.ImageFile:
    """Read the header of `file`, and raise `DecompressionBombError` if it exceeds a limit."""
    image: ImageFile.ImageFile
    if pillow_heif.get_file_mimetype(file).startswith("image/hei"):
        image = pillow_heif.HeifImageFile(file)
    else:
        with _use_pixel_limit():
            image = Image.open(file, formats=FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError(f"over the limit of {MAX_PIXELS:,} pixels")
    if max(image.size) > MAX_SIDE:
        raise Image.DecompressionBombError(f"over the limit of {MAX_SIDE:,} pixels a side")
    return image

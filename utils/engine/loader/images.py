"""Converts images to upright 8-bit sRGB arrays."""

import io
import re
from contextlib import nullcontext, suppress
from functools import lru_cache
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms

from utils.engine.loader.image_files import decode_image
from utils.system.errors import UserError

Tag = ExifTags.Base
# `ImageOps.exif_transpose` also rewrites the EXIF data, which fails on any mistyped tag.
TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
MIN_RANGE_FRACTION = 1 / 16
"""If all samples are below this fraction of their type's range, the bit depth is ambiguous."""
UNSIGNED_SAMPLES = 1
SIGNED_SAMPLES = 2


def read_image(
    source: str | Image.Image, file: BinaryIO | None = None, min_side: int | None = None
) -> NDArray[np.uint8]:
    """Return the path or PIL image `source` as an upright sRGB array [H, W, 3].

    Args:
        source: The image. An error message starts with it.
        file: The content of `source`, if the caller has read it already.
        min_side: Reduce the image by the largest integer factor that leaves this short side.
    """
    try:
        if isinstance(source, Image.Image):
            source.load()
            return _convert_to_array(source, "", min_side)
        with nullcontext(file) if file else open(source, "rb") as stream:
            return _convert_to_array(*decode_image(stream, min_side), min_side)
    except Image.UnidentifiedImageError:
        raise UserError(f"{source} (damaged, or not a supported image format)") from None
    except Exception as error:  # each of Pillow's decoders has its own exception types
        raise UserError(f"{source} ({' '.join(str(error).split()) or repr(error)})") from None


def _convert_to_array(image: Image.Image, raw_mode: str, min_side: int | None) -> NDArray[np.uint8]:
    transpose = _get_exif_transpose(image)
    profile = image.info.get("icc_profile")
    image = _convert_to_8_bit(image, raw_mode)
    if image.has_transparency_data:
        image = _convert_mode(image, "LA" if image.mode in ("1", "L", "LA") else "RGBA")
    elif image.mode not in ("L", "CMYK"):
        image = _convert_mode(image, "RGB")
    if min_side and (factor := min(image.size) // min_side) > 1:
        image = image.reduce(factor)
    alpha = image.getchannel("A") if image.mode.endswith("A") else None
    image = _convert_mode(image, image.mode.removesuffix("A"))
    if isinstance(profile, bytes) and (transform := _create_srgb_transform(profile, image.mode)):
        image = transform.apply(image)
    image = _convert_mode(image, "RGB")
    if alpha:  # the color of a transparent pixel is arbitrary
        image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
    return np.array(image if transpose is None else image.transpose(transpose))


def _convert_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)


def _get_exif_transpose(image: Image.Image) -> Image.Transpose | None:
    with suppress(Exception):  # the orientation is absent or unreadable
        value = image.getexif()[Tag.Orientation]
        return TRANSPOSE_BY_ORIENTATION[value[0] if isinstance(value, bytes) else int(value)]
    return None


def _convert_to_8_bit(image: Image.Image, raw_mode: str) -> Image.Image:
    """Scale grayscale of more than 8 bits, which Pillow would clip. Reject an ambiguous range."""
    if re.search(r"RGB.?;16[BLN]", raw_mode):  # Pillow has kept the high byte of each sample
        if np.asarray(image)[..., :3].max() < 256 * MIN_RANGE_FRACTION:
            raise ValueError("ambiguous range: 16-bit color below 4096; save it with 8 bits")
        return image
    if image.mode[0] not in "IF":
        return image
    values = np.asarray(image)
    tags = getattr(image, "tag_v2", {})
    bit_count = tags.get(Tag.BitsPerSample, [16])[0]
    sample_format = tags.get(Tag.SampleFormat, [UNSIGNED_SAMPLES])[0]
    if bit_count == 32 and sample_format == UNSIGNED_SAMPLES:  # Pillow reads them as signed
        values = values.view(np.uint32)
    low = values.min()
    high = values.max()
    white = 1 if image.mode == "F" else 2 ** (bit_count - (sample_format == SIGNED_SAMPLES)) - 1
    is_range_known = image.mode == "F" or image.format == "PPM" or bit_count < 16
    declared_max = int(np.max(tags.get(Tag.MaxSampleValue, 0)))
    if declared_max and high <= declared_max < white:
        white = declared_max
        is_range_known = True
    is_ambiguous = not is_range_known and 0 < high < white * MIN_RANGE_FRACTION
    if is_ambiguous or not 0 <= low <= high <= white:
        raise ValueError(f"ambiguous range: values from {low} to {high}; save it with 8 bits")
    levels = values * 255 + 0.5 if image.mode == "F" else values // ((white + 1) / 256)
    gray = levels.astype(np.uint8)
    return Image.fromarray(~gray if tags.get(Tag.PhotometricInterpretation) == 0 else gray)


@lru_cache(32)
def _create_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None if `profile` is invalid for `mode`, or equals sRGB up to rounding."""
    try:
        transform = ImageCms.buildTransform(
            io.BytesIO(profile),
            ImageCms.createProfile("sRGB"),
            mode,
            "RGB",
            flags=ImageCms.Flags.NOCACHE,  # threads share the transform
        )
    except ImageCms.PyCMSError:
        return None
    sample = Image.frombytes(mode, (64, 64), np.random.default_rng(0).bytes(64 * 64 * len(mode)))
    difference = np.asarray(transform.apply(sample), int) - np.asarray(sample.convert("RGB"))
    return transform if np.abs(difference).max() > 1 else None

"""Tests for `read_image` and `is_image`: correct pixels, or an error that names the file."""

import base64
import io
import os
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageFile, ImageOps, PngImagePlugin

from utils.engine.loader.image_files import is_image
from utils.engine.loader.images import read_image
from utils.system.errors import UserError

RED = (200, 30, 30)
BLUE = (30, 30, 200)
NOISE = np.random.default_rng(0).integers(0, 256, (48, 64, 4), dtype=np.uint8)
NOISE_IMAGE = Image.fromarray(NOISE[..., :3])
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
ORIENTATION_TAG = 274
# 64 x 32 pixels, red on the left and blue on the right, with a clockwise rotation in the metadata.
HEIC = base64.b64decode(
    "AAAAHGZ0eXBoZWljAAAAAG1pZjFoZWljbWlhZgAAAchtZXRhAAAAAAAAACFoZGxyAAAAAAAAAABwaWN0AAAAAAAAAAAA"
    "AAAAAAAAADRpbG9jAAAAAERAAAIAAQAAAAAB7AABAAAAAAAAAIEAAgAAAAACbQABAAAAAAAAACQAAAA4aWluZgAAAAAA"
    "AgAAABVpbmZlAgAAAAABAABodmMxAAAAABVpbmZlAgAAAQACAABFeGlmAAAAAA5waXRtAAAAAAABAAABB2lwcnAAAADm"
    "aXBjbwAAAHZodmNDAQNwAAAAkAAAAAAAHvAA/P34+AAADwNgAAEAGEABDAH//wNwAAADAJAAAAMAAAMAHroCQGEAAQAq"
    "QgEBA3AAAAMAkAAAAwAAAwAeoCCBBZbq5Ka5uAhoMCAAAAMDIAAAAwAhYgABAAZEAcFzwIkAAAATY29scm5jbHgAAQAN"
    "AAaAAAAAFGlzcGUAAAAAAAAAQAAAAEAAAAAoY2xhcAAAAEAAAAABAAAAIAAAAAEAAAAAAAAAAv///+AAAAACAAAAEHBp"
    "eGkAAAAAAwgICAAAAAlpcm90AwAAABlpcG1hAAAAAAAAAAEAAQaBAgMFhIYAAAAaaXJlZgAAAAAAAAAOY2RzYwACAAEA"
    "AQAAAK1tZGF0AAAAfSgBrwT4cWTTt/+LD///9Ujey/tVFvfIP7rWlL/cg5//8oqf2nLXnf2/1pzJcR/c6NTK9cVbw4ae"
    "77oSTHoEwOSrCukAe0pDvDPnTWXjAkMZaI5kODDwDYOCrFFYp221FR+MgM0pxVUjLibMW2RjOpYTJ/RJROD8iJfrKBdc"
    "AAAABkV4aWYAAE1NACoAAAAIAAEBEgADAAAAAQAGAAAAAAAA"
)


def encode_image(image, image_format, **options):
    """Return the file content of a PIL image or an array."""
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def read_bytes(content, **options):
    """Return the pixels of a file called "name" that contains `content`."""
    return read_image("name", io.BytesIO(content), **options)


def assert_pixels_close(pixels, expected, tolerance=3):
    assert np.abs(pixels.astype(int) - expected).max() <= tolerance


def create_png_chunk(chunk_type, body):
    checksum = struct.pack(">I", zlib.crc32(chunk_type + body))
    return struct.pack(">I", len(body)) + chunk_type + body + checksum


def create_png(width, height, bit_count=8, rows=b""):
    """Return an RGB PNG whose header need not match `rows`."""
    header = struct.pack(">IIBBBBB", width, height, bit_count, 2, 0, 0, 0)
    chunks = [(b"IHDR", header), (b"IDAT", zlib.compress(rows)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(create_png_chunk(*chunk) for chunk in chunks)


def create_ifd(*entries):
    """Return a TIFF header and image file directory. An entry is (tag, type, count, value)."""
    tags = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"II*\0" + struct.pack("<IH", 8, len(entries)) + tags + bytes(4)


def create_tiff(samples, dtype, bit_count=None, extra_tags=None):
    """Return a grayscale TIFF of three samples, or of two packed samples of `bit_count` bits."""
    row = np.array(samples, dtype)
    sample_format = "uif".index(row.dtype.kind) + 1
    tags = {256: 2 if bit_count else 3, 257: 1, 258: bit_count or 8 * row.itemsize, 262: 1}
    tags |= {273: 200, 279: row.nbytes, 339: sample_format} | (extra_tags or {})
    entries = [(tag, 3, 1, struct.pack("<I", value)) for tag, value in sorted(tags.items())]
    return create_ifd(*entries).ljust(200, b"\0") + row.tobytes()


@pytest.mark.parametrize("suffix", ["avif", "jp2", "mpo", "pnm", "qoi", "tga", "pcx", "JPG"])
def test_format_is_detected_without_suffix(suffix, tmp_path):
    path = tmp_path / f"image.{suffix}"
    Image.new("RGB", (40, 24), RED).save(path)
    assert is_image(str(path))
    renamed_path = str(path.rename(tmp_path / "IMG 2024.05"))
    assert is_image(renamed_path)
    assert_pixels_close(read_image(renamed_path), np.full((24, 40, 3), RED))


@pytest.mark.parametrize(
    ("mode", "value", "suffix", "expected_rgb"),
    [
        ("L", 100, "jpg", (100, 100, 100)),
        ("1", 1, "bmp", (255, 255, 255)),
        ("CMYK", (0, 255, 255, 0), "jpg", (255, 0, 0)),
        ("P", (10, 20, 30), "gif", (10, 20, 30)),
        ("RGBA", (0, 0, 0, 0), "png", (255, 255, 255)),
        ("LA", (50, 255), "png", (50, 50, 50)),
        ("I;16", 100 * 257, "png", (100, 100, 100)),
        ("I;16", 100 * 257, "tiff", (100, 100, 100)),
        ("RGB", (10, 20, 30), "webp", (10, 20, 30)),
    ],
)
def test_color_modes_convert_to_8_bit_rgb(mode, value, suffix, expected_rgb, tmp_path):
    path = tmp_path / f"image.{suffix}"
    Image.new(mode, (5, 4), value).save(path)
    pixels = read_image(str(path))
    assert (pixels.shape, pixels.dtype) == ((4, 5, 3), np.uint8)
    assert_pixels_close(pixels, expected_rgb, tolerance=2)


def test_heic_rotation_is_applied_once():
    pixels = read_bytes(HEIC)
    assert pixels.shape == (64, 32, 3)
    assert_pixels_close(pixels[[0, -1], 0], [RED, BLUE])


def test_non_image_files_are_rejected(tmp_path):
    contents = {
        "a.pdf": encode_image(NOISE_IMAGE, "PDF"),
        "a.eps": encode_image(NOISE_IMAGE, "EPS"),
        "a.h5": b"\x89HDF\r\n\x1a\n" + bytes(99),
        "a.mpg": b"\0\0\1\xb3\x14\0\xf0" + bytes(99),
        "a.mp4": b"\0\0\0\x18ftypmp42" + bytes(99),
        "a.txt": b"P1 is the first patient\n",
        "a.json": b"{}",
        "empty": b"",
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(UserError, match=name):
            read_image(str(tmp_path / name))
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "damaged.heic").write_bytes(HEIC[:50])
    assert [path.name for path in tmp_path.iterdir() if is_image(str(path))] == ["damaged.heic"]


@pytest.mark.parametrize(
    "image_format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF", "GIF", "QOI", "HEIC"]
)
@pytest.mark.filterwarnings("ignore")
def test_corrupt_file_raises_only_one_line_user_error(image_format):
    original = HEIC if image_format == "HEIC" else encode_image(NOISE_IMAGE, image_format)
    rng = np.random.default_rng(0)
    messages = []
    for _ in range(20):
        content = bytearray(original[: rng.integers(200, 2 * len(original))])
        content[rng.integers(200)] ^= 1
        try:
            read_bytes(content)
        except UserError as error:
            messages.append(str(error))
    assert messages
    assert all(message.startswith("name (") and "\n" not in message for message in messages)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 1}])
def test_truncated_jpeg_raises_error_that_names_file(options):
    content = encode_image(NOISE_IMAGE, "JPEG", **options)
    size = len(content)
    restart_offsets = [
        offset
        for offset in range(size - 400, size - 20)
        if content[offset] == 0xFF and 0xD0 <= content[offset + 1] <= 0xD7
    ]
    lengths = [size // 2, size - 20, *restart_offsets, *(offset + 1 for offset in restart_offsets)]
    lengths_without_end_marker = [size - 2, size - 1]
    for length in lengths + lengths_without_end_marker:
        for min_side in (None, 1):
            with pytest.raises(UserError, match=r"^name \(.*truncated"):
                read_bytes(content[:length], min_side=min_side)


@pytest.mark.parametrize("chunk_type", [b"zTXt", b"iTXt", b"iCCP"])
@pytest.mark.parametrize("offset", [33, -12], ids=["before pixels", "after pixels"])
def test_png_metadata_is_accepted_only_within_pillow_limit(chunk_type, offset):
    exif = b"Exif\0\0" + create_ifd((ORIENTATION_TAG, 3, 1, b"\3"))
    content = encode_image(NOISE_IMAGE, "PNG", exif=exif)
    header = b"history\0\1\0\0\0" if chunk_type == b"iTXt" else b"history\0\0"

    def insert_metadata(byte_count):
        chunk = create_png_chunk(chunk_type, header + zlib.compress(b"x" * byte_count))
        return content[:offset] + chunk + content[offset:]

    assert np.array_equal(read_bytes(insert_metadata(10**6)), NOISE[::-1, ::-1, :3])
    with pytest.raises(UserError, match=r"^name \(.*too large"):
        read_bytes(insert_metadata(4 * 10**6))


@pytest.mark.parametrize("image_format", ["PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_matches_pillow(image_format, orientation):
    image = NOISE_IMAGE.copy()
    image.getexif()[ORIENTATION_TAG] = orientation
    content = encode_image(NOISE_IMAGE, image_format, exif=image.getexif())
    for pixels in (read_bytes(content), read_image(Image.open(io.BytesIO(content)))):
        assert np.array_equal(pixels, ImageOps.exif_transpose(image))


def test_exif_orientation_6_rotates_clockwise(tmp_path):
    image = Image.new("RGB", (4, 2))
    image.putpixel((0, 0), (255, 0, 0))
    exif = Image.Exif()
    exif[ORIENTATION_TAG] = 6
    image.save(tmp_path / "rotated.png", exif=exif)
    pixels = read_image(str(tmp_path / "rotated.png"))
    assert pixels.shape == (4, 2, 3)
    assert pixels[0, 1].tolist() == [255, 0, 0]


@pytest.mark.parametrize(
    ("exif", "quarter_turns"),
    [
        (create_ifd((ORIENTATION_TAG, 3, 1, b"\6"), (282, 2, 3, b"72")), -1),
        (create_ifd((ORIENTATION_TAG, 3, 1, b"\6"), (34665, 4, 1, b"\xff\xff")), -1),
        (create_ifd((ORIENTATION_TAG, 2, 2, b"6")), -1),
        (create_ifd((ORIENTATION_TAG, 1, 1, b"\6")), -1),
        (create_ifd((ORIENTATION_TAG, 3, 1, b"\x63")), 0),
        (b"no directory", 0),
    ],
)
def test_malformed_exif_applies_orientation_if_readable(exif, quarter_turns):
    pixels = read_bytes(encode_image(NOISE_IMAGE, "JPEG", exif=b"Exif\0\0" + exif))
    unrotated = read_bytes(encode_image(NOISE_IMAGE, "JPEG"))
    assert np.array_equal(pixels, np.rot90(unrotated, quarter_turns))


@pytest.mark.parametrize(
    ("content", "gray_levels"),
    [
        (create_tiff([0, 0.4, 1], "f4"), [0, 102, 255]),
        (create_tiff([0, 25700, 65535], "u2"), [0, 100, 255]),
        (create_tiff([0, 25700, 65535], "u2", extra_tags={262: 0}), [255, 155, 0]),
        (create_tiff([0, 0, 0], "u2"), [0, 0, 0]),
        (create_tiff([0, 1600, 4095], "u2", extra_tags={281: 4095}), [0, 100, 255]),
        (create_tiff([0x64, 0x0F, 0xFF], "u1", bit_count=12), [100, 255]),
        (create_tiff([0, 12800, 32767], "i2"), [0, 100, 255]),
        (create_tiff([0, 100 << 24, 2**32 - 1], "u4"), [0, 100, 255]),
        (b"P5 2 1 4095 " + struct.pack(">HH", 1606, 4095), [100, 255]),
        (create_png(1, 1, 16, b"\0" + struct.pack(">3H", *[25700] * 3)), [100]),
    ],
    ids=lambda value: "file" if isinstance(value, bytes) else None,
)
def test_high_bit_depth_is_scaled_to_8_bits(content, gray_levels):
    assert read_bytes(content).tolist() == [[[level] * 3 for level in gray_levels]]


@pytest.mark.parametrize(
    "content",
    [
        create_tiff([0, 3, 200], "f4"),
        create_tiff([0, np.nan, 1], "f4"),
        create_tiff([-1000, 0, 3000], "i2"),
        create_tiff([0, 1600, 4095], "u2"),
        create_tiff([0, 100, 65535], "i4"),
        create_png(1, 1, 16, b"\0" + struct.pack(">3H", 100, 1600, 4095)),
    ],
    ids=lambda _: "file",
)
def test_ambiguous_sample_range_is_rejected(content):
    with pytest.raises(UserError, match=r"name \(ambiguous range"):
        read_bytes(content, min_side=1)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
def test_icc_profile_is_applied(image_format):
    # This profile swaps the red and blue primaries.
    profile = SRGB_PROFILE.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ")
    profile = profile.replace(b"????", b"bXYZ")
    content = encode_image(Image.new("RGB", (16, 16), RED), image_format, icc_profile=profile)
    assert_pixels_close(read_bytes(content), BLUE)


def test_grayscale_icc_profile_is_applied_with_alpha_channel():
    profile = SRGB_PROFILE.replace(b"RGB ", b"GRAY", 1).replace(b"rTRC", b"kTRC")
    curve_offset = profile.index(b"para")
    linear_profile = profile[:curve_offset] + b"curv" + bytes(8) + profile[curve_offset + 12 :]
    pixels = np.array([[[128, 255], [128, 0]]], np.uint8)
    content = encode_image(pixels, "PNG", icc_profile=linear_profile)
    assert_pixels_close(read_bytes(content), [[[188] * 3, [255] * 3]], tolerance=1)


@pytest.mark.parametrize("profile", [SRGB_PROFILE, b"invalid"], ids=["sRGB", "invalid"])
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "LA", "P", "1"])
def test_srgb_or_invalid_profile_leaves_pixels_unchanged(mode, profile):
    image = Image.fromarray(NOISE).convert(mode)
    options = {"transparency": 0} if mode == "1" else {}
    content = encode_image(image, "PNG", icc_profile=profile, **options)
    decoded = Image.open(io.BytesIO(content)).convert("RGBA")
    expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), decoded).convert("RGB")
    assert np.array_equal(read_bytes(content, min_side=25), expected)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
@pytest.mark.parametrize(("min_side", "factor"), [(241, 1), (240, 2), (100, 4), (30, 16)])
def test_large_image_is_reduced_by_integer_factor(image_format, min_side, factor):
    content = encode_image(Image.new("RGB", (640, 480), RED), image_format)
    expected = np.full((480 // factor, 640 // factor, 3), RED)
    assert_pixels_close(read_bytes(content, min_side=min_side), expected)


@pytest.mark.filterwarnings("error")
def test_200_megapixel_jpeg_is_read_while_pillow_keeps_its_limits():
    # All uniform blocks have the same encoding, so one row of blocks can be repeated.
    strip = encode_image(Image.new("L", (16320, 8), 128), "JPEG")
    header, scan_marker, scan = strip.partition(b"\xff\xda")
    header = header.replace(struct.pack(">HH", 8, 16320), struct.pack(">HH", 12240, 16320))
    content = header + scan_marker + scan[:8] + scan[8:-2] * 1530 + scan[-2:]
    with ThreadPoolExecutor(2) as pool:
        for pixels in pool.map(lambda _: read_bytes(content, min_side=672), range(2)):
            assert np.array_equal(pixels, np.full((765, 1020, 3), 128))
    read_bytes(content, min_side=1)
    with pytest.raises(Image.DecompressionBombError):
        Image.open(io.BytesIO(content))
    assert not ImageFile.LOAD_TRUNCATED_IMAGES
    assert PngImagePlugin.MAX_TEXT_CHUNK == 2**20


def get_pillow_globals():
    """Return a copy of Pillow's limits and plugin registry."""
    return {
        "max_image_pixels": Image.MAX_IMAGE_PIXELS,
        "load_truncated_images": ImageFile.LOAD_TRUNCATED_IMAGES,
        "max_text_chunk": PngImagePlugin.MAX_TEXT_CHUNK,
        "max_text_memory": PngImagePlugin.MAX_TEXT_MEMORY,
        "formats": list(Image.ID),
        "openers": dict(Image.OPEN),
        "decoders": dict(Image.DECODERS),
        "extensions": dict(Image.EXTENSION),
    }


def test_reading_leaves_pillow_limits_and_plugin_registry_unchanged(monkeypatch):
    content = encode_image(NOISE_IMAGE, "PNG")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    expected = get_pillow_globals()
    assert np.array_equal(read_bytes(content), NOISE_IMAGE)
    assert read_bytes(HEIC).shape == (64, 32, 3)
    for invalid_content in (b"not an image", content[:200], create_png(40000, 40000)):
        with pytest.raises(UserError):
            read_bytes(invalid_content)
    assert get_pillow_globals() == expected
    with pytest.raises(Image.DecompressionBombError):
        Image.open(io.BytesIO(content))
    with pytest.raises(Image.UnidentifiedImageError):
        Image.open(io.BytesIO(HEIC))


@pytest.mark.parametrize(
    ("size", "limit"), [((20000, 20000), "250,000,000 pixels"), ((1, 10**8), "100,000 pixels a")]
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_oversized_image_is_rejected_from_header(size, limit):
    with pytest.raises(UserError, match=f"over the limit of {limit}"):
        read_bytes(create_png(*size))

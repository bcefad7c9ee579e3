"""Reads a user's picture as a viewer shows it, and fits it to a data set's images."""

import hashlib
import io
import os
import struct
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, PngImagePlugin, UnidentifiedImageError

from zoo.base.errors import ZooError
from zoo.data.former import CURRENT, FORMER
from zoo.data.images.data_set import ImageDataSet
from zoo.data.images.depth import Extent, check_range, extent_of, in_eight_bits, is_deep

MAX_PIXELS = 80_000_000
FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM")
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".bmp"),
    *(".gif", ".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm"),
)
UNREAD_SUFFIXES = (
    *(".heic", ".heif", ".jxl", ".jp2", ".svg", ".psd", ".tga", ".exr", ".dcm"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2"),
)
_JPEG_SCAN, _JPEG_END = b"\xff\xda", b"\xff\xd9"

# Editors leave megabytes of history in one chunk. Pillow's limit on all of them together stays.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY


class Finding(NamedTuple):
    """What reading a file to its end has shown."""

    fault: str  # Why it cannot be decoded, or nothing.
    extent: Extent = Extent()
    digest: bytes = b""


def is_picture(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def read_picture(path: Path, data_set: ImageDataSet, white: float = 0) -> NDArray[np.uint8]:
    """The picture's centre, scaled to the data set's [channels, height, width]."""
    channels, height, width = data_set.shape
    with opened(path) as stored:
        picture = as_shown(stored, white).convert("L" if channels == 1 else "RGB")
    fitted = ImageOps.fit(picture, (width, height), Image.Resampling.BICUBIC)
    pixels = np.asarray(fitted).reshape(height, width, channels).transpose(2, 0, 1)
    if data_set.dark_background and np.median(pixels) > 127:  # Ink on paper.
        return 255 - pixels
    return pixels


@contextmanager
def opened(path: Path | str) -> Iterator[Image.Image]:
    """The picture, not yet decoded. Any fault in decoding it is an error that names it."""
    try:
        # Pillow warns of odd metadata, and of sizes that are checked here.
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=FORMATS) as picture:
            if picture.width * picture.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield (_with_end_marker(path) if picture.format == "JPEG" else None) or picture
    except Image.DecompressionBombError as error:
        raise ZooError(f"{path} has more than {MAX_PIXELS:,} pixels. Scale it down.") from error
    except UnidentifiedImageError as error:
        raise ZooError(f"{path} is not a picture in one of: {', '.join(FORMATS)}.") from error
    except (
        OSError,
        SyntaxError,
        ValueError,
        TypeError,
        EOFError,
        RuntimeError,
        struct.error,
    ) as error:
        cause = getattr(error, "strerror", None) or error
        raise ZooError(f"cannot read the picture {path}: {cause}.") from error


def _with_end_marker(path: Path | str) -> Image.Image | None:
    """A JPEG that lacks nothing but that marker. Had it been cut short, the decoder would take
    bytes that are put before the marker for part of the picture."""
    with open(path, "rb") as file:
        file.seek(-len(_JPEG_END), os.SEEK_END)
        if file.read() == _JPEG_END:
            return None
    content = Path(path).read_bytes().removesuffix(_JPEG_END[:1])
    if content.rfind(_JPEG_END) > content.rfind(_JPEG_SCAN):  # Phones append their own data.
        return None
    ends = (filler * 64 + _JPEG_END for filler in (b"", b"\x55", b"\xaa"))
    mended, *filled = (Image.open(io.BytesIO(content + end), formats=["JPEG"]) for end in ends)
    return mended if all(each.tobytes() == mended.tobytes() for each in filled) else None


def shown_size(picture: Image.Image) -> tuple[int, int]:
    """The width and the height after any EXIF rotation."""
    turned = picture.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    is_turned_already = picture.format == "TIFF"
    return picture.size[::-1] if turned and not is_turned_already else picture.size


def as_shown(picture: Image.Image, white: float = 0) -> Image.Image:
    """Decodes an opened picture: upright, in RGB, and on white where it is transparent."""
    ImageOps.exif_transpose(picture, in_place=True)
    if is_deep(picture):
        picture = in_eight_bits(picture, white)
    if picture.has_transparency_data:
        paper = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(paper, picture.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def examine(paths: Sequence[str], rules: int = CURRENT) -> list[Finding]:
    findings = []
    for path in paths:
        try:
            with opened(path) as picture, open(path, "rb") as file:
                if rules == FORMER and (
                    picture.format == "AVIF" or not getattr(picture, "filename", "")
                ):
                    raise ZooError(f"{path} could not be read when this run began.")
                picture.draft(None, (1, 1))  # A JPEG is read to its end, at an eighth of its size.
                extent = extent_of(picture)
                as_shown(picture)
                findings.append(Finding("", extent, hashlib.file_digest(file, "sha256").digest()))
        except ZooError as error:
            findings.append(Finding(str(error)))
    return findings


def fault_of(path: str, white: float) -> ZooError | None:
    """Why a picture that stands alone cannot be read."""
    (finding,) = examine([path])
    try:
        check_range(finding.extent, white, path)
    except ZooError as error:
        return error
    return ZooError(finding.fault) if finding.fault else None

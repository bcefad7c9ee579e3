"""Reads a user's picture as a viewer shows it, and fits it to a data set's images."""

import struct
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from zoo.data.images.data_set import ImageDataSet
from zoo.errors import ZooError

MAX_PIXELS = 80_000_000
FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "PPM")


def read_picture(path: Path, data_set: ImageDataSet) -> NDArray[np.uint8]:
    """The picture's centre, scaled to the data set's [channels, height, width]."""
    channels, height, width = data_set.shape
    with opened(path) as stored:
        picture = as_shown(stored).convert("L" if channels == 1 else "RGB")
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
            yield picture
    except Image.DecompressionBombError as error:
        raise ZooError(f"{path} has more than {MAX_PIXELS:,} pixels. Scale it down.") from error
    except UnidentifiedImageError as error:
        raise ZooError(f"{path} is not a picture in one of: {', '.join(FORMATS)}.") from error
    except (OSError, SyntaxError, ValueError, TypeError, EOFError, struct.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise ZooError(f"cannot read the picture {path}: {cause}.") from error


def shown_size(picture: Image.Image) -> tuple[int, int]:
    """The width and the height after any EXIF rotation."""
    turned = picture.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    is_turned_already = picture.format == "TIFF"
    return picture.size[::-1] if turned and not is_turned_already else picture.size


def as_shown(picture: Image.Image) -> Image.Image:
    """Decodes an opened picture: upright, in RGB, and on white where it is transparent."""
    ImageOps.exif_transpose(picture, in_place=True)
    if picture.mode.startswith("I"):  # 16 bits a pixel, which Pillow would clip, not scale.
        picture = Image.fromarray((np.asarray(picture) >> 8).clip(0, 255).astype(np.uint8))
    if picture.has_transparency_data:
        paper = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(paper, picture.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def find_faults(paths: Sequence[str]) -> list[str]:
    """For each file, why it cannot be decoded, or nothing."""
    faults = []
    for path in paths:
        try:
            with opened(path) as picture:
                picture.draft(None, (1, 1))  # A JPEG is read to its end, at an eighth of its size.
                as_shown(picture)
            faults.append("")
        except ZooError as error:
            faults.append(str(error))
    return faults

"""Reads a user's picture as a viewer shows it, and fits it to a data set's images."""

import warnings
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from zoo.data.data_set import ImageDataSet
from zoo.errors import ZooError

MAX_PIXELS = 80_000_000
FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "PPM")


def read_picture(path: Path, data_set: ImageDataSet) -> NDArray[np.uint8]:
    """The picture's centre, scaled to the data set's [channels, height, width]."""
    channels, height, width = data_set.shape
    picture = _as_shown(path).convert("L" if channels == 1 else "RGB")
    fitted = ImageOps.fit(picture, (width, height), Image.Resampling.BICUBIC)
    pixels = np.asarray(fitted).reshape(height, width, channels).transpose(2, 0, 1)
    if data_set.dark_background and np.median(pixels) > 127:  # Ink on paper.
        return 255 - pixels
    return pixels


def _as_shown(path: Path) -> Image.Image:
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(path, formats=FORMATS) as opened,
        ):
            if opened.width * opened.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            picture = ImageOps.exif_transpose(opened)
    except Image.DecompressionBombError as error:
        raise ZooError(f"{path} has more than {MAX_PIXELS:,} pixels. Scale it down.") from error
    except UnidentifiedImageError as error:
        raise ZooError(f"{path} is not a picture in one of: {', '.join(FORMATS)}.") from error
    except (OSError, SyntaxError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ZooError(f"cannot read the picture {path}: {cause}.") from error
    if picture.mode.startswith("I"):  # 16 bits a pixel, which Pillow would clip, not scale.
        picture = Image.fromarray((np.asarray(picture) >> 8).clip(0, 255).astype(np.uint8))
    if picture.has_transparency_data:
        paper = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(paper, picture.convert("RGBA"))
    return picture.convert("RGB")

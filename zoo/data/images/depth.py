"""Brings pictures of 16 or 32 bits a value down to 8.

Such a file does not say which value is white: a camera of 12 bits stores 4,095 where 65,535 would
fit. The format's own range is taken, unless the data would be nearly black in it or lies beyond it.
"""

import re
from typing import NamedTuple

import numpy as np
from PIL import Image

from zoo.base.errors import ZooError

WHITE_OF_INTEGERS, WHITE_OF_FLOATS = 65535, 1
DARKEST = 1 / 4  # The least share of the range that the brightest value must reach.
BLACK = 1 / 16  # A picture is nearly black if all but its hot pixels are within this share.
_SOUND_PIXELS = 0.99


class Extent(NamedTuple):
    """The values of some deep pictures. With a `white` of 0, there are none."""

    least: float = 0
    most: float = 0
    white: float = 0  # By their format.
    is_colour: float = 0  # Pillow keeps only the upper 8 bits of those.
    black: float = 0  # How many more of them are nearly black than are not.

    def joined(self, other: "Extent") -> "Extent":
        most, white, is_colour = map(max, self[1:4], other[1:4])
        least, black = min(self.least, other.least), self.black + other.black
        return Extent(least, most, white, is_colour, black)


def is_deep(picture: Image.Image) -> bool:
    return picture.mode.startswith(("I", "F"))


def extent_of(picture: Image.Image) -> Extent:
    """Of a picture that is opened and not yet decoded."""
    if is_deep(picture):
        values = np.asarray(picture)
        if not np.isfinite(values).all():
            raise ValueError("it holds NaN or infinity")
        white = _white(picture)
        is_black = 0 < np.quantile(values, _SOUND_PIXELS, method="lower") <= BLACK * white
        return Extent(float(values.min()), float(values.max()), white, black=1 if is_black else -1)
    if re.search(";16[BLN]", str(getattr(picture, "tile", ""))):  # How the file is to be decoded.
        brightest = int(np.asarray(picture.convert("RGB")).max())
        return Extent(0, 257 * brightest, WHITE_OF_INTEGERS, True)
    return Extent()


def check_range(extent: Extent, white: float, name: str) -> None:
    """`white` is the setting data.white_level."""
    is_dark = 0 < extent.most < DARKEST * extent.white
    if extent.is_colour and (white not in (0, WHITE_OF_INTEGERS) or (is_dark and not white)):
        raise ZooError(
            f"the colours of {name} have 16 bits and reach only about {extent.most:,.0f}, so they "
            "would be nearly black. Save them with 8 bits, or scale them to 65,535. If they are "
            "truly so dark, add --set data.white_level=65535."
        )
    if extent.least < 0 and not white:
        raise ZooError(
            f"the values of {name} go from {extent.least:g} to {extent.most:g}, and black is 0. "
            "Scale them from 0 to 255, or cut them off at 0 and N with --set data.white_level=N."
        )
    if not white and (is_dark or extent.most > extent.white):
        likely = 2 ** max(int(extent.most).bit_length(), 8) - 1 if extent.most > 2 else 1
        raise ZooError(
            f"the values of {name} have over 8 bits and reach {extent.most:,g}, and nothing says "
            f"which value is white. Say so, as with --set data.white_level={likely}."
        )
    if not white and extent.black > 0:
        raise ZooError(
            f"{name} would be nearly black: a few values reach {extent.most:g}, and most are far "
            "lower. Say which value is white, as with --set data.white_level=4095 for 12 bits."
        )


def in_eight_bits(picture: Image.Image, white: float) -> Image.Image:
    """Pillow itself would clip the values, not scale them."""
    values, white = np.asarray(picture, np.float64), white or _white(picture)
    levels = np.rint(values * 255 / white) if picture.mode == "F" else values * 256 // (white + 1)
    return Image.fromarray(levels.clip(0, 255).astype(np.uint8))


def _white(picture: Image.Image) -> float:
    return WHITE_OF_FLOATS if picture.mode == "F" else WHITE_OF_INTEGERS

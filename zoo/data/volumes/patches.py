"""Cuts patches from a scan: at random to train on, or as windows that cover it."""

from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo.data.volumes.cases import Case
from zoo.data.volumes.scans import Shape

FOREGROUND_SHARE = 0.4  # of the patches are placed over a voxel that is not background.


def random_patch(
    case: Case, patch: Shape, air: float, random: np.random.Generator, flip: bool
) -> tuple[NDArray[np.float32], NDArray[np.uint8]]:
    """A patch and its labels, with MLPerf's flips, and now and then its brightness and noise."""
    image, labels, anchors = (case.array(name) for name in ("image", "labels", "anchors"))
    room = np.maximum(np.subtract(image.shape, patch), 0)
    corner = random.integers(room + 1)
    if len(anchors) and random.random() < FOREGROUND_SHARE:
        corner = (random.choice(anchors)[1:] - random.integers(patch)).clip(0, room)
    image, labels = cut(image, corner, patch, air), cut(labels, corner, patch, 0)
    axes = tuple(np.flatnonzero(random.random(3) < flip / 3).tolist())
    image, labels = np.flip(image, axes), np.flip(labels, axes)
    if random.random() < 0.1:
        image = image * np.float32(random.uniform(0.7, 1.3))
    if random.random() < 0.1:
        image = image + random.standard_normal(patch, np.float32) * np.float32(random.random() / 10)
    return image, labels


def cut(values: NDArray[Any], corner: Any, patch: Shape, fill: float) -> NDArray[Any]:
    """What lies beyond the volume's end is filled."""
    part = values[region(corner, patch)]
    return np.pad(part, [(0, n) for n in np.subtract(patch, part.shape)], constant_values=fill)


def region(corner: Any, patch: Shape) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in zip(corner, patch, strict=True))


def window_corners(shape: Shape, patch: Shape, overlap: float) -> list[Shape]:
    """Of evenly spaced windows that cover the volume, and share at least `overlap` of a patch."""
    starts = []
    for size, length in zip(shape, patch, strict=True):
        room = max(size - length, 0)
        steps = -(-room // max(int(length * (1 - overlap)), 1))
        starts.append(np.linspace(0, room, steps + 1).round().astype(int).tolist())
    return list(product(*starts))

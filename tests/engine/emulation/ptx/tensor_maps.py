"""What the copy engine reads through a tensor map, and which maps the driver accepts."""

import functools

import numpy as np

from engine.base.dtypes import named
from tests.engine.emulation.memory import Fault

_CORNER_BITS = {3: 16, 4: 8, 5: 5}  # of an im2col map's corners and shifts, by its rank


@functools.cache
def check(tensor):
    """The limits of cuTensorMapEncodeTiled and cuTensorMapEncodeIm2col."""
    rank, line = len(tensor.sizes), tensor.box[0] * named(tensor.dtype).itemsize
    limits = {
        "the rank": rank <= 5 and len(tensor.steps) == len(tensor.strides) + 1 == rank,
        "the offset": tensor.offset % 16 == 0,
        "the sizes": all(0 < size <= 1 << 32 for size in tensor.sizes),
        "the strides": all(0 <= x < 1 << 40 and x % 16 == 0 for x in tensor.strides),
        "the steps": all(0 < step <= 8 for step in tensor.steps),
        "the swizzle": tensor.swizzle in (0, 32, 64, 128),
        "the box's line": line % 16 == 0 and line <= (tensor.swizzle or line),
    }
    if tensor.corners:
        reach = 1 << _CORNER_BITS.get(rank, 1) - 1
        corners = [x for corner in tensor.corners for x in corner]
        limits["the box"] = 0 < tensor.box[0] <= 256 and 0 < tensor.box[1] <= 1024
        limits["the corners"] = rank > 2 and all(-reach <= x < reach for x in corners)
    else:
        limits["the box"] = len(tensor.box) == rank and all(0 < x <= 256 for x in tensor.box)
    if broken := [name for name, holds in limits.items() if not holds]:
        raise Fault(f"the driver would refuse {' and '.join(broken)} of {tensor}")


def box_lines(tensor, corner):
    """In tiled mode: each line's coordinate in every dimension but the innermost."""
    sides = zip(corner[1:], tensor.box[1:], tensor.steps[1:], strict=True)
    ranges = [np.arange(start, start + side, step) for start, side, step in sides]
    return [grid.ravel() for grid in np.meshgrid(*ranges[::-1], indexing="ij")][::-1]


def pixel_lines(tensor, corner, shifts):
    """The same in im2col mode. Pixels run through the bounding box, and on into the next image."""
    carry, coordinates = np.arange(tensor.box[1]), []
    for dim, (lower, upper, shift) in enumerate(zip(*tensor.corners, shifts, strict=True), 1):
        start, step, last = corner[dim], tensor.steps[dim], tensor.sizes[dim] - 1 + upper
        if not lower <= start <= last:
            raise Fault(f"the pixel {corner} is outside the bounding box of {tensor}")
        if not 0 <= shift % (1 << 16) < 1 << _CORNER_BITS[len(corner)]:
            raise Fault(f"the im2col offset {shift} is out of range")
        beyond = carry - ((last - start) // step + 1)
        laps, place = np.divmod(beyond, (last - lower) // step + 1)
        pixel = np.where(beyond < 0, start + carry * step, lower + place * step)
        coordinates.append(pixel + shift % (1 << 16))
        carry = np.where(beyond < 0, 0, laps + 1)
    return [*coordinates, corner[-1] + carry]


def read(tensor, buffer, first, coordinates):
    """Bytes as [lines, bytes of a line], from element `first` on. They are zero out of range."""
    size = named(tensor.dtype).itemsize
    if first * size % 16:
        raise Fault(f"a box that starts at element {first} is not aligned to 16 bytes")
    count = len(coordinates[0]) if coordinates else 1
    inside, starts = np.ones(count, bool), np.full(count, buffer.start + tensor.offset)
    for index, extent, stride in zip(coordinates, tensor.sizes[1:], tensor.strides, strict=True):
        inside &= (index >= 0) & (index < extent)
        starts += index * stride
    data = np.zeros((count, tensor.box[0] * size), np.uint8)
    low, high = max(first, 0), min(first + tensor.box[0], tensor.sizes[0])
    if low < high and inside.any():
        found = buffer.read(starts[inside] + low * size, (high - low) * size, size)
        data[inside, (low - first) * size : (high - first) * size] = found
    return data

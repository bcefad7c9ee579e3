"""Where the elements of a warp's fragments lie in their matrices, by the PTX ISA's formulas.

Each function gives a matrix of positions in the flat order [register, lane, element].
"""

import functools

import numpy as np

from engine.base.dtypes import (
    bfloat16,
    decode,
    float8_e4m3fn,
    float8_e5m2,
    float16,
    float32,
    int8,
    uint8,
)
from tests.engine.emulation.machine import WARP
from tests.engine.emulation.memory import Fault

TYPES = {"f16": float16, "bf16": bfloat16, "s8": int8, "u8": uint8}
TYPES |= {"e4m3": float8_e4m3fn, "e5m2": float8_e5m2, "tf32": float32}


def check(depth_bytes, depth, total, left, right):
    """The types of a product's operands, if they go together."""
    a, b = TYPES[left], TYPES[right]
    mixes = a.itemsize == b.itemsize == 1 and a.is_floating_point == b.is_floating_point
    expected = depth_bytes // a.itemsize, "f32" if a.is_floating_point else "s32"
    if (int(depth), total) != expected or not (a is b or mixes):
        raise Fault(f"unknown PTX: a product of depth {depth} from {left} and {right} to {total}")
    return a, b


def _truncated(x, fraction):
    return (x.view(np.int32) & -1 << 23 - fraction).view(np.float32)


def as_summed(sums, dtype):
    """Tensor cores keep 13 bits of the fraction of a sum of 8-bit floats (DeepSeek-V3's report)."""
    return _truncated(sums, 13) if dtype.is_float8 else sums


def numbers(stored, dtype):
    """In the type in which tensor cores add them."""
    if dtype is float32:  # TF32 has 10 bits of fraction
        return _truncated(stored, 10)
    wide = np.float32 if dtype.is_floating_point else np.int32
    return decode(stored, dtype).astype(wide, copy=False)


def _positions(rows, columns):
    matrix = np.empty((rows.max() + 1, columns.max() + 1), np.intp)
    matrix[rows, columns] = np.arange(rows.size).reshape(rows.shape)
    return matrix


@functools.cache
def left(per_word):
    """A, of 16 rows and 32 bytes of depth."""
    register, lane, element = np.indices((4, WARP, per_word))
    depth = (lane % 4 + 4 * (register // 2)) * per_word + element
    return _positions(lane // 4 + 8 * (register % 2), depth)


@functools.cache
def right(per_word):
    """B, of 32 bytes of depth and 8 columns."""
    register, lane, element = np.indices((2, WARP, per_word))
    return _positions((lane % 4 + 4 * register) * per_word + element, lane // 4)


@functools.cache
def sums(columns):
    """C and D, of 16 rows."""
    register, lane = np.indices((columns // 2, WARP))
    column = 8 * (register // 4) + 2 * (lane % 4) + register % 2
    return _positions(lane // 4 + 8 * (register // 2 % 2), column)

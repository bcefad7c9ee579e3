"""Where the elements of a warp's fragments lie in their matrices, by the PTX ISA's formulas.

Each function gives a matrix of positions in the flat order [register, lane, element].
"""

import functools

import numpy as np

from engine.base.dtypes import bfloat16, decode, float16, int8, uint8
from tests.engine.emulation.machine import WARP

TYPES = {"f16": float16, "bf16": bfloat16, "s8": int8, "u8": uint8}


def numbers(stored, dtype):
    """In the type in which tensor cores add them."""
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

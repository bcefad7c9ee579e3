"""A step's part of an operand as a tile: where it lies in global memory, and in shared memory.

An element's address is a part from its row or column plus a part from its depth, and so is its
place in each sliding window. That makes a convolution an implicit GEMM.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping

from engine.base.dtypes import widened
from engine.graph.contraction import Window
from engine.ir.program import Array, Value
from engine.ir.tiles import memory
from engine.ir.tiles.memory import LINE_BYTES, VECTOR_BYTES, GlobalTile, Padded, Part, Swizzled
from engine.ir.tiles.transfers import arrangement_for
from engine.kernels.gemm.problem import Axis, Operand, Problem
from engine.kernels.gemm.tiling import Tiling, WorkTile

_SMALL_BYTES = 32 << 10  # of an operand that stays in the first-level cache from tile to tile
_arranged = functools.cache(arrangement_for)  # thousands of candidates share a few


def lanes_of(operand: Operand, tiling: Tiling) -> int:
    return math.gcd(operand.node.shape[-1], VECTOR_BYTES // tiling.instruction.operand.itemsize)


def arrangement(operand: Operand, extent: int, tiling: Tiling) -> Swizzled | Padded:
    """Matrix units take an operand as it lies. Multiply-adds want lines of rows or columns."""
    dtype, depth = operand.node.dtype, tiling.depth
    if tiling.instruction.depth > 1:
        sizes = (depth, extent) if operand.transposed else (extent, depth)
        return _arranged(tiling.instruction, dtype, *sizes)
    dtype, lanes = widened(dtype), lanes_of(operand, tiling)
    # Threads that transpose a vector write to lines `lanes` apart; those start in other banks.
    gap = max(LINE_BYTES // 4 * lanes // depth, VECTOR_BYTES // dtype.itemsize)
    return Padded(dtype, depth, extent, lanes, 0 if operand.transposed else gap)


def source(
    problem: Problem,
    operand: Operand,
    array: Array,
    tiling: Tiling,
    tile: WorkTile,
    first_depth: Value,
) -> GlobalTile:
    """The operand's part [rows or columns, depth] of a tile's step."""
    k, windows = first_depth.builder, [x for x in operand.axes if isinstance(x, Window)]
    zero = k.const(0, k.index)

    def summed(indices: Mapping[str, Value], with_offsets: bool) -> tuple[Value, list[Value]]:
        offset, coordinates = zero, []
        for axis in operand.axes:
            if isinstance(axis, Window):
                index = indices.get(axis.outer, zero) * axis.outer_step + axis.offset * with_offsets
                coordinates.append(index := index + indices.get(axis.inner, zero) * axis.inner_step)
            else:
                index = indices.get(axis, zero)
            offset += index * operand.stride(axis)
        return offset, coordinates

    def along(axis: Axis, first: Value, stop: Value | None, extent: int) -> memory.Axis:
        is_outer = axis is not problem.depth

        def part(index: Value, move: int) -> Part:
            indices = axis.split(position := first + index + move)
            tests = [position < axis.size] if axis.size % extent else []
            tests = tests if stop is None else [position < stop]
            for label, size in zip(axis.labels, axis.sizes, strict=True):
                if label in operand.axes and operand.size(label) < size:
                    tests.append(indices[label] < operand.size(label))
            shift = 0
            if len(axis.labels) == 1:  # the move can stay a constant
                indices, shift = axis.split(first + index), move * operand.stride(axis.labels[0])
            offset, coordinates = summed(
                {**indices, **tile.batch} if is_outer else indices, is_outer
            )
            return Part(offset, shift, tests, coordinates)

        return part

    if operand is problem.left:
        outer = along(problem.rows, tile.row, tile.stop_row, tiling.rows)
    else:
        outer = along(problem.columns, tile.column, None, tiling.columns)
    depth = along(problem.depth, first_depth, tile.stop_depth, tiling.depth)
    return GlobalTile(
        array=array,
        transposed=operand.transposed,
        axes=(depth, outer) if operand.transposed else (outer, depth),
        lanes=lanes_of(operand, tiling),
        limits=[operand.size(window) for window in windows],
        reused=bool(windows) or operand.node.nbytes <= _SMALL_BYTES,
    )

"""Loading an operand with `cp.async`: every thread copies vectors from wherever they lie.

An element's address is a part from its row or column plus a part from its depth, and so is its
place in each window. The first part is worked out once a tile, and the second once a step.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from engine.base.dtypes import int32, int64
from engine.graph.contraction import Window
from engine.ir.builder import Builder
from engine.ir.program import Array, Value
from engine.targets.nvidia import ptx
from engine.targets.nvidia.kernels.problem import LINE, VECTOR, Axis, Operand
from engine.targets.nvidia.kernels.tiles import Slice

_VECTORS = LINE // VECTOR  # in a line
SMALL_BYTES = 32 << 10  # of an operand that stays in the first-level cache from tile to tile


class _Part(NamedTuple):
    offset: Value  # elements
    places: list[Value]  # in each window
    tests: list[Value]  # that the position is in range


def all_of(tests: Sequence[Value]) -> Value:
    return functools.reduce(operator.and_, tests)


class Gather:
    """Eight threads copy a line, so each thread keeps to one vector of some lines."""

    def __init__(
        self, k: Builder, operand: Operand, array: Array, layout: Slice, outer: Axis, depth: Axis
    ) -> None:
        self.k, self.operand, self.array, self.layout = k, operand, array, layout
        self.outer, self.depth = outer, depth
        self.windows = [axis for axis in operand.axes if isinstance(axis, Window)]
        self.reused = bool(self.windows) or operand.node.nbytes <= SMALL_BYTES
        thread, lines = k.thread(), k.kernel.threads // _VECTORS
        line, along = thread // _VECTORS, thread % _VECTORS * VECTOR
        # This thread's first element of the slice, and the distances to its others.
        self.first_outer, self.first_depth = (along, line) if layout.transposed else (line, along)
        self.outer_moves = range(0, layout.extent, LINE if layout.transposed else lines)
        self.depth_moves = range(0, LINE, lines if layout.transposed else LINE)
        self.offset = layout.offset(self.first_outer, self.first_depth).cast(int32)

    def aim(self, batch: Mapping[str, Value], origin: Value) -> None:
        """Choose the tile: its batch, and its first row or column."""
        start = self._sum(batch).offset
        start += sum(window.offset * self.operand.stride(window) for window in self.windows)
        self.source = self.k.address(self.array) + start.cast(int64) * 2
        self.outer_parts = [
            self._part(self.outer, origin + self.first_outer + move, self.layout.extent)
            for move in self.outer_moves
        ]

    def load(self, shared: Value, step: Value) -> None:
        """Start copying one step's slice to a shared address."""
        k, layout = self.k, self.layout
        for depth_move in self.depth_moves:
            depth = self._part(self.depth, step * LINE + self.first_depth + depth_move, LINE)
            for move, outer in zip(self.outer_moves, self.outer_parts, strict=True):
                tests = [k.const(1, int32).eq(1), *outer.tests, *depth.tests]
                for window, a, b in zip(self.windows, outer.places, depth.places, strict=True):
                    tests.append(k.below(a + window.offset + b, self.operand.size(window)))
                source = self.source + (outer.offset + depth.offset).cast(int64) * 2
                place = shared + layout.moved(self.offset, move, depth_move)
                is_whole = move + self.outer_moves.step <= layout.extent
                with k.when(is_whole or self.first_outer < layout.extent - move):
                    ptx.copy_async(k, place, source, all_of(tests), self.reused)

    def _part(self, axis: Axis, position: Value, tile_size: int) -> _Part:
        indices = axis.split(position)
        part = self._sum(indices)
        if axis.size % tile_size:
            part.tests.append(position < axis.size)
        for label, size in zip(axis.labels, axis.sizes, strict=True):
            if label in self.operand.axes and self.operand.size(label) < size:
                part.tests.append(indices[label] < self.operand.size(label))
        return part

    def _sum(self, indices: Mapping[str, Value]) -> _Part:
        offset = zero = self.k.const(0, self.k.index)
        places = []
        for axis in self.operand.axes:
            if isinstance(axis, Window):
                index = indices.get(axis.outer, zero) * axis.outer_step
                index += indices.get(axis.inner, zero) * axis.inner_step
                places.append(index)
            else:
                index = indices.get(axis, zero)
            offset += index * self.operand.stride(axis)
        return _Part(offset, places, [])

"""What a target does with a custom kernel's tiles, and how it does so with vectors and loops."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from engine.base.dtypes import DType, int64
from engine.base.opcodes import Op, neutral
from engine.ir.builder import Builder
from engine.ir.program import Value
from engine.ir.tiles.memory import GlobalTile, Padded, SharedTile
from engine.ir.tiles.transfers import read
from engine.kernels import scratch

Shape = tuple[int, int]
Content = Any  # a tile in memory, or whatever else a machine makes of one
Sources = Callable[[Value], Sequence[GlobalTile]]
_Formula = Callable[[Value, Value, int], Value]  # from a row, a column and the lanes
_LANES = 16


class TileMachine:
    """Each tile lies in the task's scratch space, and each operation is a loop of vectors.

    It also notes what a kernel uses, from which a machine for a block of threads is set up.
    """

    def __init__(self, k: Builder) -> None:
        self.k = k
        self.shapes: set[Shape] = set()  # of the tiles that are computed
        self.dots: set[tuple[DType, int]] = set()  # with their depth
        self.stages = 1  # the most that a pipeline asks for

    @contextlib.contextmanager
    def _each(self, shape: Shape, lanes: int) -> Iterator[tuple[Value, Value]]:
        with self.k.loop(0, shape[0]) as row, self.k.loop(0, shape[1], lanes) as column:
            yield row, column

    def _vector(self, tile: Content, row: Value, column: Value, lanes: int) -> Value:
        k, (line, along) = self.k, tile.by_lines(row, column)
        width = 1 if tile.transposed else lanes
        if isinstance(tile, GlobalTile):
            width = min(width, tile.lanes)
            accesses = tile.accesses(line, along, *tile.by_lines([0], range(0, lanes, width)))
            found = [read(k, tile.array, access, width) for *_, access in accesses]
        else:
            offset, moves = tile.offsets(line, along), range(0, lanes, width)
            found = [k.load(tile.array, offset(*tile.by_lines(0, n)), width) for n in moves]
        return found[0] if width == lanes else k.pack([x[n] for x in found for n in range(width)])

    def _fill(self, shape: Shape, element: _Formula, to: SharedTile | None = None) -> SharedTile:
        k, lanes = self.k, math.gcd(shape[1], _LANES)
        with self._each(shape, lanes) as (row, column):
            value = element(row, column, lanes)
            if to is None:
                array = k.shared(value.dtype, math.prod(shape))
                to = SharedTile(array=array, arrangement=Padded(value.dtype, *shape))
            value = k.fit(value.cast(to.array.dtype), to.array.dtype, lanes)
            k.store(to.array, row * shape[1] + column, value, lanes)
        return to

    def map(
        self, function: Callable[..., Value], shape: Shape, tiles: Sequence[tuple[Content, Shape]]
    ) -> Content:
        def element(row: Value, column: Value, lanes: int) -> Value:
            return function(
                *(self._vector(x, row % m, column % n, min(lanes, n)) for x, (m, n) in tiles)
            )

        self.shapes.update([shape, *(own for _, own in tiles)])
        return self._fill(shape, element)

    def numbers(self, shape: Shape) -> Content:
        """Of the rows or the columns of a vector, as int64."""
        self.shapes.add(shape)
        return self._fill(
            shape, lambda row, column, n: row + column + self.k.const(tuple(range(n)), int64)
        )

    def copy(self, tile: Content, shape: Shape, dtype: DType) -> SharedTile:
        """Into the fastest memory that all of the program can read."""
        return self._fill(shape, lambda *at: self._vector(tile, *at).cast(dtype))

    def reduce(self, combine: Op, tile: Content, shape: Shape) -> Content:
        k, lanes, dtype = self.k, math.gcd(shape[1], _LANES), tile.array.dtype

        def total(row: Value, *_: object) -> Value:
            part = k.variable(k.const(neutral(combine, dtype), dtype, lanes))
            with k.loop(0, shape[1], lanes) as column:
                part.set(k.apply(combine, part.get(), self._vector(tile, row, column, lanes)))
            return k.fold(combine, part.get())

        return self._fill((shape[0], 1), total)

    def variable(self, start: Content, shape: Shape, dtype: DType) -> Any:
        self.shapes.add(shape)
        return self.copy(start, shape, dtype)

    def read(self, variable: Any, shape: Shape) -> Content:
        return self.copy(variable, shape, variable.array.dtype)

    def write(self, variable: Any, tile: Content, shape: Shape) -> None:
        self._fill(shape, lambda *at: self._vector(tile, *at), variable)

    def dot(
        self, sums: Any, left: Content, right: Content, sizes: tuple[int, int, int], dtype: DType
    ) -> None:
        """`sizes` are the rows, the columns and the depth."""
        k, (rows, columns, depth), total = self.k, sizes, sums.array.dtype
        self.dots.add((dtype, depth))
        a, b = self.copy(left, (rows, depth), total), self.copy(right, (depth, columns), total)
        out, first, second = (scratch.Matrix(x.array, x.arrangement.length) for x in (sums, a, b))
        scratch.multiply(
            k, out, first, second, sizes, lambda x, at, _: x + k.load(sums.array, at, x.lanes)
        )

    def store(self, to: GlobalTile, tile: Content, shape: Shape) -> None:
        k = self.k
        self.shapes.add(shape)
        with self._each(shape, to.lanes) as (row, column):
            ((*_, access),) = to.accesses(row, column, [0], [0])
            with k.when(access.inside):
                vector = self._vector(tile, row, column, to.lanes)
                k.store(to.array, access.offset, vector.cast(to.array.dtype))

    @contextlib.contextmanager
    def pipeline(
        self, steps: Value, sources: Sources, shapes: Sequence[Shape], stages: int
    ) -> Iterator[tuple[Value, Sequence[Content]]]:
        """A loop, which gives each step and its tiles."""
        self.stages = max(self.stages, stages)
        with self.k.loop(0, steps) as step:
            yield step, sources(step)

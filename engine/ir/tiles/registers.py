"""Tiles in registers, the block of threads that holds them, and their elementwise arithmetic."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

from engine.base.dtypes import DType, int32, uint8
from engine.base.opcodes import Op
from engine.ir.builder import Builder
from engine.ir.butterfly import Butterfly
from engine.ir.launch import power_of_two
from engine.ir.program import Array, Operand, Value
from engine.ir.tiles.instructions import Grid, MatrixInstruction, Sums
from engine.ir.tiles.layout import Dimension, Layout


class ThreadBlock:
    """The threads that work on tiles together, and the instruction that their products use."""

    def __init__(self, k: Builder, instruction: MatrixInstruction, threads: int) -> None:
        self.k, self.instruction, self.threads = k, instruction, threads
        self.warp_size = max(k.target.warp, instruction.warp)
        self.thread = k.thread().cast(int32)
        self.lane = self.thread % self.warp_size
        warps = power_of_two(k.kernel.threads // self.warp_size)
        # The remainder changes nothing, but tells the optimizer the range.
        self.warp = k.uniform(self.thread // self.warp_size) % warps
        self._scratch: dict[int, Array] = {}
        self._butterfly = functools.cache(functools.partial(Butterfly, k))

    def first(self, dimension: Dimension) -> Value:
        """The index of this thread's first element."""
        return self.warps_first(dimension) + dimension.index(self.lane)

    def warps_first(self, dimension: Dimension) -> Value:
        return dimension.index(self.warp * self.warp_size)

    def positions(self, layout: Layout, dim: int, start: Operand = 0) -> Tile:
        """Each row's number, or with `dim` 1 each column's, as a vector."""
        first = self.first(layout[dim]) + start
        if dim == 0:
            return Tile(Layout(layout.rows), [[first + n] for n in layout.rows.offsets])
        return Tile(Layout(columns=layout.columns), [[first + n for n in layout.columns.offsets]])

    def scratch(self, nbytes: int, alignment: int) -> Array:
        """Shared memory that is free again after the next barrier."""
        if nbytes not in self._scratch:
            self._scratch[nbytes] = self.k.shared(uint8, nbytes, alignment)
        return self._scratch[nbytes]

    def barrier(self) -> None:
        """Afterwards the threads, and the matrix instruction, see all writes to shared memory."""
        if self.instruction.asynchrony:
            self.instruction.asynchrony.publish(self.k)
        self.k.barrier()

    def reduce(self, combine: Op, tile: Tile) -> Tile:
        """Each row's total."""
        return self.across(combine, tile.folded(combine), tile.layout.columns)

    def across(self, combine: Op, parts: Tile, columns: Dimension) -> Tile:
        """Each row's total, from the parts of the threads that share its `columns`."""
        vector = self.k.pack([part for (part,) in parts.grid])
        for size, stride in (digit for digit in columns.digits if digit.stride):
            vector = self._butterfly(stride, size)(combine, vector)
        return Tile(parts.layout, [[vector[n]] for n in range(vector.lanes)])


@dataclass(frozen=True)
class Tile:
    """This thread's elements. A tile with no rows or no columns is a vector, and broadcasts."""

    layout: Layout
    grid: Grid

    @property
    def dtype(self) -> DType:
        return self.grid[0][0].dtype

    def folded(self, combine: Op) -> Tile:
        """This thread's part of each row's total."""
        k = self.grid[0][0].builder
        return Tile(Layout(self.layout.rows), [[k.fold(combine, k.pack(row))] for row in self.grid])

    def packed(self, dtype: DType) -> Tile:
        """Rounded to `dtype`, with neighbours together in 32-bit words where they are narrower."""
        k, count = self.grid[0][0].builder, 32 // dtype.bits
        if count <= 1:
            return elementwise(lambda x: x.cast(dtype), self)
        starts = range(0, len(self.grid[0]), count)
        words = [
            [k.pack(row[n : n + count]).cast(dtype).bitcast(int32) for n in starts]
            for row in self.grid
        ]
        return Tile(self.layout, words)

    def __add__(self, other: Tile | Operand) -> Tile:
        return elementwise(Value.__add__, self, other)

    def __sub__(self, other: Tile | Operand) -> Tile:
        return elementwise(Value.__sub__, self, other)

    def __mul__(self, other: Tile | Operand) -> Tile:
        return elementwise(Value.__mul__, self, other)


def elementwise(function: Callable[..., Value], *operands: Tile | Operand) -> Tile:
    tiles = [operand for operand in operands if isinstance(operand, Tile)]
    tallest = max(tiles, key=lambda tile: tile.layout.rows.size)
    widest = max(tiles, key=lambda tile: tile.layout.columns.size)

    def element(x: Tile | Operand, row: int, column: int) -> Operand:
        return x.grid[row % len(x.grid)][column % len(x.grid[0])] if isinstance(x, Tile) else x

    grid = [
        [
            function(*(element(x, row, column) for x in operands))
            for column in range(len(widest.grid[0]))
        ]
        for row in range(len(tallest.grid))
    ]
    return Tile(Layout(tallest.layout.rows, widest.layout.columns), grid)


def full(layout: Layout, value: Value) -> Tile:
    return Tile(layout, [[value] * len(layout.columns.offsets)] * len(layout.rows.offsets))


@dataclass(frozen=True)
class TileVariable:
    """A tile that can be assigned, as a product's sums are."""

    layout: Layout
    grid: Sums

    @staticmethod
    def of(start: Tile) -> TileVariable:
        return TileVariable(
            start.layout, [[x.builder.variable(x) for x in row] for row in start.grid]
        )

    def get(self) -> Tile:
        return Tile(self.layout, [[variable.get() for variable in row] for row in self.grid])

    def set(self, tile: Tile) -> None:
        for variables, values in zip(self.grid, tile.grid, strict=True):
            for variable, value in zip(variables, values, strict=True):
                variable.set(value)

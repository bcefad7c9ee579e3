"""How a problem is cut into tiles, the order in which they are taken, and their form on chip."""

from __future__ import annotations

from dataclasses import dataclass

from engine.base.expr import ceil_div, round_up
from engine.ir.builder import Builder
from engine.ir.program import Value
from engine.targets.nvidia.kernels.problem import LINE, VECTOR, Problem

WARP, GROUP = 32, 128  # threads
REGISTER_FILE = 65536  # registers of a multiprocessor
LEAST_SPARE_REGISTERS, AMPLE_REGISTERS = 48, 72  # of a thread, for a light epilogue and a heavy one
LINE_BYTES, VECTOR_BYTES = 2 * LINE, 2 * VECTOR
PANEL_BYTES = LINE * LINE_BYTES
SWIZZLE_BYTES = 8 * LINE_BYTES  # after which the swizzle repeats
_BAND = 8  # column tiles that are swept down the rows together, so that they stay in the L2 cache


@dataclass(frozen=True)
class Tiling:
    rows: int  # of a tile
    columns: int
    row_warps: int  # that share a tile's rows
    column_warps: int
    stages: int  # steps whose operands shared memory holds at once
    resident: int = 1  # blocks on a multiprocessor
    splits: int = 1  # parts of the depth

    @property
    def warps(self) -> int:
        return self.row_warps * self.column_warps

    @property
    def sums(self) -> int:
        """Registers in which each multiplying thread accumulates."""
        return self.rows * self.columns // (WARP * self.warps)


@dataclass(frozen=True)
class Tile:
    """One block's piece of work. `part` counts through [splits, *batch]."""

    part: Value
    batch: dict[str, Value]
    row: Value
    column: Value
    first_step: Value
    stop_step: Value


@dataclass(frozen=True)
class Schedule:
    """Numbers the tiles, so that those under way at one time share their operands."""

    problem: Problem
    tiling: Tiling

    @property
    def down(self) -> int:
        return ceil_div(self.problem.rows.size, self.tiling.rows)

    @property
    def across(self) -> int:
        return ceil_div(self.problem.columns.size, self.tiling.columns)

    @property
    def count(self) -> int:
        return self.tiling.splits * self.problem.batch.size * self.down * self.across

    @property
    def steps(self) -> int:
        """Of every split but perhaps the last."""
        return ceil_div(self.problem.steps, self.tiling.splits)

    def tile(self, k: Builder, number: Value) -> Tile:
        problem, tiling = self.problem, self.tiling
        number %= self.count  # tells the optimizer its range
        part, within = number // (self.down * self.across), number % (self.down * self.across)
        band = self.across if self.across < 2 * _BAND else _BAND
        first, place = within // (band * self.down) * band, within % (band * self.down)
        down, across = place // band, place % band
        if rest := self.across % band:
            is_last = first.eq(self.across - rest)
            down = k.where(is_last, place // rest, down)
            across = k.where(is_last, place % rest, across)
        start = part // problem.batch.size * self.steps
        return Tile(
            part,
            problem.batch.split(part % problem.batch.size),
            down * tiling.rows,
            (first + across) * tiling.columns,
            start,
            k.minimum(start + self.steps, problem.steps),
        )


def swizzled(line: Value, vector: Value) -> Value:
    """The byte offset of a vector in lines of 128 bytes, as Hopper's hardware places it.

    The same vector of eight lines in a row then covers all banks.
    """
    return line * LINE_BYTES + (vector ^ line % 8) * VECTOR_BYTES


@dataclass(frozen=True)
class Slice:
    """One step of one operand in shared memory: `extent` rows or columns, by a line of depth.

    Lines run along the depth. If `transposed`, they run along the extent, in square panels.
    """

    extent: int
    transposed: bool

    @property
    def panels(self) -> int:
        return ceil_div(self.extent, LINE)

    @property
    def nbytes(self) -> int:
        if self.transposed:
            return self.panels * PANEL_BYTES
        return round_up(self.extent * LINE_BYTES, SWIZZLE_BYTES)

    def offset(self, outer: Value, depth: Value) -> Value:
        """Of the vector that starts at this element."""
        if self.transposed:
            return outer // LINE * PANEL_BYTES + swizzled(depth, outer % LINE // VECTOR)
        return swizzled(outer, depth // VECTOR)

    def moved(self, offset: Value, outer: int, depth: int) -> Value:
        """An offset some multiples of 8 further on. Along a line, the addition must not carry."""
        lines, along = (outer // LINE * LINE + depth, outer) if self.transposed else (outer, depth)
        return (offset ^ 2 * (along % LINE)) + lines * LINE_BYTES

    def start(self, outer: int, depth: int) -> int:
        """The offset of an element before the swizzle, which is how wgmma is told of it."""
        if self.transposed:
            return outer // LINE * PANEL_BYTES + depth * LINE_BYTES
        return outer * LINE_BYTES + 2 * depth

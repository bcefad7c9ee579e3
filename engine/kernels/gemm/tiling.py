"""How a product is cut into tiles, and the order in which they are taken."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from engine.base.expr import ceil_div
from engine.ir.builder import Builder
from engine.ir.program import Array, Value
from engine.ir.tiles.instructions import MatrixInstruction
from engine.ir.tiles.layout import Layout
from engine.kernels.gemm.problem import Problem

_BAND = 8  # column tiles that are swept down the rows together, so that they stay in the L2 cache


class Tiling(NamedTuple):
    instruction: MatrixInstruction
    rows: int  # of a tile
    columns: int
    down: int  # groups of the instruction's threads that share a tile's rows
    across: int
    depth: int  # of a step
    stages: int = 2  # steps whose operands shared memory holds at once
    resident: int = 1  # blocks on a multiprocessor
    splits: int = 1  # parts of the depth (split-K)

    @property
    def threads(self) -> int:
        """That multiply."""
        return self.down * self.across * self.instruction.threads

    @property
    def sums(self) -> int:
        """Of each thread."""
        return self.rows * self.columns // self.threads

    @property
    def short_sums(self) -> int:
        """That a thread has beside those while it multiplies, if they are promoted."""
        instruction = self.instruction
        slab = instruction.sums.rows.size * self.columns // (self.across * instruction.threads)
        return slab if instruction.promoted else 0

    @property
    def layout(self) -> Layout:
        return self.instruction.tiled(self.rows, self.columns, self.down, self.across)


class WorkTile(NamedTuple):
    """One block's piece of work. `part` counts through [splits, *batch]."""

    part: Value
    batch: dict[str, Value]
    row: Value
    column: Value
    first_step: Value
    stop_step: Value
    # Of a grouped product, whose groups cut either the rows or the depth:
    stop_row: Value | None = None
    first_depth: Value | int = 0
    stop_depth: Value | None = None


class Schedule:
    """Numbers the tiles, so that those under way at one time share their operands."""

    def __init__(self, problem: Problem, tiling: Tiling) -> None:
        self.problem, self.tiling = problem, tiling
        self.down = ceil_div(problem.rows.size, tiling.rows)
        self.across = ceil_div(problem.columns.size, tiling.columns)
        self.count = tiling.splits * problem.batch.size * self.down * self.across
        self.all_steps = ceil_div(problem.depth.size, tiling.depth)
        self.steps = ceil_div(self.all_steps, tiling.splits)  # of every split but perhaps the last

    def stop(self, k: Builder, operands: Sequence[Array]) -> Value | None:
        return k.load(operands[2], 0).cast(k.index) if self.problem.product.bound else None

    def tile(self, k: Builder, number: Value, stop: Value | None = None) -> WorkTile:
        """Past the product's bound, which is `stop`, a tile takes just one step."""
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
        end = k.minimum(start + self.steps, self.all_steps)
        if stop is not None and (bound := problem.product.bound):
            of_rows = k.where(down * tiling.rows < stop, end, 0)
            needed = of_rows if bound.of_rows else (stop + tiling.depth - 1) // tiling.depth
            end = k.minimum(end, k.maximum(needed, start + 1))
        return WorkTile(
            part,
            problem.batch.split(part % problem.batch.size),
            down * tiling.rows,
            (first + across) * tiling.columns,
            start,
            end,
        )

"""From sums in registers to the epilogue, by way of shared memory.

A lane holds its sums in scattered pairs. So a warp writes a piece of 16 lines to shared memory, and
reads it back in vectors that lie side by side, which makes the epilogue's accesses coalesce.
Finished sums go through already rounded to the product's type; partial ones stay in float32.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from engine.dtypes import DType, float32, int32
from engine.ir.builder import Builder
from engine.ir.program import Array, Value, Variable
from engine.kernels.nvidia import ptx
from engine.kernels.nvidia.gather import all_of
from engine.kernels.nvidia.multipliers import SLAB, Fragments
from engine.kernels.nvidia.problem import Problem
from engine.kernels.nvidia.tiles import LINE_BYTES, VECTOR_BYTES, WARP, Tile, Tiling, swizzled
from engine.kernels.template import Epilogue

PIECE_BYTES = SLAB * LINE_BYTES
_UNROLL = 4


def _piece_columns(tiling: Tiling) -> int:
    return min(LINE_BYTES // (4 if tiling.splits > 1 else 2), tiling.columns // tiling.column_warps)


def piece_count(tiling: Tiling) -> int:
    """Of each warp."""
    across = -(-tiling.columns // (tiling.column_warps * _piece_columns(tiling)))
    return tiling.rows // (SLAB * tiling.row_warps) * across


class Drain:
    """`area` is shared memory for pieces, and a `slot` is a piece's place in it."""

    def __init__(
        self, k: Builder, problem: Problem, fragments: Fragments, area: Array, epilogue: Epilogue
    ) -> None:
        self.k, self.problem, self.fragments, self.epilogue = k, problem, fragments, epilogue
        tiling = fragments.tiling
        self.dtype: DType = float32 if tiling.splits > 1 else problem.product.dtype
        self.area = area.viewed_as(self.dtype)
        self.columns, self.pieces = _piece_columns(tiling), piece_count(tiling)
        self.across = self.pieces // fragments.slabs
        self.lane = k.thread().cast(int32) % WARP

    def run(self, tile: Tile, warp: Value, sums: Sequence[Sequence[Variable]]) -> None:
        """Take a warp's pieces through its one slot. The loop keeps the epilogue's code single."""
        k = self.k
        with k.loop(k.const(0, int32), self.pieces) as piece:
            for number in range(self.pieces):
                with k.when(self.pieces == 1 or piece.eq(number)):
                    self.write(warp, sums, number)
            ptx.sync_warp(k)
            self.finish(warp, tile, warp, piece)
            ptx.sync_warp(k)

    def write(self, slot: Value, sums: Sequence[Sequence[Variable]], piece: int) -> None:
        k, lane = self.k, self.lane
        slab, first = piece // self.across, piece % self.across * self.columns // 2
        values = [variable.get() for variable in sums[slab][first : first + self.columns // 2]]
        pairs = list(zip(values[::2], values[1::2], strict=True))
        start = k.address(self.area) + slot * PIECE_BYTES
        if self.dtype is not float32 and self.fragments.by_groups:
            offset = swizzled(lane % SLAB, lane // SLAB)
            for n in range(0, len(pairs), 4):
                matrices = [ptx.round_pair(k, *pair, self.dtype) for pair in pairs[n : n + 4]]
                ptx.store_matrices(k, start + (offset ^ n // 2 * VECTOR_BYTES), matrices)
            return
        size = self.dtype.itemsize
        byte = lane % 4 * 2 * size
        offset = swizzled(lane // 4, byte // VECTOR_BYTES) + byte % VECTOR_BYTES
        for n, pair in enumerate(pairs):
            words = pair if self.dtype is float32 else [ptx.round_pair(k, *pair, self.dtype)]
            ptx.store_shared(
                k, start + (offset ^ n // 2 * 8 * size) + n % 2 * 8 * LINE_BYTES, words
            )

    def finish(self, slot: Value, tile: Tile, warp: Value, piece: Value) -> None:
        """Run the epilogue on a piece that `warp` wrote. Any warp may do so."""
        k, fragments, size = self.k, self.fragments, self.dtype.itemsize
        product = self.problem.product
        lanes = math.gcd(product.size(product.columns), VECTOR_BYTES // size)
        in_line = self.columns // lanes
        first_row, first_column = fragments.origin(warp)
        first_row += piece // self.across * fragments.slab_distance
        left = piece % self.across * self.columns
        rounds = -(-SLAB * in_line // WARP)
        with k.loop(k.const(0, int32), rounds, unroll=min(rounds, _UNROLL)) as turn:
            vector = turn * WARP + self.lane
            line, along = vector // in_line, vector % in_line * lanes
            byte = along * size
            offset = swizzled(line % SLAB, byte // VECTOR_BYTES) + byte % VECTOR_BYTES
            sums = k.load(self.area, (slot * PIECE_BYTES + offset) // size, lanes, lanes)
            tests = [line < SLAB] if SLAB * in_line % WARP else []
            if fragments.columns % self.columns:
                tests.append(left + along < fragments.columns)
            row, column = first_row + line, first_column + left + along
            self._apply(tile, tile.row + row, tile.column + column, sums, tests)

    def _apply(
        self, tile: Tile, row: Value, column: Value, sums: Value, tests: list[Value]
    ) -> None:
        problem, product, tiling = self.problem, self.problem.product, self.fragments.tiling
        rows, columns = product.size(product.rows), product.size(product.columns)
        row, is_real = problem.result_row(row)
        if problem.rows.size != rows or rows % (tiling.rows * tiling.cluster):
            tests = [*tests, *is_real]
        if columns % tiling.columns:
            tests = [*tests, column < columns]
        with self.k.when(not tests or all_of(tests)):
            self.epilogue(tile.part * rows + row, column, sums.cast(float32), sums.lanes)

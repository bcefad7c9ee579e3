"""From sums in registers to the epilogue, by way of shared memory.

A lane holds its sums in scattered pairs. So a warp writes a piece of them to shared memory, a row
to a line, and it is read back in vectors that lie side by side: the epilogue's accesses coalesce.
Finished sums go through already rounded to the product's type; partial ones stay in float32.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

from engine.base.dtypes import float32, int32
from engine.base.expr import ceil_div
from engine.ir.builder import Builder
from engine.ir.program import Array, Value, Variable
from engine.kernels.gemm import epilogues
from engine.kernels.gemm.template import Epilogue
from engine.targets.nvidia import ptx
from engine.targets.nvidia.kernels.gather import all_of
from engine.targets.nvidia.kernels.multipliers import SLAB, Fragments
from engine.targets.nvidia.kernels.problem import Problem
from engine.targets.nvidia.kernels.tiles import LINE_BYTES, VECTOR_BYTES, WARP, Tile, swizzled

_UNROLL = 4


class Pieces:
    """How a warp's sums are cut. In a round, each lane takes one vector of a piece."""

    def __init__(self, problem: Problem, fragments: Fragments) -> None:
        self.fragments, product = fragments, problem.product
        self.dtype = float32 if fragments.tiling.splits > 1 else product.dtype
        size = self.dtype.itemsize
        self.lanes = math.gcd(product.size(product.columns), VECTOR_BYTES // size)  # of a vector
        self.columns = min(LINE_BYTES // size, fragments.columns)
        self.vectors = self.columns // self.lanes  # in a line
        # Two slabs go together where one would leave half a round empty.
        self.slabs = 2 if self.vectors % 2 and not fragments.slabs % 2 else 1
        self.lines = self.slabs * SLAB
        self.nbytes = self.lines * LINE_BYTES
        self.across = ceil_div(fragments.columns, self.columns)
        self.count = fragments.slabs // self.slabs * self.across
        self.rounds = ceil_div(self.lines * self.vectors, WARP)

    def rounds_at_once(self, weight: epilogues.EpilogueCost) -> int:
        """Light rounds overlap their waits. Heavy ones would overflow the instruction cache."""
        return (
            1 if weight.is_heavy else max(n for n in range(1, _UNROLL + 1) if not self.rounds % n)
        )


class Drain:
    """`area` is shared memory for pieces, and a `slot` is a piece's place in it.

    A `share` is as many rounds of a piece as run at once.
    """

    def __init__(
        self, k: Builder, problem: Problem, pieces: Pieces, area: Array, epilogue: Epilogue
    ) -> None:
        self.k, self.problem, self.pieces, self.epilogue = k, problem, pieces, epilogue
        self.area = area.viewed_as(pieces.dtype)
        self.weight = epilogues.measure(k, epilogue, pieces.lanes)
        self.shares = pieces.rounds // pieces.rounds_at_once(self.weight)  # of a piece
        self.lane = k.thread().cast(int32) % WARP

    def run(self, tile: Tile, warp: Value, sums: Sequence[Sequence[Variable]]) -> None:
        """Take a warp's pieces through its one slot. The loop keeps the epilogue's code single."""
        k, count = self.k, self.pieces.count
        with k.loop(k.const(0, int32), count) as piece:
            for number in range(count):
                with k.when(count == 1 or piece.eq(number)):
                    self.write(warp, sums, number)
            ptx.sync_warp(k)
            with k.loop(k.const(0, int32), self.shares) as share:
                self.finish(warp, tile, warp, piece, share)
            ptx.sync_warp(k)

    def write(self, slot: Value, sums: Sequence[Sequence[Variable]], piece: int) -> None:
        pieces = self.pieces
        down, across = divmod(piece, pieces.across)
        start, count = self.k.address(self.area) + slot * pieces.nbytes, pieces.columns // 2
        for slab in range(pieces.slabs):
            values = [x.get() for x in sums[down * pieces.slabs + slab][across * count :][:count]]
            pairs = list(zip(values[::2], values[1::2], strict=True))
            self._write_slab(start + slab * SLAB * LINE_BYTES, pairs)

    def _write_slab(self, start: Value, pairs: Sequence[tuple[Value, Value]]) -> None:
        k, lane, dtype = self.k, self.lane, self.pieces.dtype
        if dtype is not float32 and self.pieces.fragments.by_groups:
            offset = swizzled(lane % SLAB, lane // SLAB)
            for n in range(0, len(pairs), 4):
                matrices = [ptx.round_pair(k, *pair, dtype) for pair in pairs[n : n + 4]]
                ptx.store_matrices(k, start + (offset ^ n // 2 * VECTOR_BYTES), matrices)
            return
        offset = self._offset(lane // 4, lane % 4 * 2)
        for n, pair in enumerate(pairs):
            words = pair if dtype is float32 else [ptx.round_pair(k, *pair, dtype)]
            place = (offset ^ n // 2 * 8 * dtype.itemsize) + n % 2 * 8 * LINE_BYTES
            ptx.store_shared(k, start + place, words)

    def _offset(self, line: Value, along: Value) -> Value:
        """Of an element in a piece, in bytes."""
        byte = along * self.pieces.dtype.itemsize
        return swizzled(line, byte // VECTOR_BYTES) + byte % VECTOR_BYTES

    def finish(self, slot: Value, tile: Tile, warp: Value, piece: Value, share: Value) -> None:
        """Run the epilogue on a share of a piece that `warp` wrote. Any warp may do so."""
        k, pieces, lanes = self.k, self.pieces, self.pieces.lanes
        rounds = pieces.rounds // self.shares
        with k.loop(k.const(0, int32), rounds, unroll=rounds) as turn:
            vector = (share * rounds + turn) * WARP + self.lane
            line, along = vector // pieces.vectors, vector % pieces.vectors * lanes
            offset = slot * pieces.nbytes + self._offset(line % pieces.lines, along)
            sums = k.load(self.area, offset // pieces.dtype.itemsize, lanes, lanes)
            with (
                k.when(not pieces.lines * pieces.vectors % WARP or line < pieces.lines),
                self._result(tile, warp, piece, line, along) as (row, column),
            ):
                self.epilogue(row, column, sums.cast(float32), lanes)

    def prefetch(self, tile: Tile, first: Value, stop: Value | int, step: int = 1) -> None:
        """Send for the epilogue's inputs to some pieces, which are numbered warp by warp."""
        if not self.weight.loaded_bytes:
            return
        k, pieces = self.k, self.pieces
        with k.loop(first, stop, step) as number:
            line = self.lane % pieces.lines
            along = self.lane // pieces.lines * (pieces.vectors - 1) * pieces.lanes  # both ends
            warp, piece = number // pieces.count, number % pieces.count
            with self._result(tile, warp, piece, line, along) as (row, column):
                epilogues.prefetch(k, self.epilogue, row, column, pieces.lanes)

    @contextlib.contextmanager
    def _result(
        self, tile: Tile, warp: Value, piece: Value, line: Value, along: Value
    ) -> Iterator[tuple[Value, Value]]:
        """The epilogue's row and column for an element of a piece. Padding skips the block."""
        problem, product, pieces = self.problem, self.problem.product, self.pieces
        fragments, tiling = pieces.fragments, pieces.fragments.tiling
        rows, columns = product.size(product.rows), product.size(product.columns)
        first_row, first_column = fragments.origin(warp)
        slab = piece // pieces.across * pieces.slabs + line // SLAB
        row = tile.row + first_row + slab * fragments.slab_distance + line % SLAB
        along += piece % pieces.across * pieces.columns
        column = tile.column + first_column + along
        row, tests = problem.result_row(row)
        if problem.rows.size == rows and not rows % tiling.rows:
            tests = []
        if fragments.columns % pieces.columns:
            tests.append(along < fragments.columns)
        if columns % tiling.columns:
            tests.append(column < columns)
        with self.k.when(not tests or all_of(tests)):
            yield tile.part * rows + row, column

"""From a tile's sums to the epilogue, in vectors that lie side by side.

A matrix unit leaves each thread with scattered pairs. So a warp writes a piece of its sums to
shared memory, a row to a line, and reads it back in vectors. Finished sums go through already
rounded to the product's type; partial ones stay in float32.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial

from engine.base.dtypes import int32
from engine.base.expr import ceil_div
from engine.ir.builder import Builder
from engine.ir.program import Array, Value
from engine.ir.tiles.layout import Digit, Dimension, Layout
from engine.ir.tiles.memory import LINE_BYTES, VECTOR_BYTES, SharedTile, Swizzled, all_of
from engine.ir.tiles.registers import ThreadBlock, Tile, TileVariable
from engine.ir.tiles.transfers import store_shared
from engine.kernels.gemm import epilogues
from engine.kernels.gemm.problem import Problem
from engine.kernels.gemm.template import Epilogue
from engine.kernels.gemm.tiling import Tiling, WorkTile

_UNROLL = 4


def prepare(
    block: ThreadBlock,
    problem: Problem,
    tiling: Tiling,
    tile: WorkTile,
    epilogue: Epilogue,
    area: Array,
) -> Callable[[TileVariable], None]:
    """Gives what finishes a block's only tile. It may overwrite shared memory from `area` on."""
    k, instruction = block.k, tiling.instruction
    if instruction.sums.columns.run * instruction.total.itemsize >= VECTOR_BYTES:
        return partial(_from_registers, block, problem, tiling, tile, epilogue)
    pieces = Pieces(problem, tiling)
    k.kernel.shared_bytes = max(k.kernel.shared_bytes, area.position + pieces.warps * pieces.nbytes)
    drain = Drain(block, problem, pieces, area, epilogue)
    drain.prefetch(tile, block.warp * pieces.count, (block.warp + 1) * pieces.count)

    def finish(sums: TileVariable) -> None:
        k.barrier()
        drain.run(tile, sums)

    return finish


@contextlib.contextmanager
def _result(
    problem: Problem, tiling: Tiling, tile: WorkTile, row: Value, column: Value, tests: list[Value]
) -> Iterator[tuple[Value, Value]]:
    """The epilogue's row and column for an element of a tile. Padding skips the block."""
    rows, columns = map(problem.product.size, (problem.product.rows, problem.product.columns))
    (row, real), column = problem.result_row(tile.row + row), tile.column + column
    if tile.stop_row is not None:
        tests += [row < tile.stop_row]
    elif problem.rows.size != rows or rows % tiling.rows:
        tests += real
    tests += [column < columns] if columns % tiling.columns else []
    with row.builder.when(all_of(tests)):
        yield tile.part * rows + row, column


def _from_registers(
    block: ThreadBlock,
    problem: Problem,
    tiling: Tiling,
    tile: WorkTile,
    epilogue: Epilogue,
    sums: TileVariable,
) -> None:
    """A loop cannot index registers, so the sums move up a queue. It keeps the epilogue single."""
    k, (rows, columns), run = block.k, sums.layout, sums.layout.columns.run
    lanes, across = math.gcd(problem.product.size(problem.product.columns), run), len(sums.grid[0])
    queue = [
        k.variable(k.pack(row[n : n + run]))
        for row in sums.get().grid
        for n in range(0, across, run)
    ]
    with k.loop(k.const(0, int32), len(queue) * run, run) as number:
        row = rows.index(block.thread, number // across)
        first = columns.index(block.thread, number % across)
        with k.loop(k.const(0, int32), run, lanes) as lane:
            head = queue[0].get()
            with _result(problem, tiling, tile, row, first + lane, []) as place:
                epilogue(*place, head[:lanes], lanes)
            queue[0].set(k.select([head], [(n + lanes) % run for n in range(run)]))
        for ahead, behind in itertools.pairwise(queue):
            ahead.set(behind.get())


class Pieces:
    """How a warp's sums are cut. In a round, each lane takes one vector of a piece.

    A slab is the rows that a warp has of one instruction.
    """

    def __init__(self, problem: Problem, tiling: Tiling) -> None:
        product, instruction, warp = problem.product, tiling.instruction, tiling.instruction.warp
        self.tiling, self.warps = tiling, tiling.threads // warp
        self.dtype = instruction.total if tiling.splits > 1 else product.dtype
        size, self.width = self.dtype.itemsize, tiling.columns // tiling.across  # of a warp
        self.lanes = math.gcd(product.size(product.columns), VECTOR_BYTES // size)  # of a vector
        self.columns = min(LINE_BYTES // size, self.width)
        self.vectors = self.columns // self.lanes  # in a line
        self.slab = instruction.sums.rows.size * warp // instruction.threads
        slabs = tiling.rows // (tiling.down * instruction.sums.rows.size)
        # Two slabs go together where one would leave half a round empty.
        self.slabs = 2 if self.vectors % 2 and not slabs % 2 else 1
        self.lines = self.slabs * self.slab
        self.nbytes = self.lines * LINE_BYTES
        self.across = ceil_div(self.width, self.columns)
        self.count = slabs // self.slabs * self.across
        self.rounds = ceil_div(self.lines * self.vectors, warp)

    def rounds_at_once(self, cost: epilogues.EpilogueCost) -> int:
        """Light rounds overlap their waits. Heavy ones would overflow the instruction cache."""
        return 1 if cost.is_heavy else max(n for n in range(1, _UNROLL + 1) if not self.rounds % n)


class Drain:
    """`area` is shared memory for pieces, and a `slot` is a piece's place in it.

    A `share` is as many rounds of a piece as run at once.
    """

    def __init__(
        self, block: ThreadBlock, problem: Problem, pieces: Pieces, area: Array, epilogue: Epilogue
    ) -> None:
        self.block, self.problem, self.pieces, self.epilogue = block, problem, pieces, epilogue
        self.k: Builder = block.k
        arrangement = Swizzled(pieces.dtype, pieces.lines, pieces.columns)
        self.area = SharedTile(array=area.viewed_as(pieces.dtype), arrangement=arrangement)
        self.cost = epilogues.measure(self.k, epilogue, pieces.lanes, block.instruction.total)
        self.shares = pieces.rounds // pieces.rounds_at_once(self.cost)  # of a piece

    def run(self, tile: WorkTile, sums: TileVariable) -> None:
        """Take a warp's pieces through its one slot. The loop keeps the epilogue's code single."""
        k, count, warp = self.k, self.pieces.count, self.block.warp
        with k.loop(k.const(0, int32), count) as piece:
            for number in range(count):
                with k.when(count == 1 or piece.eq(number)):
                    self.write(warp, sums, number)
            k.warp_barrier()
            with k.loop(k.const(0, int32), self.shares) as share:
                self.finish(warp, tile, warp, piece, share)
            k.warp_barrier()

    def write(self, slot: Value, sums: TileVariable, piece: int) -> None:
        block, pieces, (rows, columns) = self.block, self.pieces, self.block.instruction.sums
        down, across = divmod(piece, pieces.across)
        height, width = len(rows.offsets), pieces.columns // columns.size * len(columns.offsets)
        own_rows = Dimension(tuple(x for x in rows.digits if x.stride < block.warp_size))
        for slab in range(pieces.slabs):
            grid = sums.grid[(down * pieces.slabs + slab) * height :][:height]
            values = [[x.get() for x in row[across * width :][:width]] for row in grid]
            repeats = Digit(len(values[0]) // len(columns.offsets))
            part = Tile(Layout(own_rows, columns.inside(repeats)), values)
            to = self.area.slot(slot).at(slab * pieces.slab, 0)
            if block.instruction.store and pieces.dtype.is_half:
                block.instruction.store(block.lane, to, part.packed(pieces.dtype).grid)
            else:
                store_shared(block, to, part)

    def finish(self, slot: Value, tile: WorkTile, warp: Value, piece: Value, share: Value) -> None:
        """Run the epilogue on a share of a piece that `warp` wrote. Any warp may do so."""
        k, block, pieces, lanes = self.k, self.block, self.pieces, self.pieces.lanes
        rounds = pieces.rounds // self.shares
        with k.loop(k.const(0, int32), rounds, unroll=rounds) as turn:
            vector = (share * rounds + turn) * block.warp_size + block.lane
            line, along = vector // pieces.vectors, vector % pieces.vectors * lanes
            offset = self.area.slot(slot).offsets(line % pieces.lines, along)(0, 0)
            sums = k.load(self.area.array, offset, lanes, lanes)
            with (
                k.when(not pieces.lines * pieces.vectors % block.warp_size or line < pieces.lines),
                self._result(tile, warp, piece, line, along) as (row, column),
            ):
                self.epilogue(row, column, sums.cast(block.instruction.total), lanes)

    def prefetch(self, tile: WorkTile, first: Value, stop: Value | int, step: int = 1) -> None:
        """Send for the epilogue's inputs to some pieces, which are numbered warp by warp."""
        if not self.cost.loaded_bytes:
            return
        k, pieces, lane = self.k, self.pieces, self.block.lane
        with k.loop(first, stop, step) as number:
            along = lane // pieces.lines * (pieces.vectors - 1) * pieces.lanes  # both ends
            warp, piece = number // pieces.count, number % pieces.count
            with self._result(tile, warp, piece, lane % pieces.lines, along) as (row, column):
                total = self.block.instruction.total
                epilogues.prefetch(k, self.epilogue, row, column, pieces.lanes, dtype=total)

    def _result(
        self, tile: WorkTile, warp: Value, piece: Value, line: Value, along: Value
    ) -> contextlib.AbstractContextManager[tuple[Value, Value]]:
        pieces, tiling, thread = self.pieces, self.pieces.tiling, warp * self.block.warp_size
        rows, columns = tiling.layout
        slab = piece // pieces.across * pieces.slabs + line // pieces.slab
        row = rows.index(thread) + slab * tiling.instruction.sums.rows.size + line % pieces.slab
        along += piece % pieces.across * pieces.columns
        tests = [along < pieces.width] if pieces.width % pieces.columns else []
        return _result(self.problem, tiling, tile, row, columns.index(thread) + along, tests)

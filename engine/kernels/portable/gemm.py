"""A block multiplies two panels in shared memory while it fetches the next two into registers."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from engine.base.dtypes import widened
from engine.ir.builder import Builder
from engine.ir.program import Array, Operand, Value, Variable
from engine.kernels.gemm.template import Epilogue, Product, Template
from engine.kernels.portable.operands import VECTOR_BYTES, Side, advance, extent
from engine.kernels.portable.tiles import SKEW_ROOM, Schedule

_BANKS = 32
_WARP = 32  # only speed depends on these two


class _Fetched(NamedTuple):
    """A vector on its way from memory. Nothing touches it until it is staged, so it can be late."""

    vector: Value
    inside: Value | None  # where this is false, the vector stands for zeros


class _Panel:
    """A step's part of one operand, [depth, width] in shared memory, in two alternating stages."""

    def __init__(
        self, k: Builder, side: Side, array: Array, width: int, schedule: Schedule
    ) -> None:
        self.k, self.side, self.array, self.width = k, side, array, width
        self.dtype = widened(array.dtype)
        self.run = VECTOR_BYTES // self.dtype.itemsize
        depth, threads = schedule.depth, schedule.tile.threads
        self.lanes = min(side.lanes, width * depth // threads)
        self.stage_size = depth * width + SKEW_ROOM
        self.shared = k.shared(self.dtype, 2 * self.stage_size)
        # Threads that transpose a vector write to lines `lanes` apart; those start in other banks.
        self.skew = max(_BANKS * self.lanes // depth, self.run) if side.along_depth else 0
        fast, slow = (depth, width) if side.along_depth else (width, depth)
        across, thread = fast // self.lanes, k.thread()
        along, first = thread % across * self.lanes, thread // across
        lines = [first + line for line in range(0, slow, threads // across)]
        # The (outer, depth) place in the panel of each vector that this thread moves.
        self.places = [(line, along) if side.along_depth else (along, line) for line in lines]

    def aim(self, batch: Value, start: Value) -> list[list[Value]]:
        """The position of each place at depth 0. Those past the edge repeat the last in range."""
        k, side = self.k, self.side
        origin = advance([k.const(x, k.index) for x in side.origin], side.batch, batch)
        size = extent(side.outer)
        last = size - (1 if side.along_depth else self.lanes)
        outers = [start + outer for outer, _ in self.places]
        if size % self.width:
            outers = [k.minimum(outer, last) for outer in outers]
        return [advance(origin, side.outer, outer) for outer in outers]

    def fetch(self, aimed: list[list[Value]], start: Value, ragged: bool) -> list[_Fetched]:
        """`ragged` says whether the depth can run past its end."""
        k, side, fetched = self.k, self.side, []
        for position, (_, depth) in zip(aimed, self.places, strict=True):
            offset, *coordinates = advance(position, side.depth, start + depth)
            conditions = [
                k.below(x, limit) for x, limit in zip(coordinates, side.limits, strict=True)
            ]
            if ragged:
                conditions.append(start + depth < extent(side.depth))
            inside = functools.reduce(operator.and_, conditions) if conditions else None
            if inside is not None:
                offset = k.where(inside, offset, 0)
            fetched.append(_Fetched(k.load(self.array, offset, self.lanes, self.lanes), inside))
        return fetched

    def line(self, stage: Value, depth: Value) -> Value:
        start = stage * self.stage_size + depth * self.width
        return start + depth // self.lanes * self.skew if self.skew else start

    def put(self, fetched: Sequence[_Fetched], stage: Value) -> None:
        k = self.k
        for (vector, inside), (outer, depth) in zip(fetched, self.places, strict=True):
            vector = vector.cast(self.dtype)
            if inside is not None:
                vector = k.where(inside, vector, 0.0)
            offset = self.line(stage, depth) + outer
            if self.side.along_depth:
                for lane in range(self.lanes):
                    k.store(self.shared, offset + lane * self.width, vector[lane])
            else:
                k.store(self.shared, offset, vector, self.lanes)

    def spread(self, seat: Value, number: Operand, count: int) -> Value:
        """Where a thread's run `number` starts, when each has `count` elements of the width.

        Neighbouring threads have neighbouring runs, so that they read different banks.
        """
        return seat * self.run + number * (self.width // count * self.run)

    def read(self, stage: Value, depth: Value, seat: Value, count: int) -> list[Value]:
        line = self.line(stage, depth)
        starts = [line + self.spread(seat, number, count) for number in range(count // self.run)]
        return [self.k.load(self.shared, start, self.run, self.run) for start in starts]


class TiledProduct(Template):
    def __init__(self, product: Product, sides: tuple[Side, Side], schedule: Schedule) -> None:
        self.product, self.sides, self.schedule = product, sides, schedule
        self.operands = tuple(side.node for side in sides)
        self.splits = schedule.splits
        tile, kind = schedule.tile, "convolution" if product.windows else "gemm"
        self.name = f"{kind}_{tile.rows}x{tile.columns}x{schedule.depth}"

    def emit(self, k: Builder, operands: Sequence[Array], epilogue: Epilogue) -> None:
        schedule, tile = self.schedule, self.schedule.tile
        matrices, down, across = schedule.grid(self.product)
        block = k.grid(matrices * down * across, tile.threads)
        k.kernel.resident_blocks = schedule.resident
        matrix = block // (down * across) if matrices > 1 else k.const(0, k.index)
        corner = block // across % down * tile.rows, block % across * tile.columns
        panels = [
            _Panel(k, side, array, width, schedule)
            for side, array, width in zip(
                self.sides, operands, (tile.rows, tile.columns), strict=True
            )
        ]
        seats = self._seats(k.thread())
        zeros = k.const(0, panels[0].dtype, panels[0].run)
        sums = [k.variable(zeros) for _ in range(tile.sums // zeros.lanes)]  # in row-major order
        self._accumulate(k, panels, matrix, corner, seats, sums)
        self._finish(k, panels, matrix, corner, seats, sums, epilogue)

    def _seats(self, thread: Value) -> tuple[Value, Value]:
        """A thread's row and column among the threads. A warp is a patch, to read few values."""
        across = self.schedule.tile.columns // self.schedule.tile.thread_columns
        width = min(across, 8)
        warp, lane, warps_across = thread // _WARP, thread % _WARP, across // width
        row = warp // warps_across * (_WARP // width) + lane // width
        return row, warp % warps_across * width + lane % width

    def _accumulate(
        self,
        k: Builder,
        panels: Sequence[_Panel],
        matrix: Value,
        corner: Sequence[Value],
        seats: Sequence[Value],
        sums: Sequence[Variable],
    ) -> None:
        product, depth, steps = self.product, self.schedule.depth, self.schedule.steps(self.product)
        batches = product.size(product.batch)
        aimed = [p.aim(matrix % batches, start) for p, start in zip(panels, corner, strict=True)]
        first = matrix // batches * (steps * depth) if self.splits > 1 else k.const(0, k.index)
        ragged = self.splits * steps * depth != product.size(product.depth)
        for panel, positions in zip(panels, aimed, strict=True):
            panel.put(panel.fetch(positions, first, ragged), k.const(0, k.index))
        with k.loop(0, steps) as step:
            k.barrier()
            # The last step fetches its own panels again, which is cheaper than a branch.
            following = first + k.minimum(step + 1, steps - 1) * depth
            fetched = [p.fetch(at, following, ragged) for p, at in zip(panels, aimed, strict=True)]
            self._multiply(k, panels, step & 1, seats, sums)
            for panel, vectors in zip(panels, fetched, strict=True):
                panel.put(vectors, (step + 1) & 1)

    def _multiply(
        self,
        k: Builder,
        panels: Sequence[_Panel],
        stage: Value,
        seats: Sequence[Value],
        sums: Sequence[Variable],
    ) -> None:
        tile = self.schedule.tile
        with k.loop(0, self.schedule.depth, unroll=self.schedule.depth) as depth:
            left = panels[0].read(stage, depth, seats[0], tile.thread_rows)
            right = panels[1].read(stage, depth, seats[1], tile.thread_columns)
            pairs = [(run[lane], b) for run in left for lane in range(run.lanes) for b in right]
            for total, (a, b) in zip(sums, pairs, strict=True):
                total.set(k.fma(a, b, total.get()))

    def _finish(
        self,
        k: Builder,
        panels: Sequence[_Panel],
        matrix: Value,
        corner: Sequence[Value],
        seats: Sequence[Value],
        sums: Sequence[Variable],
        epilogue: Epilogue,
    ) -> None:
        """A loop cannot index registers, so the sums move up a queue to the epilogue."""
        tile, run = self.schedule.tile, panels[0].run
        rows, columns = (extent(side.outer) for side in self.sides)
        runs_across, lanes = tile.thread_columns // run, math.gcd(columns, run)
        with k.loop(0, len(sums)) as number:
            own_row = number // runs_across
            row = corner[0] + panels[0].spread(seats[0], own_row // run, tile.thread_rows)
            row += own_row % run
            start = corner[1] + panels[1].spread(
                seats[1], number % runs_across, tile.thread_columns
            )
            with k.loop(0, run, lanes) as lane:
                head, column = sums[0].get(), start + lane
                with k.when((row < rows) & (column < columns)):
                    epilogue(matrix * rows + row, column, head[:lanes], lanes)
                sums[0].set(k.select([head], [(n + lanes) % run for n in range(run)]))
            for ahead, behind in itertools.pairwise(sums):
                ahead.set(behind.get())

"""The three passes of flash attention, for any GPU and any matrix instruction.

Each step multiplies the own matrices with the streamed ones, turns those scores into weights, and
adds the weighted rows of the streamed matrices to the results.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

from engine.base.dtypes import float32, int32
from engine.base.expr import round_up
from engine.base.opcodes import Op
from engine.ir.functions.approximate import exp2, log2, reciprocal
from engine.ir.program import Array, Value
from engine.ir.tiles.dot import as_operand, dot, held, pinned, products, wait
from engine.ir.tiles.layout import Layout
from engine.ir.tiles.memory import VECTOR_BYTES, GlobalTile, strided
from engine.ir.tiles.registers import Tile, TileVariable, elementwise, full
from engine.ir.tiles.transfers import Memory, load, store
from engine.kernels.attention.feed import OWN, Feed
from engine.kernels.attention.work import Place, WorkTile
from engine.kernels.routine import Formula

_LOG2_E = math.log2(math.e)


class Pass(ABC):
    """The code of one tile."""

    def __init__(
        self, feed: Feed, tile: WorkTile, bias: Formula | None, results: Sequence[Array]
    ) -> None:
        self.feed, self.tile, self.bias, self.results = feed, tile, bias, results
        self.k, self.work, self.block = feed.k, feed.work, feed.block
        k, work = feed.k, feed.work
        self.problem, self.role, self.tiling = work.problem, work.role, work.tiling
        # Plain scores stay unscaled, and their factor goes into the exponential's multiplication.
        self.is_plain = bias is None and self.problem.scale > 0 and self.problem.query.dtype.is_half
        self.zero, self.layout = k.const(0, int32), self.layout_for(self.tiling.columns)
        self.rows = self.block.positions(self.layout, 0, tile.place.position)
        self.sums = [self.filled(self.layout_for(work.width), 0) for _ in self.role.summed]
        self.kept = {stream: k.variable(self.zero) for stream in self.role.summed}  # their slots

    @abstractmethod
    def begin(self, own: Sequence[Memory]) -> None: ...

    @abstractmethod
    def weights(
        self, found: Sequence[TileVariable], slots: Sequence[Value], pending: int
    ) -> Sequence[Tile]:
        """For each of the sums, from the masked scores and any other products, once done."""

    def rescale(self) -> None:  # noqa: B027 (only the forward pass has to)
        """Called before a step's weights are added, while no product is running."""

    @abstractmethod
    def finish(self) -> None:
        """Write the results."""

    def layout_for(self, columns: int) -> Layout:
        """A row lies within one warp, or one group of the instruction's threads."""
        return self.tiling.instruction.tiled(self.tiling.rows, columns, self.tiling.groups)

    def filled(self, layout: Layout, value: float) -> TileVariable:
        return TileVariable.of(full(layout, self.k.const(value, float32)))

    # The order of a tile's work

    def emit(self) -> None:
        k, feed, block, tile = self.k, self.feed, self.block, self.tile
        own = feed.tiles(OWN, slot := feed.take(OWN, self.zero))
        self.depth = round_up(self.problem.features, block.instruction.depth)
        self.lefts = [
            held(block, x, self.layout.rows, self.depth) if self.tiling.held else x
            for x in own[: len(self.role.scored)]
        ]
        self.begin(own)
        if self.tiling.lagged:
            carried = [TileVariable.of(self._packed(x)) for x in self._step(self.zero, ())]
            with k.loop(self.zero + 1, tile.steps) as step:
                for variable, new in zip(carried, self._step(step, carried), strict=True):
                    variable.set(self._packed(new))
            feed.release(OWN, slot)
            self._start_sums(tile.steps - 1, carried)
            self._end_sums()
        else:
            with k.loop(self.zero, tile.steps) as step:
                self._start_sums(step, self._step(step, ()))
                self._end_sums()
            feed.release(OWN, slot)
        self.finish()

    def _packed(self, weights: Tile) -> Tile:
        return weights.packed(self.block.instruction.operand)

    def _step(self, step: Value, earlier: Sequence[TileVariable]) -> Sequence[Tile]:
        """A step's weights. The `earlier` step's are added meanwhile."""
        feed, block, role = self.feed, self.block, self.role
        slots = [feed.take(stream, step) for stream in role.scored]
        found = [self.filled(self.layout, 0) for _ in slots]
        with feed.turn():
            for stream, slot, left, sums in zip(role.scored, slots, self.lefts, found, strict=True):
                with products(block):
                    dot(block, sums, left, feed.tiles(stream, slot)[0].T, self.depth, adds=False)
            self._start_sums(step - 1, earlier)
        wait(block, len(earlier) + len(found) - 1, found[0])
        if 0 not in role.summed:
            feed.release(0, slots[0])
        self._score(found[0], self.work.step(self.tile, step))
        weights = self.weights(found, slots, len(earlier))
        if 1 not in role.summed:
            feed.release(1, slots[1])
        if earlier:
            weights = [self.completed(x) for x in weights]
            self._end_sums()
        self.rescale()
        for stream, slot in zip(role.scored, slots, strict=True):
            if stream in self.kept:
                self.kept[stream].set(slot)
        return weights

    def _start_sums(self, step: Value, weights: Sequence[Tile | TileVariable]) -> None:
        block, work, instruction = self.block, self.work, self.block.instruction
        if instruction.asynchrony:  # nothing may touch registers between running products
            weights = [
                TileVariable.of(self._packed(x)) if isinstance(x, Tile) else x for x in weights
            ]
        for stream, sums, x in zip(self.role.summed, self.sums, weights, strict=False):
            if stream not in self.role.scored:
                self.kept[stream].set(self.feed.take(stream, step))
            matrix = self.feed.tiles(stream, self.kept[stream].get())[0]
            left = as_operand(block, x, instruction.operand) if isinstance(x, Tile) else x.get()
            if not instruction.asynchrony:  # it can leave out the padding
                width = round_up(self.depth, 2 * instruction.sums.columns.size)
                used = self.layout_for(min(work.width, width))
                sums = TileVariable(used, [row[: len(used.columns.offsets)] for row in sums.grid])
            with products(block):
                right = matrix.at(0, self.tile.part * work.width)
                dot(block, sums, left, right, self.tiling.columns)

    def _end_sums(self) -> None:
        wait(self.block, 0, *self.sums)
        for stream, slot in self.kept.items():
            self.feed.release(stream, slot.get())

    def completed(self, tile: Tile) -> Tile:
        """Computed here, beside the running products."""
        tile = pinned(self.block, tile)
        self.feed.hold_back_waits()
        return tile

    # Scores

    def shifts_of(self, logs: Tile) -> Tile:
        """What `exponentials` takes to divide by exp(log)."""
        return logs * -_LOG2_E if self.is_plain else logs

    def exponentials(self, scores: Tile, shifts: Tile) -> Tile:
        """A bias may be so large that only an exact difference will do."""
        if self.is_plain:
            factor = self.problem.scale * _LOG2_E
            return elementwise(exp2, elementwise(self.k.fma, scores, factor, shifts))
        return elementwise(exp2, (scores - shifts) * _LOG2_E)

    def _score(self, scores: TileVariable, place: Place) -> None:
        """Scale, bias and mask. Only steps at the mask's edge compare positions."""
        k, problem, block, (rows, columns) = self.k, self.problem, self.block, self.layout
        first = place.position + block.first(columns)
        if not self.is_plain:
            found, biases = scores.get(), self._biases(place.head, first)
            scores.set(elementwise(k.fma, found, problem.scale, biases))
        top = self.tile.place.position + block.warps_first(rows)
        if self.role.owns_keys and problem.causal:  # queries past the end have an infinite log
            height = rows.size * block.warp_size // block.threads
            is_edge = place.position < problem.first_query(top + (height - 1))
            limits, sees = elementwise(problem.first_query, self.rows), Value.__le__
        elif not self.role.owns_keys and problem.hides_keys(columns.size):
            is_edge = place.position + (columns.size - 1) > problem.last_key(top)
            limits, sees = elementwise(problem.last_key, self.rows), Value.__ge__
        else:
            return
        with k.when(is_edge):
            offsets = Tile(Layout(columns=columns), [[k.const(n, int32) for n in columns.offsets]])
            seen = elementwise(sees, limits - first, offsets)
            scores.set(elementwise(k.where, seen, scores.get(), -math.inf))

    def _biases(self, head: Value, first: Value) -> Tile | float:
        if not self.bias:
            return 0.0
        columns, (batch, own_head, _), grid = self.layout.columns, self.tile.place, []
        for (row,) in self.rows.grid:
            vectors = []
            for column in (first + n for n in columns.offsets[:: columns.run]):
                if self.role.owns_keys:
                    index, along = (batch, head, column, row), 2
                else:
                    index, along = (batch, own_head, row, column), 3
                vectors.append(self.bias([x.cast(self.k.index) for x in index], along, columns.run))
            grid.append([vector[n] for vector in vectors for n in range(columns.run)])
        return Tile(self.layout, grid)

    # Results

    def write(self, result: Array, tile: Tile) -> None:
        """As [batch, position, head, feature]."""
        k, work, features = self.k, self.work, self.problem.features
        batch, head, position = self.tile.place
        start = (batch.cast(k.index) * work.length * work.heads + head) * features
        rows = strided(position, work.heads * features, work.length, start)
        along = strided(self.tile.part * work.width, 1, work.feature_bound)
        lanes = VECTOR_BYTES // result.dtype.itemsize
        store(self.block, GlobalTile(array=result, axes=(rows, along), lanes=lanes), tile)

    def write_numbers(self, result: Array, numbers: Tile) -> None:
        k, work, is_first = self.k, self.work, self.block.first(self.layout.columns).eq(0)
        for (position,), (number,) in zip(self.rows.grid, numbers.grid, strict=True):
            with k.when(is_first & (position < work.padded_queries)):
                place = self.tile.place._replace(position=position)
                k.store(result, work.number_offset(k, place), number)


class Forward(Pass):
    """An online softmax: each row's running maximum, and each thread's part of the row's sum."""

    def begin(self, own: Sequence[Memory]) -> None:
        self.peaks, self.totals = (self.filled(self.rows.layout, x) for x in (-math.inf, 0))

    def _natural(self, scores: Tile) -> Tile:
        return scores * self.problem.scale if self.is_plain else scores

    def weights(
        self, found: Sequence[TileVariable], slots: Sequence[Value], pending: int
    ) -> Sequence[Tile]:
        k, scores, before = self.k, found[0].get(), self.peaks.get()
        own = elementwise(k.maximum, before, scores.folded(Op.MAX))
        self.peaks.set(peaks := self.block.across(Op.MAX, own, self.layout.columns))
        peaks = elementwise(lambda x: k.where(x.eq(-math.inf), 0.0, x), peaks)
        self.factors = elementwise(exp2, self._natural(before - peaks) * _LOG2_E)
        weights = self.exponentials(scores, self.shifts_of(self._natural(peaks)))
        self.totals.set(elementwise(k.fma, self.totals.get(), self.factors, weights.folded(Op.ADD)))
        return [weights]

    def rescale(self) -> None:
        self.sums[0].set(pinned(self.block, self.sums[0].get() * self.factors))

    def finish(self) -> None:
        k, (output, logs) = self.k, self.results
        totals = self.block.across(Op.ADD, self.totals.get(), self.layout.columns)
        factors = elementwise(lambda x: k.where(x.eq(0), 0.0, reciprocal(x)), totals)
        self.write(output, self.sums[0].get() * factors)

        def log(total: Value, peak: Value) -> Value:
            return k.where(total.eq(0), math.inf, k.fma(log2(total), 1 / _LOG2_E, peak))

        self.write_numbers(logs, elementwise(log, totals, self._natural(self.peaks.get())))


class _Backward(Pass):
    """It has a shift for each query, and the dot product of its output with that one's gradient."""

    @abstractmethod
    def numbers(self, which: int, slot: Value) -> Tile:
        """The shifts, or with `which` 1 the dots."""

    def weights(
        self, found: Sequence[TileVariable], slots: Sequence[Value], pending: int
    ) -> Sequence[Tile]:
        weights = self.completed(self.exponentials(found[0].get(), self.numbers(0, slots[0])))
        wait(self.block, pending, found[1])
        slopes = weights * (found[1].get() - self.numbers(1, slots[1]))
        return [slopes, weights][: len(self.sums)]

    def finish(self) -> None:
        self.write(self.results[0], self.sums[0].get() * self.problem.scale)
        if self.role.owns_keys:
            self.write(self.results[1], self.sums[1].get())


class ToQuery(_Backward):
    """Owns the query, the output's gradient, the output and the logs. Writes `ToKey`'s numbers."""

    def begin(self, own: Sequence[Memory]) -> None:
        block, (_, gradient, output, logs) = self.block, own
        shifts = self.shifts_of(load(block, logs.T, self.rows.layout, float32))
        layout = self.layout_for(step := block.instruction.sums.columns.size)
        dots = full(layout, self.k.const(0, float32))
        for first in range(0, self.problem.features, step):
            a, b = (load(block, x.at(0, first), layout, float32) for x in (gradient, output))
            dots = elementwise(self.k.fma, a, b, dots)
        self._numbers = shifts, block.reduce(Op.ADD, dots)
        for result, numbers in zip(self.results[1:], self._numbers, strict=True):
            self.write_numbers(result, numbers)

    def numbers(self, which: int, slot: Value) -> Tile:
        return self._numbers[which]


class ToKey(_Backward):
    """Owns the key and the value. Shifts come with the queries, and dots with the gradients."""

    def begin(self, own: Sequence[Memory]) -> None:
        """The rows have no state besides their sums."""

    def numbers(self, which: int, slot: Value) -> Tile:
        row = self.feed.tiles(which, slot)[1]
        return load(self.block, row, Layout(columns=self.layout.columns), float32)

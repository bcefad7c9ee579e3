"""The three passes of flash attention, for any kind of block.

Each step multiplies the own matrices with the streamed ones, turns those scores into weights, and
adds the weighted rows of the streamed matrices to the results.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from engine.base.dtypes import float32, int32
from engine.base.opcodes import Op
from engine.ir.functions.approximate import exp2, log2, reciprocal
from engine.ir.program import Array, Operand, Value, Variable
from engine.kernels.routine import Formula
from engine.targets.nvidia import ptx
from engine.targets.nvidia.kernels.attention.block import Block, Fragment
from engine.targets.nvidia.kernels.attention.instructions import pin
from engine.targets.nvidia.kernels.attention.work import STORED_FEATURES, Tile
from engine.targets.nvidia.kernels.multipliers import SLAB
from engine.targets.nvidia.kernels.problem import VECTOR

_LOG2_E = math.log2(math.e)
_QUAD = 4  # lanes that share a row


class Pass(ABC):
    """The code of one tile. A thread's rows are numbered from 0, two for each slab."""

    def __init__(
        self, block: Block, tile: Tile, bias: Formula | None, results: Sequence[Array]
    ) -> None:
        self.block, self.tile, self.bias, self.results = block, tile, bias, results
        k, work = self.k, self.work = block.k, block.work
        self.problem, self.role, self.tiling = work.problem, work.role, work.tiling
        # Plain scores stay unscaled, and their factor goes into the exponential's multiplication.
        self.is_plain = bias is None and self.problem.scale > 0
        self.zero, self.seat = k.const(0, int32), block.lane % _QUAD
        first = block.first_row + block.lane // _QUAD
        self.lines = [first + 8 * row for row in range(2 * self.tiling.slabs)]
        self.rows = [tile.place.position + line for line in self.lines]
        self.sums = [block.zeros(work.width) for _ in self.role.summed]
        words = self.tiling.slabs * self.tiling.columns // 4
        self.weights = [[k.variable(self.zero) for _ in range(words)] for _ in self.sums]
        self.kept = {stream: k.variable(self.zero) for stream in self.role.summed}  # their slots

    @abstractmethod
    def begin(self, own: Value) -> None:
        """Prepare, given the slot of the own matrices."""

    @abstractmethod
    def weigh(self, products: Sequence[Fragment], slots: Sequence[Value], pending: int) -> None:
        """Turn the masked scores, and the other products once they are done, into weights."""

    @abstractmethod
    def hand_over(self, products: Sequence[Fragment]) -> Sequence[Fragment]:
        """The weights for each of the sums. No product is running."""

    @abstractmethod
    def finish(self) -> None:
        """Write the results."""

    # The order of a tile's work

    def emit(self) -> None:
        k, block, tile = self.k, self.block, self.tile
        own = block.take(block.own, tile, self.zero)
        self.lefts = [block.left(block.own.matrix(own, n)) for n in range(len(self.role.scored))]
        self.begin(own)
        if self.tiling.lagged:
            self._step(self.zero, sums_before=False)
            with k.loop(self.zero + 1, tile.steps) as step:
                self._step(step, sums_before=True)
        else:
            with k.loop(self.zero, tile.steps) as step:
                self._step(step, sums_before=False)
                self._sum_alone(step)
        block.release(block.own, own)
        if self.tiling.lagged:
            self._sum_alone(tile.steps - 1)
        self.finish()

    def _step(self, step: Value, sums_before: bool) -> None:
        """Compute a step's weights, and meanwhile perhaps the sums of the step before."""
        block, role = self.block, self.role
        stores = [block.streams[stream] for stream in role.scored]
        slots = [block.take(store, self.tile, step) for store in stores]
        with block.turn():
            products = list(map(block.multiply, self.lefts, stores, slots))
            if sums_before:
                self._start_sums(step - 1)
        pending = len(self.sums) if sums_before else 0
        block.wait(pending + len(products) - 1, products[:1])
        if 0 not in role.summed:
            block.release(stores[0], slots[0])
        self._mask(products[0], step)
        self.weigh(products, slots, pending)
        if 1 not in role.summed:
            block.release(stores[1], slots[1])
        if sums_before:
            block.complete(products)
            self._end_sums()
        for words, fragment in zip(self.weights, self.hand_over(products), strict=True):
            for word, value in zip(words, self._rounded([x.get() for x in fragment]), strict=True):
                word.set(value)
        for stream, slot in zip(role.scored, slots, strict=True):
            if stream in self.kept:
                self.kept[stream].set(slot)

    def _start_sums(self, step: Value) -> None:
        block = self.block
        for stream, sums, words in zip(self.role.summed, self.sums, self.weights, strict=True):
            store = block.streams[stream]
            if stream not in self.role.scored:
                self.kept[stream].set(block.take(store, self.tile, step))
            matrix = block.part_of(store, self.kept[stream].get(), self.tile)
            block.accumulate(sums, [word.get() for word in words], store, matrix)

    def _end_sums(self) -> None:
        self.block.wait(0, self.sums)
        for stream, slot in self.kept.items():
            self.block.release(self.block.streams[stream], slot.get())

    def _sum_alone(self, step: Value) -> None:
        self._start_sums(step)
        self._end_sums()

    # Fragments

    def elements(self, fragment: Fragment) -> Iterator[tuple[int, int, Variable]]:
        """Each one's row, and its column counted from the thread's first."""
        size = len(fragment) // self.tiling.slabs
        for n, variable in enumerate(fragment):
            yield 2 * (n // size) + n // 2 % 2, n % size // 4 * 8 + n % 2, variable

    def across(self, op: Op, value: Value) -> Value:
        """Combine the values of a row's lanes."""
        for mask in (1, 2):
            value = self.k.apply(op, value, self.k.exchange(value, mask))
        return value

    def _rounded(self, values: Sequence[Value]) -> list[Value]:
        pairs = zip(values[::2], values[1::2], strict=True)
        return [ptx.round_pair(self.k, low, high, self.block.dtype) for low, high in pairs]

    def shift_of(self, log: Value) -> Value:
        """What `exponential` takes to divide by exp(log)."""
        return log * -_LOG2_E if self.is_plain else log

    def exponential(self, score: Value, shift: Value) -> Value:
        """A bias may be so large that only an exact difference will do."""
        if self.is_plain:
            return exp2(self.k.fma(score, self.problem.scale * _LOG2_E, shift))
        return exp2((score - shift) * _LOG2_E)

    def _mask(self, scores: Fragment, step: Value) -> None:
        """Only steps on the diagonal or at the end of the keys compare positions."""
        k, problem, columns = self.k, self.problem, self.tiling.columns
        place, top = (
            self.work.step(self.tile, step),
            self.tile.place.position + self.block.first_row,
        )
        first = place.position + 2 * self.seat
        if not self.is_plain:
            self._add_bias(scores, place.head, first)
        if self.role.owns_keys:  # queries past the end have an infinite log
            if not problem.causal:
                return
            is_edge = place.position < top + self.tiling.slabs * SLAB
            limits = self.rows
        elif problem.causal:
            is_edge = place.position + (columns - 1) > k.minimum(top, problem.keys - 1)
            limits = [k.minimum(row, problem.keys - 1) for row in self.rows]
        elif problem.keys % columns:
            is_edge = place.position + columns > problem.keys
            limits = [self.zero + (problem.keys - 1)] * len(self.rows)
        else:
            return
        with k.when(is_edge):
            limits = [limit - first for limit in limits]
            for row, column, score in self.elements(scores):
                is_seen = limits[row] <= column if self.role.owns_keys else limits[row] >= column
                score.set(k.where(is_seen, score.get(), -math.inf))

    def _add_bias(self, scores: Fragment, head: Value, first: Value) -> None:
        k, (batch, own_head, _) = self.k, self.tile.place
        pair = k.const(0, float32, 2)
        for row, column, score in self.elements(scores):
            if self.bias and column % 2 == 0:
                if self.role.owns_keys:
                    index, along = (batch, head, first + column, self.rows[row]), 2
                else:
                    index, along = (batch, own_head, self.rows[row], first + column), 3
                pair = self.bias([x.cast(k.index) for x in index], along, 2)
            score.set(k.fma(score.get(), self.problem.scale, pair[column % 2]))

    # Results

    def _transposed(self, words: Sequence[Value]) -> list[Value]:
        """Word n of a row's lane m becomes word m of its lane n."""
        k, words = self.k, list(words)
        for mask in (1, 2):
            is_high = (self.seat & mask).ne(0)
            for low in (n for n in range(_QUAD) if not n & mask):
                a, b = words[low], words[low + mask]
                given = k.exchange(k.where(is_high, a, b), mask)
                words[low], words[low + mask] = (
                    k.where(is_high, given, a),
                    k.where(is_high, b, given),
                )
        return words

    def write(self, result: Array, sums: Fragment, factors: Sequence[Operand]) -> None:
        """As [batch, position, head, feature], 16 bytes at a time."""
        k, work, features = self.k, self.work, self.problem.features
        batch, head, _ = self.tile.place
        for row, (position, factor) in enumerate(zip(self.rows, factors, strict=True)):
            words = self._rounded([x.get() * factor for r, _, x in self.elements(sums) if r == row])
            start = ((batch.cast(k.index) * work.length + position) * work.heads + head) * features
            for first in range(0, work.width, STORED_FEATURES):
                vector = k.pack(self._transposed(words[first // VECTOR :][:_QUAD]))
                feature = self.tile.part * work.width + self.seat * VECTOR + first
                with k.when((position < work.length) & (feature < features)):
                    k.store(result.viewed_as(int32), (start + feature) >> 1, vector, 4)

    def write_numbers(self, result: Array, numbers: Sequence[Value]) -> None:
        k, work = self.k, self.work
        for position, number in zip(self.rows, numbers, strict=True):
            with k.when(self.seat.eq(0) & (position < work.padded_queries)):
                place = self.tile.place._replace(position=position)
                k.store(result, work.number_offset(k, place), number)


class Forward(Pass):
    """Keeps each row's running maximum, and each lane's part of the row's sum of exponentials."""

    def begin(self, own: Value) -> None:
        k = self.k
        self.peaks = [k.variable(k.const(-math.inf, float32)) for _ in self.rows]
        self.totals = [k.variable(k.const(0, float32)) for _ in self.rows]

    def _natural(self, score: Value) -> Value:
        return score * self.problem.scale if self.is_plain else score

    def weigh(self, products: Sequence[Fragment], slots: Sequence[Value], pending: int) -> None:
        k, self.factors = self.k, []
        for row, (peak, total) in enumerate(zip(self.peaks, self.totals, strict=True)):
            scores = [score for r, _, score in self.elements(products[0]) if r == row]
            before = peak.get()
            highest = k.maximum(before, k.fold(Op.MAX, k.pack([x.get() for x in scores])))
            peak.set(highest := self.across(Op.MAX, highest))
            highest = k.where(highest.eq(-math.inf), 0.0, highest)
            self.factors.append(exp2(self._natural(before - highest) * _LOG2_E))
            shift = self.shift_of(self._natural(highest))
            for score in scores:
                score.set(self.exponential(score.get(), shift))
            first, *others = (score.get() for score in scores)
            total.set(sum(others, k.fma(total.get(), self.factors[-1], first)))

    def hand_over(self, products: Sequence[Fragment]) -> Sequence[Fragment]:
        for row, _, total in self.elements(self.sums[0]):
            total.set(total.get() * self.factors[row])
        pin(self.k, self.sums[0])
        return products

    def finish(self) -> None:
        k, (output, logs) = self.k, self.results
        totals = [self.across(Op.ADD, total.get()) for total in self.totals]
        self.write(output, self.sums[0], [k.where(x.eq(0), 0.0, reciprocal(x)) for x in totals])
        numbers = [
            k.where(x.eq(0), math.inf, k.fma(log2(x), 1 / _LOG2_E, self._natural(peak.get())))
            for x, peak in zip(totals, self.peaks, strict=True)
        ]
        self.write_numbers(logs, numbers)


class ToQuery(Pass):
    """Owns the query, the output's gradient and the output, and the logs.

    It also writes the two numbers that `ToKey` needs of each query: its shift and its dot product
    of the output with the gradient.
    """

    def begin(self, own: Value) -> None:
        k, block = self.k, self.block
        self.shifts = [self.shift_of(block.own.read(own, line)) for line in self.lines]
        dots = [k.const(0, float32)] * len(self.rows)
        for depth in self.work.depths:
            gradient, output = (block.own_words(block.own.matrix(own, n), depth) for n in (1, 2))
            for n, words in enumerate(zip(gradient, output, strict=True)):
                a, b = (word.bitcast(block.dtype).cast(float32) for word in words)
                row = 2 * (n // 4) + n % 2
                dots[row] = k.fma(a[0], b[0], k.fma(a[1], b[1], dots[row]))
        self.dots = [self.across(Op.ADD, dot) for dot in dots]
        self.write_numbers(self.results[1], self.shifts)
        self.write_numbers(self.results[2], self.dots)

    def weigh(self, products: Sequence[Fragment], slots: Sequence[Value], pending: int) -> None:
        scores, changes = products
        for row, _, score in self.elements(scores):
            score.set(self.exponential(score.get(), self.shifts[row]))
        self.block.complete([scores])
        self.block.wait(pending, [changes])
        for (row, _, change), weight in zip(self.elements(changes), scores, strict=True):
            change.set(weight.get() * (change.get() - self.dots[row]))

    def hand_over(self, products: Sequence[Fragment]) -> Sequence[Fragment]:
        return products[1:]

    def finish(self) -> None:
        self.write(self.results[0], self.sums[0], [self.problem.scale] * len(self.rows))


class ToKey(Pass):
    """Owns the key and the value. Shifts come with the queries, and dots with the gradients."""

    def begin(self, own: Value) -> None:
        """The rows have no state besides their sums."""

    def _numbers(self, stream: int, slot: Value) -> dict[int, Value]:
        store, numbers = self.block.streams[stream], {}
        for column in range(0, self.tiling.columns, 8):
            pair = store.read(slot, 2 * self.seat + column, 2)
            numbers[column], numbers[column + 1] = pair[0], pair[1]
        return numbers

    def weigh(self, products: Sequence[Fragment], slots: Sequence[Value], pending: int) -> None:
        (scores, changes), shifts = products, self._numbers(0, slots[0])
        for _, column, score in self.elements(scores):
            score.set(self.exponential(score.get(), shifts[column]))
        self.block.complete([scores])
        self.block.wait(pending, [changes])
        dots = self._numbers(1, slots[1])
        for (_, column, change), weight in zip(self.elements(changes), scores, strict=True):
            change.set(weight.get() * (change.get() - dots[column]))

    def hand_over(self, products: Sequence[Fragment]) -> Sequence[Fragment]:
        return products[::-1]

    def finish(self) -> None:
        for result, sums, factor in zip(
            self.results, self.sums, (self.problem.scale, 1.0), strict=True
        ):
            self.write(result, sums, [factor] * len(self.rows))

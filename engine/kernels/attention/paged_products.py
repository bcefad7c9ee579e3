"""Attention over a paged cache by a warp's matrix instruction, straight from the pages.

Its rows are the queries that share a key-value head. A product may sum in any order and number its
columns in any, so each thread loads whole vectors and uses them where they land. Nothing passes
through shared memory but the warps' final sums.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from engine.base.dtypes import DType, float8_e4m3fn, float16, float32, int16, int32, uint8, uint32
from engine.base.expr import ceil_div
from engine.base.opcodes import Op
from engine.graph.movement import permute
from engine.graph.node import Node
from engine.ir.builder import Builder
from engine.ir.butterfly import Butterfly
from engine.ir.functions import approximate, float8
from engine.ir.launch import power_of_two
from engine.ir.program import Array, Value, Variable
from engine.ir.target import Target
from engine.ir.tiles.instructions import MatrixInstruction
from engine.ir.tiles.layout import Digit, layout_of
from engine.kernels.attention.paged import MOST_PARTS, Paged, join_parts, joined, kinds_of_parts
from engine.kernels.attention.problem import HEADS_SECOND
from engine.kernels.routine import Launcher, Routine
from engine.kernels.unpacking import FLOAT8_GAIN, float8_pairs

MOST_QUERIES = 32  # in a row. More repay flash attention's copy of the pages
_ROWS, _QUADS, _QUAD, _WARP = 16, 8, 4, 32
_SUMS = layout_of([Digit(2), Digit(_QUADS, _QUAD)], [Digit(_QUAD, 1), Digit(2)])
_FEATURES = (32, 64, 96, 128)  # whose operands and sums fit the registers
_TURN_BYTES = 8192  # that a warp loads at once
_BLOCKS = 2  # wanted for each multiprocessor


def instruction_for(
    target: Target, query: DType, stored: DType, features: int
) -> MatrixInstruction | None:
    """None where this kernel does not apply."""
    if not query.is_half or stored not in (query, uint8) or features not in _FEATURES:
        return None
    wanted = float16 if stored is uint8 else query, _SUMS, _ROWS
    return next((x for x in target.instructions if (x.operand, x.sums, x.depth) == wanted), None)


class _Softmax(NamedTuple):
    """Of one of a thread's rows."""

    end: Value  # of the keys that it sees
    peak: Variable
    total: Variable  # of this thread's keys alone


class _Kernel:
    """A block's warps stand `down` the rows, and `along` the keys, which they take in turns."""

    def __init__(self, problem: Paged, instruction: MatrixInstruction, target: Target) -> None:
        self.problem, self.instruction = problem, instruction
        self.is_float8, features = problem.pages.dtype is uint8, problem.features
        self.moves_bits = self.is_float8 and not target.float8  # in place of converting them
        self.gain = FLOAT8_GAIN if self.moves_bits else 1.0
        self.rows = problem.group * problem.query.shape[2]
        self.halves = min(ceil_div(self.rows, _QUADS), 2)  # of the instruction's rows, in use
        self.down = min(power_of_two(ceil_div(self.rows, _ROWS)), 4)
        self.height = min(self.rows, self.down * _ROWS)
        self.count = (
            problem.query.shape[0] * problem.shared_heads * ceil_div(self.rows, self.height)
        )
        page_bytes = 2 * problem.page * features * problem.pages.dtype.itemsize
        # Of a turn. Few blocks do not keep the memory busy, and then short code counts for more.
        self.pages = 2 if self.count >= target.cores and 2 * page_bytes <= _TURN_BYTES else 1
        self.along = (4 if self.count >= target.cores else 8) // self.down
        turns = ceil_div(problem.table.shape[1], self.pages * self.along)
        wanted = ceil_div(_BLOCKS * target.cores, self.count) if self.count < target.cores else 1
        self.parts = min(wanted, MOST_PARTS, ceil_div(turns, 2))
        self.is_whole = self.parts == 1 and not problem.sinks

    def emit(self, k: Builder, operands: Sequence[Array], results: Sequence[Array]) -> None:
        problem, (query, pages, table, counts) = self.problem, operands
        block = k.grid(self.count * self.parts, self.down * self.along * _WARP).cast(int32)
        thread, stacks = k.thread().cast(int32), ceil_div(self.rows, self.height)
        warp, self.quad, self.place = thread // _WARP, thread % _WARP // _QUAD, thread % _QUAD
        part, rest = block // self.count, block % self.count
        top, rest = rest % stacks * self.height, rest // stacks
        self.k, self.batch, self.head = k, rest // problem.shared_heads, rest % problem.shared_heads
        own = [warp % self.down * _ROWS + self.quad + n * _QUADS for n in range(self.halves)]
        rows = [k.minimum(top + row, self.rows - 1) for row in own]
        queries = [self._query(query, row) for row in rows]
        states = [
            _Softmax(k.load(counts, self._time(row)), self._variable(-math.inf), self._variable())
            for row in rows
        ]
        sums = [self._sums() for _ in range(problem.features // _QUADS)]
        first, end = self._range(states)
        span, turn = self.pages * problem.page, warp // self.down * self.parts + part
        start, stride = (first // span + turn) * span, self.along * self.parts * span

        def seen(token: Value) -> Value:
            """In place of a token that no query sees, which may be NaN, it takes the nearest."""
            return k.maximum(k.minimum(k.maximum(token, first), end - 1), 0)

        def look_up(token: Value) -> list[Value]:
            row = self.batch * problem.table.shape[1]
            tokens = (seen(token + n * problem.page) for n in range(self.pages))
            return [k.load(table, row + each // problem.page) for each in tokens]

        numbers = list(map(k.variable, look_up(start)))
        with k.loop(start, end, stride) as token:
            keys, values = [], []
            for n, number in enumerate(numbers):
                home = (number.get().cast(k.index) * problem.shared_heads + self.head) * 2
                at = token + n * problem.page
                for half in range(0, problem.page, _QUADS):
                    line = home * problem.page + seen(at + half + self.quad) % problem.page
                    keys.append(self._words(pages, line, self.place, _QUAD))
                    slots = (seen(at + half + 2 * self.place + m) % problem.page for m in (0, 1))
                    lines = ((home + 1) * problem.page + slot for slot in slots)
                    values.append([self._words(pages, x, self.quad, _QUADS) for x in lines])
            for number, following in zip(numbers, look_up(token + stride), strict=True):
                number.set(following)
            scores = [self._score(queries, words) for words in keys]
            weights = [self._weigh(token, scores, sums, *each) for each in enumerate(states)]
            self._mix(weights, values, sums)
        self._finish(top, own, warp // self.down, part, states, sums, results)

    def _variable(self, start: float = 0) -> Variable:
        return self.k.variable(self.k.const(start, float32))

    def _sums(self) -> list[list[Variable]]:
        return [[self._variable(), self._variable()] for _ in range(2)]

    def _time(self, row: Value) -> Value:
        return self.batch * self.problem.query.shape[2] + row // self.problem.group

    def _query_number(self, row: Value) -> Value:
        """Among [batch, time, heads]."""
        group = self.problem.group
        first = self._time(row).cast(self.k.index) * self.problem.shared_heads + self.head
        return first * group + row % group

    def _run(self, threads: int) -> int:
        """The neighbouring features that a thread takes, where so many share a token's."""
        own = self.problem.features // threads
        return min(own & -own, 16 // self.problem.pages.dtype.itemsize)

    def _vectors(self, array: Array, line: Value, place: Value, threads: int) -> list[Value]:
        features, run = self.problem.features, self._run(threads)
        start = line * features + place * run
        return [self.k.load(array, start + n, run, run) for n in range(0, features, threads * run)]

    def _words(self, pages: Array, line: Value, place: Value, threads: int) -> list[Value]:
        vectors = (x.bitcast(uint32) for x in self._vectors(pages, line, place, threads))
        return [vector[n] for vector in vectors for n in range(vector.lanes)]

    def _pairs(self, word: Value) -> list[Value]:
        """Operands of the instruction. Moving bits pairs a word's even bytes, and its odd."""
        if self.moves_bits:
            return [x.bitcast(int32) for x in float8_pairs(word)]
        if self.is_float8:
            word = float8.decode(word.bitcast(uint8), float8_e4m3fn).cast(float16)
        pairs = word.bitcast(int32)
        return [pairs[n] for n in range(pairs.lanes)]

    def _query(self, query: Array, row: Value) -> list[Value]:
        """Paired as the keys are."""
        vectors = self._vectors(query, self._query_number(row), self.place, _QUAD)
        numbers = [vector[n] for vector in vectors for n in range(vector.lanes)]
        order = [(0, 2), (1, 3)] if self.moves_bits else [(0, 1), (2, 3)]
        pairs = (
            self.k.pack([numbers[n + a], numbers[n + b]])
            for n in range(0, len(numbers), 4)
            for a, b in order
        )
        return [pair.cast(self.instruction.operand).bitcast(int32) for pair in pairs]

    def _range(self, states: Sequence[_Softmax]) -> tuple[Value, Value]:
        """Of the tokens that any of the warp's rows sees."""
        k, problem, down = self.k, self.problem, Butterfly(self.k, _QUAD, _QUADS)
        counts = [state.end for state in states]
        end = down(Op.MAX, k.fold(Op.MAX, k.pack(counts)))
        if not problem.scores.window:
            return k.const(0, int32), end
        firsts = [k.where(x.eq(0), problem.capacity, problem.first(x)) for x in counts]
        return down(Op.MIN, k.fold(Op.MIN, k.pack(firsts))), end

    def _multiply(
        self,
        sums: Sequence[Sequence[Variable]],
        left: Sequence[Sequence[Value]],
        right: list[Value],
    ) -> None:
        absent = [[self.k.const(0, int32)] * 2] * (2 - self.halves)
        self.instruction.multiply(self.k, sums, [*left, *absent], [right], True)

    def _score(self, queries: Sequence[list[Value]], words: Sequence[Value]) -> list[list[Value]]:
        """Against 8 keys, of which this thread gets two for each of its rows."""
        sums, pairs = self._sums(), [pair for word in words for pair in self._pairs(word)]
        for n in range(0, len(pairs), 2):
            self._multiply(sums, [query[n : n + 2] for query in queries], pairs[n : n + 2])
        return [[x.get() for x in row] for row in sums]

    def _weigh(
        self,
        token: Value,
        products: Sequence[list[list[Value]]],
        sums: Sequence[list[list[Variable]]],
        half: int,
        state: _Softmax,
    ) -> list[Value]:
        """One step of a row's online softmax. Gives a pair of weights for each 8 keys."""
        k, problem, scores = self.k, self.problem, []
        scale = problem.scores.scale * self.gain
        for n, tile in enumerate(products):
            for m, product in enumerate(tile[half]):
                key = token + 2 * self.place + (n * _QUADS + m)
                sees = key < state.end
                if problem.scores.window:
                    sees &= key >= problem.first(state.end)
                scores.append(k.where(sees, problem.score(product * scale), -math.inf))
        highest = Butterfly(k, 1, _QUAD)(Op.MAX, k.fold(Op.MAX, k.pack(scores)))
        peak = k.maximum(old := state.peak.get(), highest)
        shift = k.where(peak.eq(-math.inf), 0, peak)
        factor, *weights = (approximate.apply(Op.EXP, x - shift) for x in (old, *scores))
        state.peak.set(peak)
        state.total.set(k.fma(state.total.get(), factor, k.fold(Op.ADD, k.pack(weights))))
        for each in (x for by_rows in sums for x in by_rows[half]):
            each.set(each.get() * factor)
        pairs = (k.pack(weights[n : n + 2]) for n in range(0, len(weights), 2))
        return [pair.cast(self.instruction.operand).bitcast(int32) for pair in pairs]

    def _mix(
        self,
        weights: Sequence[list[Value]],
        values: Sequence[list[list[Value]]],
        sums: Sequence[list[list[Variable]]],
    ) -> None:
        """The nth tile of sums takes each thread's nth feature."""
        unit, picks = int16, [[0, 2], [1, 3]]
        if self.is_float8 and not self.moves_bits:
            unit, picks = uint8, [[0, 4, 1, 5], [2, 6, 3, 7]]

        def by_features(two_tokens: list[list[Value]]) -> list[Value]:
            parts = ([x.bitcast(unit) for x in both] for both in zip(*two_tokens, strict=True))
            words = (self.k.select(both, each) for both in parts for each in picks)
            return [pair for word in words for pair in self._pairs(word.bitcast(uint32))]

        for n in range(0, len(values), 2):
            for tile, *right in zip(sums, *map(by_features, values[n : n + 2]), strict=True):
                self._multiply(tile, [row[n : n + 2] for row in weights], right)

    def _finish(
        self,
        top: Value,
        own: Sequence[Value],
        turn: Value,
        part: Value,
        states: Sequence[_Softmax],
        sums: Sequence[list[list[Variable]]],
        results: Sequence[Array],
    ) -> None:
        """Join the states of the warps that share rows."""
        k, features, run, along = self.k, self.problem.features, self._run(_QUADS), self.along
        pitch = features + 4  # so that rows start in different banks
        boards = [k.shared(float32, self.height * along * size) for size in (1, 1, pitch)]
        for half, (row, state) in enumerate(zip(own, states, strict=True)):
            total, at = Butterfly(k, 1, _QUAD)(Op.ADD, state.total.get()), row * along + turn
            with k.when(row < self.height):
                with k.when(self.place.eq(0)):
                    k.store(boards[0], at, state.peak.get())
                    k.store(boards[1], at, total)
                for n in range(0, len(sums), 4):
                    for m in (0, 1):
                        column = (2 * self.place + (n // run * _QUADS + m)) * run + n % run
                        vector = k.pack([tile[half][m].get() for tile in sums[n : n + 4]])
                        k.store(boards[2], at * pitch + column, vector, 4)
        k.barrier()
        items = k.minimum(self.rows - top, self.height) * (features // 4)
        with k.loop(k.thread().cast(int32), items, k.kernel.threads) as item:
            row, column = item // (features // 4), item % (features // 4) * 4
            places = row * along, (row + 1) * along, 1
            peak, total, vector = joined(k, boards, places, lambda at: at * pitch + column, 4)
            vector *= self.gain
            at = self._query_number(top + row) * self.parts + part
            if self.is_whole:
                vector *= k.where(total.eq(0), 0, 1 / total)
            k.store(results[-1], at * features + column, vector.cast(results[-1].dtype), 4)
            for array, value in zip(results[:-1], (peak, total), strict=False):
                with k.when(column.eq(0)):
                    k.store(array, at, value)


def attend(
    problem: Paged, instruction: MatrixInstruction, launcher: Launcher, target: Target
) -> Node:
    kernel, query = _Kernel(problem, instruction, target), permute(problem.query, HEADS_SECOND)
    whole = ((query.shape, query.dtype),)
    routine = Routine(
        f"paged_{instruction.name} {query.shape[0]}x{query.shape[1]}",
        whole if kernel.is_whole else kinds_of_parts(query.shape, kernel.parts),
        0,
        lambda k, operands, results, _: kernel.emit(k, operands, results),
    )
    operands = query, problem.pages, problem.table.cast(int32), problem.counts
    results = launcher.launch(routine, operands)
    output = results[0] if kernel.is_whole else join_parts(problem, results, launcher)
    return permute(output, HEADS_SECOND)

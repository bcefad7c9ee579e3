"""Flash attention on any GPU, in float32 and with no matrix unit.

A block owns a tile of rows and walks over tiles of columns. The rows are queries and the columns
keys, except for the gradients of keys and values, where it is the other way round. So every result
has one owner, which sums it in a fixed order.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from engine.base.dtypes import float32
from engine.base.expr import round_up
from engine.base.opcodes import Op
from engine.graph.movement import pad, permute, take
from engine.graph.node import Node
from engine.ir.builder import Builder
from engine.ir.program import Array, Operand, Value, Variable
from engine.ir.target import Target
from engine.kernels.attention.problem import HEADS_SECOND, Problem, Saved
from engine.kernels.routine import Formula, Launcher, Routine, Strided

_SPAN = 4  # rows of a thread, which are a vector's lanes, and also its columns
_DEPTH = 16  # features that one step of the scores stages


@dataclass(frozen=True)
class _Sizes:
    problem: Problem
    side: int  # of the block's square of threads

    @property
    def tile(self) -> int:
        return self.side * _SPAN

    @property
    def pitch(self) -> int:
        """Of a tile's lines in shared memory. The excess spreads a column over the banks."""
        return self.tile + _SPAN

    @property
    def lanes(self) -> int:
        """Of a load from an operand."""
        return math.gcd(self.problem.features, _SPAN)

    @property
    def features(self) -> int:
        return round_up(self.problem.features, max(self.side, self.lanes))

    @property
    def lines(self) -> int:
        """Whole rows of an operand that are staged at once: a power of two that divides a tile."""
        fitting = max(2 * _DEPTH * self.pitch // self.features, 1)
        return min(1 << fitting.bit_length() - 1, self.tile)

    @property
    def staged(self) -> int:
        return max(2 * _DEPTH * self.pitch, self.lines * self.features)

    @property
    def shared_bytes(self) -> int:
        return 4 * (self.staged + self.tile * self.pitch) + 64  # with room for alignment

    def padded(self, length: int) -> int:
        return round_up(length, self.tile)


def _sizes(problem: Problem, target: Target) -> _Sizes:
    """The largest tile that the target allows, and that short sequences do not leave empty."""
    longest = max(problem.queries, problem.keys, problem.features // 2)
    for side in (16, 8, 4, 2):
        sizes = _Sizes(problem, side)
        fits = side**2 <= target.max_threads and sizes.shared_bytes <= target.shared_bytes
        if fits and (side <= 8 or longest > sizes.tile // 2):
            return sizes
    return _Sizes(problem, 1)


class _Matrix(NamedTuple):
    """An operand [batch, head, position, feature]."""

    array: Array
    layout: Strided
    length: int


class _Block:
    """A thread's share of a tile is one vector along its rows for each of its columns."""

    def __init__(self, k: Builder, sizes: _Sizes, bias: Formula | None, owns_keys: bool) -> None:
        self.k, self.sizes, self.bias, self.owns_keys = k, sizes, bias, owns_keys
        problem = self.problem = sizes.problem
        self.length = problem.keys if owns_keys else problem.queries
        self.heads = problem.shared_heads if owns_keys else problem.heads
        tiles = sizes.padded(self.length) // sizes.tile
        number = k.grid(problem.batch * self.heads * tiles, sizes.side**2)
        self.batch, self.head = number // tiles // self.heads, number // tiles % self.heads
        longest_first = number % tiles if owns_keys else tiles - 1 - number % tiles
        self.first_row = longest_first * sizes.tile
        self.thread = k.thread()
        self.row, self.seat = self.thread // sizes.side * _SPAN, self.thread % sizes.side
        self.staged = k.shared(float32, sizes.staged)
        self.weights = k.shared(float32, sizes.tile * sizes.pitch)
        self.run = math.gcd(sizes.lanes, sizes.features // sizes.side)  # of a thread's features

    def vectors(self, count: int, value: float = 0.0) -> list[Variable]:
        return [self.k.variable(self.k.const(value, float32, _SPAN)) for _ in range(count)]

    def sums(self) -> list[Variable]:
        """A vector for each of this thread's features."""
        return self.vectors(self.sizes.features // self.sizes.side)

    def _feature(self, number: int) -> Value:
        return self.seat * self.run + number * self.sizes.side

    def columns(self) -> contextlib.AbstractContextManager[Value]:
        """Loop over the first column of each tile that the causal mask leaves anything of."""
        k, problem, tile = self.k, self.problem, self.sizes.tile
        if self.owns_keys:
            return k.loop(self.first_row if problem.causal else 0, problem.queries, tile)
        stop = k.minimum(self.first_row + tile, problem.keys) if problem.causal else problem.keys
        return k.loop(0, stop, tile)

    def _fetch(self, matrix: _Matrix, head: Value, position: Value, feature: Value) -> Value:
        """Past the length, the last row repeats. Past the features there are zeros."""
        k, lanes, features = self.k, self.sizes.lanes, self.problem.features
        index = self.batch, head, k.minimum(position, matrix.length - 1)
        parts = (i * stride for i, stride in zip(index, matrix.layout.strides, strict=False))
        offset = sum(parts, k.minimum(feature, features - lanes) + matrix.layout.offset)
        vector = k.load(matrix.array, offset, lanes, lanes).cast(float32)
        return k.where(feature < features, vector, 0.0) if features % _DEPTH else vector

    @contextlib.contextmanager
    def _places(self, lines: int, width: int) -> Iterator[tuple[Value, Value]]:
        """Loop over this thread's vectors of a patch that the block fetches."""
        across = width // self.sizes.lanes
        with self.k.loop(self.thread, lines * across, self.sizes.side**2) as number:
            yield number // across, number % across * self.sizes.lanes

    def products(self, own: _Matrix, other: _Matrix, head: Value, first: Value) -> list[Value]:
        """The block's rows of `own`, times a head's rows of `other` from `first` on."""
        k, sizes, sums = self.k, self.sizes, self.vectors(_SPAN)
        panels = (own, self.head, self.first_row, 0), (other, head, first, _DEPTH * sizes.pitch)
        with k.loop(0, self.problem.features, _DEPTH) as start:
            k.barrier()
            with self._places(sizes.tile, _DEPTH) as (line, depth):
                for matrix, its_head, position, panel in panels:
                    vector = self._fetch(matrix, its_head, position + line, start + depth)
                    for lane in range(sizes.lanes):
                        place = (depth + lane) * sizes.pitch + line + panel
                        k.store(self.staged, place, vector[lane])
            k.barrier()
            with k.loop(0, _DEPTH, unroll=_DEPTH) as depth:
                left = k.load(self.staged, depth * sizes.pitch + self.row, _SPAN, _SPAN)
                place = (depth + _DEPTH) * sizes.pitch + self.seat * _SPAN
                right = k.load(self.staged, place, _SPAN, _SPAN)
                for column, total in enumerate(sums):
                    total.set(k.fma(left, right[column], total.get()))
        return [total.get() for total in sums]

    def scores(self, own: _Matrix, other: _Matrix, head: Value, first: Value) -> list[Value]:
        """The products, scaled, biased and masked."""
        k, problem, row, scores = self.k, self.problem, self.first_row + self.row, []
        lanes = k.const(tuple(range(_SPAN)), float32)
        for number, product in enumerate(self.products(own, other, head, first)):
            score, column = product * problem.scale, first + self.seat * _SPAN + number
            if self.bias and self.owns_keys:
                score += self.bias([self.batch, head, column, row], 3, _SPAN)
            elif self.bias:
                score += self.bias([self.batch, self.head, row, column], 2, _SPAN)
            if problem.causal:
                ahead = (column - row).cast(float32)
                is_future = lanes > ahead if self.owns_keys else lanes < ahead
                score = k.where(is_future, -math.inf, score)
            if other.length % self.sizes.tile:
                score = k.where(column < other.length, score, -math.inf)
            scores.append(score)
        return scores

    def across(self, op: Op, vector: Value) -> Value:
        """Combine the vectors of all threads that have this one's rows."""
        k, pitch, result = self.k, self.sizes.pitch, self.k.variable(vector)
        k.barrier()
        k.store(self.weights, self.seat * pitch + self.row, vector, _SPAN)
        k.barrier()
        result.set(k.load(self.weights, self.row, _SPAN, _SPAN))
        with k.loop(1, self.sizes.side) as seat:
            other = k.load(self.weights, seat * pitch + self.row, _SPAN, _SPAN)
            result.set(k.apply(op, result.get(), other))
        return result.get()

    def accumulate(
        self,
        sums: Sequence[Variable],
        weights: Sequence[Value],
        other: _Matrix,
        at: tuple[Value, Value],
    ) -> None:
        """Add a tile of weights times the rows of `other` from `at`, a head and a position."""
        k, sizes, (head, first) = self.k, self.sizes, at
        k.barrier()
        for number, vector in enumerate(weights):
            place = (self.seat * _SPAN + number) * sizes.pitch + self.row
            k.store(self.weights, place, vector, _SPAN)
        with k.loop(0, sizes.tile, sizes.lines) as start:
            with self._places(sizes.lines, sizes.features) as (line, feature):
                vector = self._fetch(other, head, first + start + line, feature)
                k.store(self.staged, line * sizes.features + feature, vector, sizes.lanes)
            k.barrier()
            with k.loop(0, sizes.lines, unroll=min(sizes.lines, 4)) as line:
                left = k.load(self.weights, (start + line) * sizes.pitch + self.row, _SPAN, _SPAN)
                for number in range(0, len(sums), self.run):
                    place = line * sizes.features + self._feature(number)
                    right = k.load(self.staged, place, self.run, self.run)
                    for lane, total in enumerate(sums[number : number + self.run]):
                        total.set(k.fma(left, right[lane], total.get()))
            k.barrier()

    def statistics(self, head: Value, query: Value) -> Value:
        """The offset in an array [batch, head, padded query]."""
        queries = self.sizes.padded(self.problem.queries)
        return (self.batch * self.problem.heads + head) * queries + query

    def write(self, result: Array, sums: Sequence[Variable], factor: Operand) -> None:
        k, features = self.k, self.problem.features
        scaled = [total.get() * factor for total in sums]
        for lane in range(_SPAN):
            position = self.first_row + self.row + lane
            start = ((self.batch * self.length + position) * self.heads + self.head) * features
            for number in range(0, len(sums), self.run):
                feature = self._feature(number)
                with k.when((position < self.length) & (feature < features)):
                    values = k.pack([x[lane] for x in scaled[number : number + self.run]])
                    k.store(result, start + feature, values.cast(result.dtype), self.run)


def _attend(block: _Block, matrices: Sequence[_Matrix], arrays: Sequence[Array]) -> None:
    """Each thread keeps its rows' running maximum, and its own part of their sums."""
    k, (query, key, value), (output, logs) = block.k, matrices, arrays
    head, sums = block.head // block.problem.group, block.sums()
    (peak,), (total,) = block.vectors(1, -math.inf), block.vectors(1)
    with block.columns() as first:
        scores = block.scores(query, key, head, first)
        highest = before = peak.get()
        for score in scores:
            highest = k.maximum(highest, score)
        peak.set(highest := block.across(Op.MAX, highest))
        shift = k.where(highest.eq(-math.inf), 0.0, highest)
        factor, *weights = (k.apply(Op.EXP, score - shift) for score in (before, *scores))
        total.set(sum(weights, total.get() * factor))
        for variable in sums:
            variable.set(variable.get() * factor)
        block.accumulate(sums, weights, value, (head, first))
    whole = block.across(Op.ADD, total.get())
    block.write(output, sums, k.where(whole.eq(0), 0.0, 1 / whole))
    with k.when(block.seat.eq(0)):
        log = k.where(whole.eq(0), math.inf, peak.get() + k.apply(Op.LOG, whole))
        k.store(logs, block.statistics(block.head, block.first_row + block.row), log, _SPAN)


def _to_query(block: _Block, matrices: Sequence[_Matrix], arrays: Sequence[Array]) -> None:
    k, (query, key, value, gradient), (*statistics, result) = block.k, matrices, arrays
    head, sums = block.head // block.problem.group, block.sums()
    place = block.statistics(block.head, block.first_row + block.row)
    log, dot = (k.load(array, place, _SPAN, _SPAN) for array in statistics)
    with block.columns() as first:
        weights = [k.apply(Op.EXP, x - log) for x in block.scores(query, key, head, first)]
        changes = block.products(gradient, value, head, first)
        slopes = [weight * (x - dot) for weight, x in zip(weights, changes, strict=True)]
        block.accumulate(sums, slopes, key, (head, first))
    block.write(result, sums, block.problem.scale)


def _to_key_and_value(block: _Block, matrices: Sequence[_Matrix], arrays: Sequence[Array]) -> None:
    k, problem, (query, key, value, gradient) = block.k, block.problem, matrices
    *statistics, to_key, to_value = arrays
    key_sums, value_sums = block.sums(), block.sums()
    with k.loop(0, problem.group) as member, block.columns() as first:
        head = block.head * problem.group + member
        place = block.statistics(head, first + block.seat * _SPAN)
        logs, dots = (k.load(array, place, _SPAN, _SPAN) for array in statistics)
        scores = block.scores(key, query, head, first)
        weights = [k.apply(Op.EXP, score - logs[n]) for n, score in enumerate(scores)]
        block.accumulate(value_sums, weights, gradient, (head, first))
        changes = block.products(value, gradient, head, first)
        slopes = [weights[n] * (change - dots[n]) for n, change in enumerate(changes)]
        block.accumulate(key_sums, slopes, query, (head, first))
    block.write(to_key, key_sums, problem.scale)
    block.write(to_value, value_sums, 1.0)


class _Pass(NamedTuple):
    name: str
    body: Callable[[_Block, Sequence[_Matrix], Sequence[Array]], None]
    products: int  # that count as useful work
    owns_keys: bool = False


_FORWARD = _Pass("attention", _attend, 2)
_TO_QUERY = _Pass("attention_to_query", _to_query, 1)
_TO_KEY_AND_VALUE = _Pass("attention_to_key", _to_key_and_value, 4, owns_keys=True)


def _launch(
    step: _Pass, sizes: _Sizes, launcher: Launcher, matrices: Sequence[Node], rows: Sequence[Node]
) -> list[Node]:
    problem = sizes.problem
    layouts = [launcher.strided(x, sizes.lanes) for x in matrices]

    def emit(
        k: Builder, operands: Sequence[Array], results: Sequence[Array], bias: Formula | None
    ) -> None:
        found = list(map(_Matrix, operands, layouts, (x.shape[2] for x in matrices)))
        step.body(
            _Block(k, sizes, bias, step.owns_keys), found, [*operands[len(found) :], *results]
        )

    queries, keys = sizes.padded(problem.queries), sizes.padded(problem.keys)
    likes = matrices[1:3] if step.owns_keys else matrices[:1]
    shapes = [(permute(x, HEADS_SECOND).shape, x.dtype) for x in likes]
    if step is _FORWARD:
        shapes.append(((problem.batch, problem.heads, queries), float32))
    name = f"{step.name} {problem.queries}x{problem.keys}"
    routine = Routine(name, tuple(shapes), problem.flops(step.products), emit)
    operands = [*(x.base for x in layouts), *rows]
    return launcher.launch(routine, operands, problem.padded_bias(queries, keys))


def forward(problem: Problem, launcher: Launcher, target: Target) -> tuple[Node, Node]:
    matrices = problem.query, problem.key, problem.value
    output, logs = _launch(_FORWARD, _sizes(problem, target), launcher, matrices, ())
    return permute(output, HEADS_SECOND), take(logs, 2, 0, problem.queries)


def backward(problem: Problem, saved: Saved, launcher: Launcher, target: Target) -> Sequence[Node]:
    sizes = _sizes(problem, target)
    matrices = problem.query, problem.key, problem.value, saved.gradient
    spare = sizes.padded(problem.queries) - problem.queries
    rows = pad(saved.logs, 2, 0, spare, math.inf), pad(saved.dots(), 2, 0, spare)
    return [
        permute(result, HEADS_SECOND)
        for step in (_TO_QUERY, _TO_KEY_AND_VALUE)
        for result in _launch(step, sizes, launcher, matrices, rows)
    ]

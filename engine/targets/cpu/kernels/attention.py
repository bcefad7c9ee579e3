"""Flash attention on a CPU, in float32.

Scores are held transposed, [key, query], so that vectors lie along the queries and the softmax
needs no sum across lanes. A task copies each block that it needs into its scratch space.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from engine.base.dtypes import DType, float32, int32
from engine.base.expr import ceil_div, round_up
from engine.base.opcodes import Op
from engine.graph.attention import Results, Saved, within_reach
from engine.graph.movement import pad, permute, take
from engine.graph.node import Node, Shape
from engine.ir.builder import Builder
from engine.ir.program import Array, Operand, Value
from engine.ir.target import Target
from engine.kernels import scratch
from engine.kernels.attention.problem import HEADS_SECOND, Extras, Problem, Scoring, Vector
from engine.kernels.routine import Formula, Launcher, Routine, Strided
from engine.kernels.scratch import Matrix
from engine.kernels.unpacking import as_float32
from engine.targets.cpu.kernels.blocking import evenly

_KEYS = 64  # the most in a block
_VECTORS = 4  # of queries in a block


class Sizes:
    def __init__(self, problem: Problem, target: Target) -> None:
        self.lanes = target.vector_bytes // 4
        self.width = self.lanes * min(_VECTORS, ceil_div(problem.queries, self.lanes))
        # Two registers at a time hide the latency of the softmax.
        self.span = self.lanes * (1 if self.width // self.lanes % 2 else 2)
        self.features = [round_up(width, self.lanes) for width in problem.widths]  # by side
        self.query_blocks = ceil_div(problem.queries, self.width)
        self.queries = self.query_blocks * self.width
        even = min(_KEYS, problem.keys) if problem.has_own_range else evenly(problem.keys, _KEYS)
        self.step = round_up(even, 4)
        self.keys = round_up(problem.keys, self.step)
        self.extras = Extras(problem, self.queries, self.keys)


class Task:
    """The steps that the two passes share. Scratch matrices are float32 and row-major."""

    def __init__(
        self, k: Builder, sizes: Sizes, scoring: Scoring, operands: Sequence[tuple[Array, Strided]]
    ) -> None:
        """The operands are the query, the key, the value and perhaps the output's gradient."""
        self.k, self.sizes, self.scoring, self.operands = k, sizes, scoring, operands
        self.problem, self.scores, self.keys = scoring.problem, scoring.problem.scores, sizes.step
        self.lanes, self.width, self.features = sizes.lanes, sizes.width, sizes.features

    def matrix(self, rows: int, columns: int) -> Array:
        return self.k.shared(float32, rows * columns)

    def vector(self, matrix: Array, offset: Operand) -> Value:
        return self.k.load(matrix, offset, self.lanes, self.lanes)

    def span(self, matrix: Array, offset: Operand) -> Value:
        return self.k.load(matrix, offset, self.sizes.span, self.lanes)

    def fill(self, matrix: Array, start: Operand, count: int, value: float) -> None:
        with self.k.loop(0, count, self.lanes) as at:
            self.k.store(matrix, at + start, self.k.const(value, float32, self.lanes), self.lanes)

    def copy_rows(self, to: Array, operand: int, at: Sequence[Value]) -> None:
        """A block from [batch, head, first row] on. Past the end, the last row repeats."""
        (batch, head, first), (array, layout) = at, self.operands[operand]
        is_key = operand in (1, 2)
        count, size = (
            (self.keys, self.problem.keys) if is_key else (self.width, self.problem.queries)
        )

        def start(row: Value) -> Operand:
            index = batch, head, self.k.minimum(first + row, size - 1)
            return sum((i * s for i, s in zip(index, layout.strides, strict=False)), layout.offset)

        self.copy(to, count, array, start, side=operand // 2)

    def copy_keys(self, to: Array, side: int, at: Sequence[Value], end: Operand) -> None:
        """A block of the keys, or with `side` 1 of the values. Those from `end` on are masked."""
        self.copy_rows(to, 1 + side, at)

    def copy(
        self, to: Array, count: int, array: Array, start_of: Callable[[Value], Operand], side: int
    ) -> None:
        k, features = self.k, self.problem.widths[side]
        with k.loop(0, count) as row:
            start = start_of(row)
            for column in range(0, features, self.lanes):
                lanes = min(self.lanes, features - column)
                part = as_float32(k.load(array, start + column, lanes))
                whole = k.filled_up(part, self.lanes)
                k.store(to, row * self.features[side] + column, whole, self.lanes)

    def transpose_in(self, to: Array, rows: Array, side: int, factor: float = 1.0) -> None:
        """[query, feature] to [feature, query]."""
        k, lanes, features = self.k, self.lanes, self.features[side]
        with k.loop(0, self.width, lanes) as query, k.loop(0, features, lanes) as feature:
            square = [self.vector(rows, (query + n) * features + feature) for n in range(lanes)]
            for n, column in enumerate(scratch.transposed(k, square)):
                k.store(to, (feature + n) * self.width + query, column * factor, lanes)

    def transpose_out(
        self,
        result: Array,
        columns: Array,
        side: int,
        at: Sequence[Value],
        factor: Callable[[Value], Operand],
    ) -> None:
        """[feature, query] to the result's rows from [batch, head, first query].

        `factor` gives the vector that scales the queries from some place on.
        """
        k, problem, lanes, (batch, head, first) = self.k, self.problem, self.lanes, at
        padded, features = self.features[side], problem.widths[side]
        rows = self.matrix(self.width, padded)
        with k.loop(0, self.width, lanes) as query, k.loop(0, padded, lanes) as feature:
            square = (
                self.vector(columns, (feature + n) * self.width + query) for n in range(lanes)
            )
            for n, line in enumerate(scratch.transposed(k, [x * factor(query) for x in square])):
                k.store(rows, (query + n) * padded + feature, line, lanes)
        with k.loop(0, k.minimum(problem.queries - first, self.width)) as query:
            row = (batch * problem.queries + first + query) * problem.heads + head
            for start in range(0, features, lanes):
                count = min(lanes, features - start)
                values = k.load(rows, query * padded + start, count).cast(result.dtype)
                k.store(result, row * features + start, values)

    def multiply(
        self,
        out: Array,
        left: Array,
        right: Array,
        shape: tuple[int, int, int],
        transposed: bool = False,
        adds: bool = False,
        factors: Array | None = None,
        base: Operand = 0,
    ) -> None:
        """out = left × right, for a `shape` of (rows, columns, depth).

        If it `adds`, that is to the old value, times any `factors` of the columns.
        """

        def finish(sums: Value, at: Operand, column: Operand) -> Value:
            if not adds:
                return sums
            old = self.vector(out, at)
            return sums + (old * self.vector(factors, column) if factors else old)

        rows, columns, depth = shape
        first = Matrix(left, rows).transposed() if transposed else Matrix(left, depth)
        result, second = Matrix(out, columns, start=base), Matrix(right, columns)
        scratch.multiply(self.k, result, first, second, shape, finish)

    def key_range(self, batch: Value, first_query: Value) -> tuple[Operand, Value]:
        """Of a block of queries: where its first block of keys starts, and where its keys end."""
        end = self.scoring.last_key(batch, first_query + (self.width - 1)) + 1
        if not self.problem.limits_before:
            return 0, end
        return self.scoring.first_key(batch, first_query) // self.keys * self.keys, end

    def pairs(self, batch: Value, head: Value, query: Value, key: Value) -> Vector:
        return Vector(self.k, self.scoring.terms, (batch, head, query, key), self.sizes.span)

    def score(self, pairs: Vector, product: Value) -> tuple[Value, Value | None]:
        """As `Scores.of`, for a scaled product, with -inf for a key out of reach."""
        k, problem, scoring, (batch, _, query, key) = self.k, self.problem, self.scoring, pairs.at
        score, gain = self.scores.of(pairs, product, 1.0)
        if problem.hides_keys(self.keys):
            queries = query.cast(int32) + k.const(tuple(range(score.lanes)), int32)
            score = k.where(key.cast(int32) > scoring.last_key(batch, queries), -math.inf, score)
            if problem.limits_before:
                is_early = key.cast(int32) < scoring.first_key(batch, queries)
                score = k.where(is_early, -math.inf, score)
        return score, gain


def forward(problem: Problem, launcher: Launcher, target: Target) -> Results | None:
    if not problem.suits_flash:
        return None
    sizes = Sizes(problem, target)
    layouts = [launcher.strided(x) for x in (problem.query, problem.key, problem.value)]

    def emit(
        k: Builder, operands: Sequence[Array], results: Sequence[Array], terms: Sequence[Formula]
    ) -> None:
        strided = list(zip(operands, layouts, strict=False))
        forward_task(Task(k, sizes, sizes.extras.bound(operands, terms), strided), *results)

    name = f"attention {problem.queries}x{problem.keys}"
    routine = Routine(name, forward_kinds(problem, sizes), problem.flops(1, 1), emit)
    operands = [*(x.base for x in layouts), *sizes.extras.operands]
    return forward_results(problem, launcher.launch(routine, operands, sizes.extras.formulas))


def _by_query(problem: Problem, side: int) -> tuple[Shape, DType]:
    shape = problem.batch, problem.queries, problem.heads, problem.widths[side]
    return shape, problem.query.dtype


def forward_kinds(problem: Problem, sizes: Sizes) -> tuple[tuple[Shape, DType], ...]:
    """Of what `forward_task` writes."""
    numbers = (problem.batch, problem.heads, sizes.queries), float32
    return _by_query(problem, 1), *[numbers] * (1 + problem.scores.keeps_peaks)


def forward_results(problem: Problem, written: Sequence[Node]) -> Results:
    output, *numbers = written
    return Results(
        permute(output, HEADS_SECOND), *(take(x, 2, 0, problem.queries) for x in numbers)
    )


def forward_task(task: Task, output: Array, logs: Array, kept_peaks: Array | None = None) -> None:
    """A task takes one block of queries through all its keys, with a running maximum and sum."""
    k, problem, keys, (features, outs) = task.k, task.problem, task.keys, task.features
    width, lanes, blocks = task.width, task.lanes, task.sizes.query_blocks
    number = k.grid(problem.batch * problem.heads * blocks)
    row, first = number // blocks, (blocks - 1 - number % blocks) * width  # the longest go first
    batch, head = row // problem.heads, row % problem.heads
    block, scores = task.matrix(max(keys, width), max(features, outs)), task.matrix(keys, width)
    products = task.matrix(keys, width)  # masking in place would take slow, masked stores
    queries, sums = task.matrix(features, width), task.matrix(outs, width)
    peaks, totals, factors = (task.matrix(1, width) for _ in range(3))
    task.copy_rows(block, 0, (batch, head, first))
    task.transpose_in(queries, block, 0, task.scores.scale)
    task.fill(sums, 0, outs * width, 0)
    task.fill(peaks, 0, width, -math.inf)
    task.fill(totals, 0, width, 0)

    start, end = task.key_range(batch, first)
    with k.loop(start, end, keys) as first_key:
        at = batch, head // problem.group, first_key
        task.copy_keys(block, 0, at, end)
        task.multiply(products, block, queries, (keys, width, features))
        with k.loop(0, width, task.sizes.span) as column:
            peak, total = k.variable(old := task.span(peaks, column)), k.variable(old)
            with k.loop(0, keys) as n:
                score = task.span(products, n * width + column)
                score, _ = task.score(task.pairs(batch, head, first + column, first_key + n), score)
                k.store(scores, n * width + column, score, lanes)
                peak.set(k.where(score > peak.get(), score, peak.get()))
            shift = k.where(peak.get().eq(-math.inf), 0, peak.get())
            factor = k.apply(Op.EXP, old - shift)
            total.set(task.span(totals, column) * factor)
            with k.loop(0, keys) as n:
                weight = used = k.apply(Op.EXP, task.span(scores, n * width + column) - shift)
                if problem.operands.factors:
                    pairs = task.pairs(batch, head, first + column, first_key + n)
                    used = task.scores.weights(pairs, weight)
                k.store(scores, n * width + column, used, lanes)
                total.set(total.get() + weight)
            for matrix, new in ((peaks, peak.get()), (totals, total.get()), (factors, factor)):
                k.store(matrix, column, new, lanes)
        task.copy_keys(block, 1, at, end)
        shape = outs, width, keys
        task.multiply(sums, block, scores, shape, transposed=True, adds=True, factors=factors)

    with k.loop(0, width, lanes) as column:
        whole, highest = task.vector(totals, column), task.vector(peaks, column)
        log = k.apply(Op.LOG, whole) if kept_peaks else highest + k.apply(Op.LOG, whole)
        place = row * task.sizes.queries + first + column
        k.store(logs, place, k.where(whole.eq(0), math.inf, log))
        if kept_peaks:
            k.store(kept_peaks, place, k.where(whole.eq(0), 0, highest))
        k.store(factors, column, k.where(whole.eq(0), 0, 1 / whole), lanes)
    task.transpose_out(output, sums, 1, (batch, head, first), lambda n: task.vector(factors, n))


def backward(
    problem: Problem, saved: Saved, launcher: Launcher, target: Target
) -> Sequence[Node] | None:
    if not problem.suits_flash:
        return None
    sizes, dtype = Sizes(problem, target), problem.query.dtype
    matrices = problem.query, problem.key, problem.value, saved.gradient
    layouts = [launcher.strided(x) for x in matrices]
    spare = sizes.queries - problem.queries  # rows whose log is infinite get no weight
    rows = pad(saved.logs, 2, 0, spare, math.inf), pad(saved.dots(), 2, 0, spare)

    def emit(
        k: Builder, operands: Sequence[Array], results: Sequence[Array], terms: Sequence[Formula]
    ) -> None:
        strided = list(zip(operands, layouts, strict=False))
        task = Task(k, sizes, sizes.extras.bound(operands, terms), strided)
        _backward(task, operands[4:6], *results)

    kinds = [_by_query(problem, 0)]
    kinds += [
        ((problem.batch, problem.shared_heads, sizes.keys, n), float32) for n in sizes.features
    ]
    kinds += [((problem.batch, problem.heads, sizes.keys, sizes.queries), dtype)] * problem.to_bias
    name = f"attention_backward {problem.queries}x{problem.keys}"
    routine = Routine(name, tuple(kinds), problem.flops(3, 2), emit)
    operands = [*(x.base for x in layouts), *rows, *sizes.extras.operands]
    to_query, *others = launcher.launch(routine, operands, sizes.extras.formulas)
    to_key, to_value, *to_bias = (
        take(take(x, 2, 0, problem.keys), 3, 0, length).cast(dtype)
        for x, length in zip(others, (*problem.widths, problem.queries), strict=False)
    )
    reach = problem.scores, problem.operands.documents  # the blocks beyond it are not written
    to_bias = [within_reach(permute(x, (0, 1, 3, 2)), *reach, 0) for x in to_bias]
    return [permute(to_query, HEADS_SECOND), to_key, to_value, *to_bias]


def _backward(
    task: Task,
    rows: Sequence[Array],
    to_query: Array,
    to_key: Array,
    to_value: Array,
    to_bias: Array | None = None,
) -> None:
    """A task owns one shared head, so it alone adds to that head's gradients, in a fixed order."""
    k, problem, sizes, (logs, dots) = task.k, task.problem, task.sizes, rows
    width, keys, lanes, (features, outs) = task.width, task.keys, task.lanes, task.features
    number = k.grid(problem.batch * problem.shared_heads)
    batch, shared = number // problem.shared_heads, number % problem.shared_heads
    query_rows, gradient_rows = task.matrix(width, features), task.matrix(width, outs)
    queries, gradients, sums = (task.matrix(n, width) for n in (features, outs, features))
    weights, slopes = task.matrix(keys, width), task.matrix(keys, width)
    block = task.matrix(keys, max(features, outs))
    for result, size in ((to_key, features), (to_value, outs)):
        task.fill(result, number * sizes.keys * size, sizes.keys * size, 0)

    with k.loop(0, problem.group) as member, k.loop(0, sizes.queries, width) as first:
        head = shared * problem.group + member
        task.copy_rows(query_rows, 0, (batch, head, first))
        task.copy_rows(gradient_rows, 3, (batch, head, first))
        task.transpose_in(queries, query_rows, 0, task.scores.scale)
        task.transpose_in(gradients, gradient_rows, 1)
        task.fill(sums, 0, features * width, 0)
        with k.loop(*task.key_range(batch, first), keys) as first_key:
            task.copy_rows(block, 2, (batch, shared, first_key))
            task.multiply(slopes, block, gradients, (keys, width, outs))
            task.copy_rows(block, 1, (batch, shared, first_key))
            task.multiply(weights, block, queries, (keys, width, features))
            with k.loop(0, width, sizes.span) as column, k.loop(0, keys) as n:
                row = (batch * problem.heads + head) * sizes.queries + first + column
                score = task.span(weights, at := n * width + column)
                pairs = task.pairs(batch, head, first + column, first_key + n)
                score, gain = task.score(pairs, score)
                softmax = k.apply(Op.EXP, score - task.span(logs, row))
                of_bias, slope, weight = task.scores.gradients(
                    pairs, softmax, task.span(slopes, at), task.span(dots, row), gain
                )
                k.store(weights, at, weight, lanes)
                k.store(slopes, at, slope * task.scores.scale, lanes)
                if to_bias:  # [batch, head, key, query]
                    line = (batch * problem.heads + head) * sizes.keys + first_key + n
                    place = line * sizes.queries + first + column
                    k.store(to_bias, place, of_bias.cast(to_bias.dtype))
            for result, left, right, size in (
                (to_value, weights, gradient_rows, outs),
                (to_key, slopes, query_rows, features),
            ):
                base = (number * sizes.keys + first_key) * size
                task.multiply(result, left, right, (keys, size, width), adds=True, base=base)
            task.multiply(sums, block, slopes, (features, width, keys), transposed=True, adds=True)
        task.transpose_out(to_query, sums, 0, (batch, head, first), lambda n: 1.0)

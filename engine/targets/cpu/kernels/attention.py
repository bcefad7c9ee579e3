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
from engine.graph.movement import pad, permute, take
from engine.graph.node import Node, Shape
from engine.ir.builder import Builder
from engine.ir.program import Array, Operand, Value
from engine.ir.target import Target
from engine.kernels import scratch
from engine.kernels.attention.problem import HEADS_SECOND, Problem, Saved
from engine.kernels.routine import Formula, Launcher, Routine, Strided
from engine.kernels.scratch import Matrix

_KEYS = 64  # in a block
_VECTORS = 4  # of queries in a block


class Sizes:
    def __init__(self, problem: Problem, target: Target) -> None:
        self.lanes = target.vector_bytes // 4
        self.width = self.lanes * min(_VECTORS, ceil_div(problem.queries, self.lanes))
        # Two registers at a time hide the latency of the softmax.
        self.span = self.lanes * (1 if self.width // self.lanes % 2 else 2)
        self.features = round_up(problem.features, self.lanes)
        self.query_blocks = ceil_div(problem.queries, self.width)
        self.queries = self.query_blocks * self.width
        self.keys = round_up(problem.keys, _KEYS)

    def padded_bias(self, problem: Problem) -> Node | None:
        return problem.padded_bias(self.queries, self.keys)


class Task:
    """The steps that the two passes share. Scratch matrices are float32 and row-major."""

    keys = _KEYS

    def __init__(
        self,
        k: Builder,
        problem: Problem,
        sizes: Sizes,
        bias: Formula | None,
        operands: Sequence[tuple[Array, Strided]],
    ) -> None:
        """The operands are the query, the key, the value and perhaps the output's gradient."""
        self.k, self.problem, self.sizes, self.bias = k, problem, sizes, bias
        self.operands = operands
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

    def copy_rows(
        self, to: Array, count: int, array: Array, layout: Strided, at: Sequence[Value], size: int
    ) -> None:
        """`count` rows from [batch, head, first row]. Past `size`, the last row repeats."""
        batch, head, first = at

        def start(row: Value) -> Operand:
            index = batch, head, self.k.minimum(first + row, size - 1)
            return sum((i * s for i, s in zip(index, layout.strides, strict=False)), layout.offset)

        self.copy(to, count, array, start)

    def copy_keys(self, to: Array, side: int, at: Sequence[Value], end: Operand) -> None:
        """A block of the keys, or with `side` 1 of the values. Those from `end` on are masked."""
        self.copy_rows(to, _KEYS, *self.operands[1 + side], at, self.problem.keys)

    def copy(
        self, to: Array, count: int, array: Array, start_of: Callable[[Value], Operand]
    ) -> None:
        k, features = self.k, self.problem.features
        with k.loop(0, count) as row:
            start = start_of(row)
            for column in range(0, features, self.lanes):
                lanes = min(self.lanes, features - column)
                part = k.load(array, start + column, lanes).cast(float32)
                whole = k.filled_up(part, self.lanes)
                k.store(to, row * self.features + column, whole, self.lanes)

    def transpose_in(self, to: Array, rows: Array, factor: float = 1.0) -> None:
        """[query, feature] to [feature, query]."""
        k, lanes = self.k, self.lanes
        with k.loop(0, self.width, lanes) as query, k.loop(0, self.features, lanes) as feature:
            square = [
                self.vector(rows, (query + n) * self.features + feature) for n in range(lanes)
            ]
            for n, column in enumerate(scratch.transposed(k, square)):
                k.store(to, (feature + n) * self.width + query, column * factor, lanes)

    def transpose_out(
        self, result: Array, columns: Array, at: Sequence[Value], factor: Callable[[Value], Operand]
    ) -> None:
        """[feature, query] to the result's rows from [batch, head, first query].

        `factor` gives the vector that scales the queries from some place on.
        """
        k, problem, lanes, (batch, head, first) = self.k, self.problem, self.lanes, at
        rows = self.matrix(self.width, self.features)
        with k.loop(0, self.width, lanes) as query, k.loop(0, self.features, lanes) as feature:
            square = (
                self.vector(columns, (feature + n) * self.width + query) for n in range(lanes)
            )
            for n, line in enumerate(scratch.transposed(k, [x * factor(query) for x in square])):
                k.store(rows, (query + n) * self.features + feature, line, lanes)
        with k.loop(0, k.minimum(problem.queries - first, self.width)) as query:
            row = (batch * problem.queries + first + query) * problem.heads + head
            for start in range(0, problem.features, lanes):
                count = min(lanes, problem.features - start)
                values = k.load(rows, query * self.features + start, count).cast(result.dtype)
                k.store(result, row * problem.features + start, values)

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

    def key_end(self, batch: Value, first_query: Value) -> Operand:
        return self.problem.last_key(first_query + (self.width - 1)) + 1

    def masked(self, score: Value, batch: Value, head: Value, query: Value, key: Value) -> Value:
        """For a vector of queries from `query`."""
        k = self.k
        if self.bias:
            score += self.bias([batch, head, query, key], 2, score.lanes)
        if self.problem.hides_keys(_KEYS):
            queries = query.cast(int32) + k.const(tuple(range(score.lanes)), int32)
            score = k.where(key.cast(int32) > self.problem.last_key(queries), -math.inf, score)
        return score


def forward(problem: Problem, launcher: Launcher, target: Target) -> tuple[Node, Node]:
    sizes = Sizes(problem, target)
    layouts = [launcher.strided(x) for x in (problem.query, problem.key, problem.value)]

    def emit(
        k: Builder, operands: Sequence[Array], results: Sequence[Array], bias: Formula | None
    ) -> None:
        strided = list(zip(operands, layouts, strict=True))
        forward_task(Task(k, problem, sizes, bias, strided), *results)

    shapes = forward_results(problem, sizes)
    routine = Routine(f"attention {problem.queries}x{problem.keys}", shapes, problem.flops(2), emit)
    output, logs = launcher.launch(routine, [x.base for x in layouts], sizes.padded_bias(problem))
    return permute(output, HEADS_SECOND), take(logs, 2, 0, problem.queries)


def forward_results(problem: Problem, sizes: Sizes) -> tuple[tuple[Shape, DType], ...]:
    return (
        ((problem.batch, problem.queries, problem.heads, problem.features), problem.query.dtype),
        ((problem.batch, problem.heads, sizes.queries), float32),
    )


def forward_task(task: Task, output: Array, logs: Array) -> None:
    """A task takes one block of queries through all its keys, with a running maximum and sum."""
    k, problem, query = task.k, task.problem, task.operands[0]
    width, features, lanes, blocks = task.width, task.features, task.lanes, task.sizes.query_blocks
    number = k.grid(problem.batch * problem.heads * blocks)
    row, first = number // blocks, (blocks - 1 - number % blocks) * width  # the longest go first
    batch, head = row // problem.heads, row % problem.heads
    block, scores = task.matrix(max(_KEYS, width), features), task.matrix(_KEYS, width)
    products = task.matrix(_KEYS, width)  # masking in place would take slow, masked stores
    queries, sums = task.matrix(features, width), task.matrix(features, width)
    peaks, totals, factors = (task.matrix(1, width) for _ in range(3))
    task.copy_rows(block, width, *query, (batch, head, first), problem.queries)
    task.transpose_in(queries, block, problem.scale)
    task.fill(sums, 0, features * width, 0)
    task.fill(peaks, 0, width, -math.inf)
    task.fill(totals, 0, width, 0)

    with k.loop(0, end := task.key_end(batch, first), _KEYS) as first_key:
        at = batch, head // problem.group, first_key
        task.copy_keys(block, 0, at, end)
        task.multiply(products, block, queries, (_KEYS, width, features))
        with k.loop(0, width, task.sizes.span) as column:
            peak, total = k.variable(old := task.span(peaks, column)), k.variable(old)
            with k.loop(0, _KEYS) as n:
                score = task.span(products, n * width + column)
                score = task.masked(score, batch, head, first + column, first_key + n)
                k.store(scores, n * width + column, score, lanes)
                peak.set(k.where(score > peak.get(), score, peak.get()))
            shift = k.where(peak.get().eq(-math.inf), 0, peak.get())
            factor = k.apply(Op.EXP, old - shift)
            total.set(task.span(totals, column) * factor)
            with k.loop(0, _KEYS) as n:
                weight = k.apply(Op.EXP, task.span(scores, n * width + column) - shift)
                k.store(scores, n * width + column, weight, lanes)
                total.set(total.get() + weight)
            for matrix, new in ((peaks, peak.get()), (totals, total.get()), (factors, factor)):
                k.store(matrix, column, new, lanes)
        task.copy_keys(block, 1, at, end)
        shape = features, width, _KEYS
        task.multiply(sums, block, scores, shape, transposed=True, adds=True, factors=factors)

    with k.loop(0, width, lanes) as column:
        whole = task.vector(totals, column)
        log = task.vector(peaks, column) + k.apply(Op.LOG, whole)
        place = row * task.sizes.queries + first + column
        k.store(logs, place, k.where(whole.eq(0), math.inf, log))
        k.store(factors, column, k.where(whole.eq(0), 0, 1 / whole), lanes)
    task.transpose_out(output, sums, (batch, head, first), lambda n: task.vector(factors, n))


def backward(problem: Problem, saved: Saved, launcher: Launcher, target: Target) -> Sequence[Node]:
    sizes = Sizes(problem, target)
    matrices = problem.query, problem.key, problem.value, saved.gradient
    layouts = [launcher.strided(x) for x in matrices]
    spare = sizes.queries - problem.queries  # rows whose log is infinite get no weight
    rows = pad(saved.logs, 2, 0, spare, math.inf), pad(saved.dots(), 2, 0, spare)

    def emit(
        k: Builder, operands: Sequence[Array], results: Sequence[Array], bias: Formula | None
    ) -> None:
        strided = list(zip(operands, layouts, strict=False))
        _backward(Task(k, problem, sizes, bias, strided), operands[4:], results)

    dtype = problem.query.dtype
    shared = (problem.batch, problem.shared_heads, sizes.keys, sizes.features), float32
    shapes = forward_results(problem, sizes)[0], shared, shared
    name = f"attention_backward {problem.queries}x{problem.keys}"
    routine, operands = Routine(name, shapes, problem.flops(5), emit), [x.base for x in layouts]
    to_query, *others = launcher.launch(routine, [*operands, *rows], sizes.padded_bias(problem))
    cut = (take(take(x, 2, 0, problem.keys), 3, 0, problem.features).cast(dtype) for x in others)
    return [permute(to_query, HEADS_SECOND), *cut]


def _backward(task: Task, rows: Sequence[Array], results: Sequence[Array]) -> None:
    """A task owns one shared head, so it alone adds to that head's gradients, in a fixed order."""
    k, problem, sizes = task.k, task.problem, task.sizes
    query, key, value, gradient = task.operands
    (logs, dots), (to_query, to_key, to_value) = rows, results
    width, features, lanes = task.width, task.features, task.lanes
    number = k.grid(problem.batch * problem.shared_heads)
    batch, shared = number // problem.shared_heads, number % problem.shared_heads
    query_rows, gradient_rows = task.matrix(width, features), task.matrix(width, features)
    queries, gradients, sums = (task.matrix(features, width) for _ in range(3))
    weights, slopes = task.matrix(_KEYS, width), task.matrix(_KEYS, width)
    block = task.matrix(_KEYS, features)
    for result in (to_key, to_value):
        task.fill(result, number * sizes.keys * features, sizes.keys * features, 0)

    with k.loop(0, problem.group) as member, k.loop(0, sizes.queries, width) as first:
        head = shared * problem.group + member
        task.copy_rows(query_rows, width, *query, (batch, head, first), problem.queries)
        task.copy_rows(gradient_rows, width, *gradient, (batch, head, first), problem.queries)
        task.transpose_in(queries, query_rows, problem.scale)
        task.transpose_in(gradients, gradient_rows)
        task.fill(sums, 0, features * width, 0)
        with k.loop(0, task.key_end(batch, first), _KEYS) as first_key:
            task.copy_rows(block, _KEYS, *value, (batch, shared, first_key), problem.keys)
            task.multiply(slopes, block, gradients, (_KEYS, width, features))
            task.copy_rows(block, _KEYS, *key, (batch, shared, first_key), problem.keys)
            task.multiply(weights, block, queries, (_KEYS, width, features))
            with k.loop(0, width, sizes.span) as column, k.loop(0, _KEYS) as n:
                row = (batch * problem.heads + head) * sizes.queries + first + column
                score = task.span(weights, at := n * width + column)
                score = task.masked(score, batch, head, first + column, first_key + n)
                weight = k.apply(Op.EXP, score - task.span(logs, row))
                slope = weight * (task.span(slopes, at) - task.span(dots, row))
                k.store(weights, at, weight, lanes)
                k.store(slopes, at, slope * problem.scale, lanes)
            base, shape = (number * sizes.keys + first_key) * features, (_KEYS, features, width)
            task.multiply(to_value, weights, gradient_rows, shape, adds=True, base=base)
            task.multiply(to_key, slopes, query_rows, shape, adds=True, base=base)
            task.multiply(sums, block, slopes, (features, width, _KEYS), transposed=True, adds=True)
        task.transpose_out(to_query, sums, (batch, head, first), lambda n: 1.0)

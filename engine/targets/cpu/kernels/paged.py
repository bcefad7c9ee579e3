"""Attention over a paged cache on a CPU. Its time follows the counts, not the table's width."""

from __future__ import annotations

import math
from collections.abc import Sequence

from engine.base.dtypes import float32
from engine.base.expr import ceil_div
from engine.base.opcodes import Op
from engine.graph.attention import Operands
from engine.graph.movement import expand, replaced
from engine.graph.node import Node, const
from engine.ir.builder import Builder
from engine.ir.program import Array, Operand, Value
from engine.ir.target import Target
from engine.kernels.attention.paged import MOST_PARTS, Paged, attend_in_parts
from engine.kernels.attention.problem import Problem
from engine.kernels.routine import Formula, Launcher, Routine
from engine.kernels.unpacking import as_float32
from engine.targets.cpu.kernels.attention import (
    Sizes,
    Task,
    forward_kinds,
    forward_results,
    forward_task,
)

_TASKS = 12  # wanted
_LEAST_PAGES = 4  # in a part
_SCORES = 1 << 18  # that a task may hold


def attend(problem: Paged, launcher: Launcher, target: Target) -> Node:
    if problem.has_few_queries:
        return attend_in_parts(problem, _Decoding(problem, target), launcher)
    return _prefill(problem, launcher, target)


class _Decoding:
    """A task scores its part's pages for one shared head, and then weighs their values."""

    def __init__(self, problem: Paged, target: Target) -> None:
        self.problem, features, width = problem, problem.features, problem.table.shape[1]
        self.count = problem.counts.numel * problem.shared_heads
        parts = min(ceil_div(_TASKS, self.count), MOST_PARTS, ceil_div(width, _LEAST_PAGES))
        self.parts = max(parts, ceil_div(problem.group * problem.capacity, _SCORES))
        self.room = max(ceil_div(width, self.parts), _LEAST_PAGES) * problem.page  # for its tokens
        self.lanes = min(target.vector_bytes // 4, features & -features)
        self.columns = range(0, features, self.lanes)

    def emit(self, k: Builder, operands: Sequence[Array], results: Sequence[Array]) -> None:
        problem, parts, room, lanes = self.problem, self.parts, self.room, self.lanes
        group, page, features = problem.group, problem.page, problem.features
        (query, pages, table, counts), (peaks, totals, sums) = operands, results
        task = k.grid(self.count * parts)
        part, shared = task // self.count, task % self.count
        row, head = shared // problem.shared_heads, shared % problem.shared_heads
        count, scores = k.load(counts, row).cast(k.index), k.shared(float32, group * room)
        length = k.maximum((count + (page * parts - 1)) // (page * parts), _LEAST_PAGES) * page
        first = part * length
        size = k.minimum(count - first, length)  # of the part; it may be negative
        # A table holds little more than a window, so the tokens before that are few.
        hidden = problem.first(count) - first

        def start(token: Value) -> Value:
            return problem.start(k, table, row // problem.counts.shape[1], head, first + token)

        def fetch(at: Value, member: Value) -> None:
            """Each member of the group asks for its share of a page."""
            line = 64 // pages.dtype.itemsize
            with k.loop(member * line, page * features, group * line, unroll=4) as n:
                k.prefetch(pages, at + n)

        def result(member: Value) -> Value:
            return (shared * group + member) * parts + part

        with k.loop(0, size, page) as token, k.loop(0, group) as member:
            fetch(start(k.minimum(token + page, size - 1) // page * page), member)
            dots = self._dots(pages, start(token), query, (shared * group + member) * features)
            seen = k.const(tuple(range(page)), float32) < (size - token).cast(float32)
            if problem.scores.window:
                seen &= k.const(tuple(range(page)), float32) >= (hidden - token).cast(float32)
            score = k.where(seen, problem.score(k.sum_each(dots)), -math.inf)
            k.store(scores, member * room + token, score, page)

        with k.loop(0, group) as member:
            peak, total = _weigh(k, scores, member * room, size, page)
            k.store(peaks, result(member), peak)
            k.store(totals, result(member), total)
            for column in self.columns:
                k.store(sums, result(member) * features + column, k.const(0, float32, lanes), lanes)

        with k.loop(0, size, page) as token, k.loop(0, group) as member:
            fetch(start(k.minimum(token + page, size - 1) // page * page) + page * features, member)
            values, at = start(token) + page * features, result(member) * features
            mixed = {column: k.variable(self._vector(sums, at + column)) for column in self.columns}
            skipped = k.maximum(hidden - token, 0) if problem.scores.window else 0
            with k.loop(skipped, k.minimum(size - token, page), unroll=2) as n:
                weight = k.load(scores, member * room + token + n)
                for column, part_sum in mixed.items():
                    value = self._vector(pages, values + n * features + column)
                    part_sum.set(k.fma(weight, value, part_sum.get()))
            for column, part_sum in mixed.items():
                k.store(sums, at + column, part_sum.get(), lanes)

    def _vector(self, array: Array, at: Value) -> Value:
        return as_float32(at.builder.load(array, at, self.lanes, self.lanes))

    def _dots(self, pages: Array, keys: Value, query: Array, at: Value) -> list[Value]:
        """For each key of a page, a vector whose lanes add up to its score."""
        k, features = at.builder, self.problem.features
        dots = [k.const(0, float32, self.lanes)] * self.problem.page
        for column in self.columns:
            x = self._vector(query, at + column)
            for n, dot in enumerate(dots):
                dots[n] = k.fma(x, self._vector(pages, keys + (n * features + column)), dot)
        return dots


def _weigh(k: Builder, scores: Array, start: Value, size: Value, lanes: int) -> tuple[Value, Value]:
    """Turn scores into exp(score - peak), in place. Gives the peak and their sum."""
    highest, total = (k.variable(k.const(x, float32, lanes)) for x in (-math.inf, 0))
    with k.loop(start, start + size, lanes) as at:
        highest.set(k.maximum(highest.get(), k.load(scores, at, lanes, lanes)))
    peak = k.fold(Op.MAX, highest.get())
    shift = k.where(peak.eq(-math.inf), 0, peak)
    with k.loop(start, start + size, lanes) as at:
        weights = k.apply(Op.EXP, k.load(scores, at, lanes, lanes) - shift)
        k.store(scores, at, weights, lanes)
        total.set(total.get() + weights)
    return peak, k.fold(Op.ADD, total.get())


class _PagedTask(Task):
    """Flash attention's task, with the keys and values found through the table."""

    paged: Paged
    pages: Array
    table: Array
    counts: Array

    def key_range(self, batch: Value, first_query: Value) -> tuple[Operand, Value]:
        k, queries = self.k, self.problem.queries
        least, most = (k.variable(k.const(n, k.index)) for n in (self.paged.capacity, 0))
        with k.loop(first_query, k.minimum(first_query + self.width, queries)) as query:
            count = k.load(self.counts, batch * queries + query).cast(k.index)
            most.set(k.maximum(most.get(), count))
            with k.when(count > 0):
                least.set(k.minimum(least.get(), self.paged.first(count)))
        self._first = least.get()
        return self._first // self.keys * self.keys, most.get()

    def copy_keys(self, to: Array, side: int, at: Sequence[Value], end: Operand) -> None:
        """In place of a token that no query sees, which may be NaN, it takes the nearest."""
        k, (batch, head, first), paged = self.k, at, self.paged

        def start(row: Value) -> Value:
            token = k.minimum(k.maximum(first + row, self._first), end - 1)
            return (
                paged.start(k, self.table, batch, head, token) + side * paged.page * paged.features
            )

        self.copy(to, self.keys, self.pages, start, side)


def _prefill(problem: Paged, launcher: Launcher, target: Target) -> Node:
    query = problem.query
    shape = replaced(query.shape, 1, problem.shared_heads)
    keys = expand(const(0, (), query.dtype, query.device), replaced(shape, 2, problem.capacity))
    matrices = Operands(query, keys, keys, problem.bias())
    flash = Problem(problem.scores._replace(window=None), matrices, has_own_range=True)
    sizes, layout = Sizes(flash, target), launcher.strided(query)

    def emit(
        k: Builder, operands: Sequence[Array], results: Sequence[Array], terms: Sequence[Formula]
    ) -> None:
        task = _PagedTask(k, sizes, sizes.extras.bound(operands, terms), [(operands[0], layout)])
        task.paged, (task.pages, task.table, task.counts) = problem, operands[1:]
        forward_task(task, *results)

    routine = Routine(f"paged_attention {query.shape[2]}", forward_kinds(flash, sizes), 0, emit)
    operands = layout.base, problem.pages, problem.table, problem.counts
    launched = launcher.launch(routine, operands, sizes.extras.formulas)
    return problem.output(forward_results(flash, launched))

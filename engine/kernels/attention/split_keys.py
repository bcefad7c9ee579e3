"""Attention over a paged cache on any GPU."""

from __future__ import annotations

import math
from collections.abc import Sequence

from engine.base.dtypes import float8_e4m3fn, float32, uint8
from engine.base.expr import ceil_div
from engine.base.opcodes import Op
from engine.graph import attention
from engine.graph.movement import expand, reshape, take
from engine.graph.node import Node, where
from engine.graph.primitives import gather, reduce
from engine.ir.builder import Builder
from engine.ir.functions import approximate
from engine.ir.launch import block_size
from engine.ir.program import Array, Value, Variable
from engine.ir.target import Target
from engine.kernels.attention import paged_products
from engine.kernels.attention.paged import MOST_PARTS, Paged, attend_in_parts, joined
from engine.kernels.routine import Launcher
from engine.kernels.unpacking import as_float32

_THREADS = 128
_MOST_HEADS = 4  # of a group, that share one read of the keys and values
_SECTOR = 32  # elements that a prefetch brings
_BLOCKS = 4  # wanted for each multiprocessor


class _Decoding:
    """A block takes some heads of one group through every `parts`-th chunk of a query's keys.

    Each thread scores one key of the chunk. Then the threads form teams, with a vector of features
    for each thread. A team weighs its share of the values, with a running maximum of its own.
    """

    def __init__(self, problem: Paged, target: Target) -> None:
        self.problem, features = problem, problem.features
        self.lanes = min(8, features & -features)
        self.team = features // self.lanes
        self.threads = max(min(_THREADS, block_size(target)), self.team)
        self.teams = self.threads // self.team
        fills_the_cores = problem.query.numel // features >= target.cores
        most = _MOST_HEADS if fills_the_cores else 1
        self.heads = max(n for n in range(1, most + 1) if problem.group % n == 0)
        self.count = problem.query.numel // (self.heads * features)
        wanted = ceil_div(_BLOCKS * target.cores, self.count)
        self.parts = min(wanted, MOST_PARTS, ceil_div(problem.capacity, self.threads))

    def emit(self, k: Builder, operands: Sequence[Array], results: Sequence[Array]) -> None:
        problem, (query, pages, table, counts) = self.problem, operands
        block, thread = k.grid(self.count * self.parts, self.threads), k.thread()
        k.kernel.resident_blocks = _BLOCKS
        part, first_head = block // self.count, block % self.count * self.heads
        row, head = first_head // problem.query.shape[1], first_head % problem.query.shape[1]
        count = k.load(counts, row).cast(k.index)
        scores = k.shared(float32, self.heads * self.threads)
        starts = k.shared(k.index, self.threads)
        empty = k.const(-math.inf, float32), k.const(0, float32), k.const(0, float32, self.lanes)
        states = [list(map(k.variable, empty)) for _ in range(self.heads)]  # peak, total and sums
        with k.loop(
            part * self.threads + problem.first(count), count, self.parts * self.threads
        ) as first:
            token, batch = k.minimum(first + thread, count - 1), row // problem.counts.shape[1]
            start = problem.start(k, table, batch, head // problem.group, token)
            k.store(starts, thread, start + problem.page * problem.features)
            for line in range(0, problem.features, _SECTOR):
                k.prefetch(pages, start + (problem.page * problem.features + line))
            dots = self._score(k, query, first_head, pages, start)
            for member, dot in enumerate(dots):
                score = k.where(first + thread < count, problem.score(dot), -math.inf)
                k.store(scores, member * self.threads + thread, score)
            k.barrier()
            self._mix(k, pages, starts, scores, states)
            k.barrier()
        self._finish(k, states, first_head, part, results)

    def _score(
        self, k: Builder, query: Array, first_head: Value, pages: Array, start: Value
    ) -> list[Value]:
        features, lanes = self.problem.features, self.lanes
        dots = [k.variable(k.const(0, float32)) for _ in range(self.heads)]
        with k.loop(0, features, lanes, unroll=16 if self.heads == 1 else 8) as column:
            key = as_float32(k.load(pages, start + column, lanes, lanes))
            for member, dot in enumerate(dots):
                x = k.load(query, (first_head + member) * features + column, lanes, lanes)
                for lane in range(lanes):
                    dot.set(k.fma(x[lane], key[lane], dot.get()))
        return [dot.get() for dot in dots]

    def _mix(
        self,
        k: Builder,
        pages: Array,
        starts: Array,
        scores: Array,
        states: Sequence[Sequence[Variable]],
    ) -> None:
        team, column = k.thread() // self.team, k.thread() % self.team * self.lanes
        shifts = []
        for member, (peak, total, sums) in enumerate(states):
            old = peak.get()
            with k.loop(team, self.threads, self.teams, unroll=4) as key:
                peak.set(k.maximum(peak.get(), k.load(scores, member * self.threads + key)))
            shifts.append(shift := k.where(peak.get().eq(-math.inf), 0, peak.get()))
            factor = approximate.apply(Op.EXP, old - shift)
            total.set(total.get() * factor)
            sums.set(sums.get() * factor)
        with k.loop(team, self.threads, self.teams, unroll=8) as key:
            value = k.load(pages, k.load(starts, key) + column, self.lanes, self.lanes)
            for member, ((_, total, sums), shift) in enumerate(zip(states, shifts, strict=True)):
                score = k.load(scores, member * self.threads + key)
                weight = approximate.apply(Op.EXP, score - shift)
                total.set(total.get() + weight)
                sums.set(k.fma(weight, as_float32(value), sums.get()))

    def _finish(
        self,
        k: Builder,
        states: Sequence[Sequence[Variable]],
        first_head: Value,
        part: Value,
        results: Sequence[Array],
    ) -> None:
        """Join the teams' states. Threads past the last whole team have none that counts."""
        thread, lanes, threads = k.thread(), self.lanes, self.threads
        boards = [k.shared(float32, self.heads * threads * x.lanes) for x in states[0]]
        for member, state in enumerate(states):
            for board, x in zip(boards, state, strict=True):
                k.store(board, (member * threads + thread) * x.lanes, x.get(), x.lanes)
        k.barrier()
        with k.loop(thread, self.heads * self.team, threads) as item:
            head, place = item // self.team, item % self.team
            bounds = head * threads + place, head * threads + self.teams * self.team, self.team
            peak, total, sums = joined(k, boards, bounds, lambda other: other * lanes, lanes)
            at = (first_head + head) * self.parts + part
            k.store(results[2], (at * self.team + place) * lanes, sums, lanes)
            with k.when(place.eq(0)):
                k.store(results[0], at, peak)
                k.store(results[1], at, total)


def attend(problem: Paged, launcher: Launcher, target: Target) -> Node:
    kinds = problem.query.dtype, problem.pages.dtype, problem.features
    instruction = paged_products.instruction_for(target, *kinds)
    if instruction and problem.query.shape[2] <= paged_products.MOST_QUERIES:
        return paged_products.attend(problem, instruction, launcher, target)
    if not problem.has_few_queries:
        return _prefill(problem)
    return attend_in_parts(problem, _Decoding(problem, target), launcher)


def _prefill(problem: Paged) -> Node:
    """A copy of each row's pages in order, for flash attention. Its time follows the capacity."""
    batch, width = problem.table.shape
    heads, page, features = problem.shared_heads, problem.page, problem.features
    pages = reshape(problem.table, (batch, 1, 1, width, 1, 1))
    pages = expand(pages, (batch, heads, 2, width, page, features))
    shape = batch, heads, 2, width * page, features
    rows = reshape(gather(problem.pages, [pages, 1, 2, 4, 5]), shape)
    if rows.dtype is uint8:
        rows = Node(Op.DECODE, (rows,), float8_e4m3fn, shape, float32, rows.device)
    rows = rows.cast(problem.query.dtype)
    first, end = reduce(problem.firsts(), Op.MIN, [1]), reduce(problem.counts, Op.MAX, [1])
    seen = problem.between(reshape(first, (batch,)), reshape(end, (batch,)), (batch, width * page))
    seen = expand(reshape(seen, (batch, 1, 1, width * page, 1)), shape)
    rows = where(seen, rows, 0)  # what is left elsewhere may be NaN
    key, value = (reshape(take(rows, 2, n, 1), (batch, heads, *shape[3:])) for n in (0, 1))
    operands = attention.Operands(problem.query, key, value, problem.bias())
    return problem.output(attention.attend(problem.scores._replace(window=None), operands))

"""Attention over a paged cache: what a target's kernels are given, and what they share.

See `graph.attention.attend_pages` for the operation. A few queries split their keys among blocks
or tasks, as in Flash-Decoding. Many are given to flash attention.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from engine.base.dtypes import DType, float32, int32
from engine.base.opcodes import Op
from engine.graph.attention import Results, Scores, across, with_sinks
from engine.graph.movement import expand, permute, reshape
from engine.graph.node import Node, Shape, apply, const, iota, where
from engine.ir.builder import Builder
from engine.ir.functions import approximate
from engine.ir.launch import each
from engine.ir.program import Array, Operand, Value
from engine.kernels.attention.problem import HEADS_SECOND, Vector
from engine.kernels.routine import Formula, Launcher, Routine

MOST_PARTS = 16
_FEW = 8  # queries in a row


@dataclass(frozen=True, eq=False)
class Paged:
    scores: Scores
    query: Node
    pages: Node
    table: Node
    counts: Node
    sinks: Node | None = None

    @property
    def has_few_queries(self) -> bool:
        return self.query.shape[2] <= _FEW

    @property
    def features(self) -> int:
        return self.query.shape[3]

    @property
    def shared_heads(self) -> int:
        return self.pages.shape[1]

    @property
    def group(self) -> int:
        return self.query.shape[1] // self.shared_heads

    @property
    def page(self) -> int:
        """The tokens in one."""
        return self.pages.shape[3]

    @property
    def capacity(self) -> int:
        return self.table.shape[1] * self.page

    def start(self, k: Builder, table: Array, batch: Value, head: Operand, token: Value) -> Value:
        """Where a token's key lies. Its value lies `page` × `features` further on."""
        page = k.load(table, batch * self.table.shape[1] + token // self.page).cast(k.index)
        block = (page * self.shared_heads + head) * 2
        return (block * self.page + token % self.page) * self.features

    def first(self, count: Value) -> Value:
        """The first token that a query sees."""
        k, window = count.builder, self.scores.window
        return k.const(0, count.dtype) if window is None else k.maximum(count - window, 0)

    def score(self, product: Value) -> Value:
        """From one that is scaled already."""
        return self.scores.of(Vector(product.builder), product, 1.0)[0]

    # For the kernels of ordinary attention

    def firsts(self) -> Node:
        """`first` for each query. One that sees nothing gets the capacity."""
        firsts = self.counts - (self.scores.window or self.capacity)
        return where(self.counts.eq(0), self.capacity, apply(Op.MAX, firsts, 0))

    def between(self, firsts: Node, ends: Node, shape: Shape) -> Node:
        """Whether each token along the last dimension lies in a range, given for the others."""
        token = iota(shape, len(shape) - 1, ends.device, int32)
        inside = token < across(ends, shape)
        return inside & (token >= across(firsts, shape)) if self.scores.window else inside

    def bias(self) -> Node:
        """[batch, heads, queries, capacity]. It holds the window too."""
        shape, (batch, queries) = (*self.query.shape[:3], self.capacity), self.counts.shape
        firsts, ends = (reshape(x, (batch, 1, queries)) for x in (self.firsts(), self.counts))
        zeros = const(0, shape, float32, ends.device)
        return where(self.between(firsts, ends, shape), zeros, -math.inf)

    def output(self, results: Results) -> Node:
        if self.sinks:
            sinks = expand(reshape(self.sinks, (1, self.sinks.numel, 1)), results.logs.shape)
            results, _ = with_sinks(results, sinks)
        return results.output


class Split(Protocol):
    """A kernel that writes a softmax's pieces for each part of each query's keys.

    The operands are float32 queries [batch, queries, heads, features] times the scale, the pages,
    the table and the counts. The results are float32 [batch, queries, heads, parts]: the highest
    score or -inf, and the sum of exp(score - that); and, with features, the values so weighted.
    """

    parts: int

    def emit(self, k: Builder, operands: Sequence[Array], results: Sequence[Array]) -> None: ...


def attend_in_parts(problem: Paged, split: Split, launcher: Launcher) -> Node:
    query = permute(problem.query, HEADS_SECOND).cast(float32) * problem.scores.scale
    name, kinds = (
        f"paged_attention {math.prod(query.shape[:2])}",
        kinds_of_parts(query.shape, split.parts),
    )
    routine = Routine(name, kinds, 0, lambda k, operands, out, _: split.emit(k, operands, out))
    pieces = launcher.launch(routine, (query, problem.pages, problem.table, problem.counts))
    return permute(join_parts(problem, pieces, launcher), HEADS_SECOND)


def kinds_of_parts(query: Shape, parts: int) -> tuple[tuple[Shape, DType], ...]:
    """Of a `Split`'s results."""
    rows = (*query[:3], parts)
    return (rows, float32), (rows, float32), ((*rows, query[3]), float32)


def join_parts(problem: Paged, pieces: Sequence[Node], launcher: Launcher) -> Node:
    """[batch, queries, heads, features]"""
    *rows, parts, features = pieces[2].shape
    shape, operands = (*rows, features), [*pieces, *filter(None, [problem.sinks])]
    join = functools.partial(_join, shape, parts)
    routine = Routine(f"join {parts}", ((shape, problem.query.dtype),), 0, join)
    return launcher.launch(routine, operands)[0]


def _join(
    shape: Shape,
    parts: int,
    k: Builder,
    pieces: Sequence[Array],
    results: Sequence[Array],
    formulas: Sequence[Formula],
) -> None:
    features = shape[-1]
    lanes = min(features & -features, 2 if k.target.simt else 64)
    with each(k, math.prod(shape) // lanes, parts * lanes) as item:
        first, column = item * lanes // features * parts, item * lanes % features
        places = first, first + parts, 1
        peak, total, sums = joined(k, pieces[:3], places, lambda at: at * features + column, lanes)
        for sinks in pieces[3:]:
            sink = k.load(sinks, item * lanes // features % shape[2])
            total += k.where(total.eq(0), 0, approximate.apply(Op.EXP, sink - peak))
        output = sums * k.where(total.eq(0), 0, 1 / total)
        k.store(results[0], item * lanes, output.cast(results[0].dtype), lanes)


def joined(
    k: Builder,
    pieces: Sequence[Array],
    places: tuple[Operand, Operand, int],
    start_of: Callable[[Value], Value],
    lanes: int,
) -> tuple[Value, Value, Value]:
    """The pieces of one softmax from those in a range of places, for a vector of features."""
    peaks, totals, vectors = pieces
    peak, total = (k.variable(k.const(x, float32)) for x in (-math.inf, 0))
    sums, unroll = k.variable(k.const(0, float32, lanes)), MOST_PARTS if k.target.simt else 1
    with k.loop(*places, unroll) as at:
        peak.set(k.maximum(peak.get(), k.load(peaks, at)))
    shift = k.where(peak.get().eq(-math.inf), 0, peak.get())
    with k.loop(*places, unroll) as at:
        factor = approximate.apply(Op.EXP, k.load(peaks, at) - shift)
        total.set(k.fma(factor, k.load(totals, at), total.get()))
        sums.set(k.fma(factor, k.load(vectors, start_of(at), lanes, lanes), sums.get()))
    return peak.get(), total.get(), sums.get()

"""Attention over a paged cache: what a target's kernels are given, and what they share.

A family's module has two functions. See `graph.attention.attend_pages` for the operation.

    split(problem, target) -> Split      for a few queries: the kernel that takes parts of the keys
    tiled(problem, launcher, target) -> Node      for many queries: the result
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

from engine.dtypes import float32, int32
from engine.graph.movement import expand, permute, reshape
from engine.graph.node import Node, apply, const, iota, where
from engine.graph.primitives import reduce
from engine.ir.builder import Builder
from engine.ir.program import Array, Operand, Value
from engine.kernels.attention import HEADS_SECOND
from engine.kernels.routine import Formula, Launcher, Routine
from engine.opcodes import Op
from engine.target import Target

MOST_PARTS = 16  # that one elementwise kernel still adds up
_FEW = 8  # queries in a row


@dataclass(frozen=True, eq=False)
class Paged:
    query: Node
    pages: Node
    table: Node
    counts: Node

    @property
    def scale(self) -> float:
        return float(self.features**-0.5)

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

    def bias(self) -> Node:
        """[batch, heads, queries, capacity], for the kernels of ordinary attention."""
        shape, (batch, queries) = (*self.query.shape[:3], self.capacity), self.counts.shape
        counts = expand(reshape(self.counts, (batch, 1, queries, 1)), shape)
        zeros = const(0, shape, float32, counts.device)
        return where(iota(shape, 3, counts.device, int32) < counts, zeros, -math.inf)

    def longest(self) -> Node:
        """Each row's greatest count, [batch, 1]."""
        return reduce(self.counts, Op.MAX, [1])


class Split(NamedTuple):
    """`emit(k, operands, results)` writes a softmax's pieces for each part of each query's keys.

    The operands are float32 queries [batch, queries, heads, features] times the scale, the pages,
    the table and the counts. The results are float32 [batch, queries, heads, parts]: the highest
    score or -inf, and the sum of exp(score - that); and, with features, the values so weighted.
    """

    parts: int
    emit: Callable[[Builder, Sequence[Array], Sequence[Array]], None]


def attend(problem: Paged, family: ModuleType, launcher: Launcher, target: Target) -> Node:
    if problem.query.shape[2] > _FEW:
        result: Node = family.tiled(problem, launcher, target)
        return result
    split: Split = family.split(problem, target)

    def emit(
        k: Builder, operands: Sequence[Array], results: Sequence[Array], _: Formula | None
    ) -> None:
        split.emit(k, operands, results)

    query = permute(problem.query, HEADS_SECOND).cast(float32) * problem.scale
    rows = (*query.shape[:3], split.parts)
    shapes = ((*rows, 1), float32), ((*rows, 1), float32), ((*rows, problem.features), float32)
    routine = Routine(f"paged_attention {math.prod(query.shape[:2])}", shapes, 0, emit)
    operands = query, problem.pages, problem.table, problem.counts
    output = _joined(*launcher.launch(routine, operands))
    return permute(reshape(output, query.shape).cast(problem.query.dtype), HEADS_SECOND)


def _joined(peaks: Node, totals: Node, sums: Node) -> Node:
    peak = reduce(peaks, Op.MAX, [3])
    weights = apply(Op.EXP, peaks - expand(where(peak.eq(-math.inf), 0, peak), peaks.shape))
    total = reduce(weights * totals, Op.ADD, [3])
    shares = weights / expand(where(total.eq(0), 1, total), peaks.shape)
    return reduce(sums * expand(shares, sums.shape), Op.ADD, [3])

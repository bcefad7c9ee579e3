"""Attention on any GPU, as launches of the passes of `flash`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from engine.base.dtypes import DType, float32
from engine.base.expr import round_up
from engine.graph.attention import Results, Saved, within_reach
from engine.graph.movement import pad, permute, take
from engine.graph.node import Node, Shape
from engine.ir.builder import Builder
from engine.ir.launch import block_size
from engine.ir.program import Array
from engine.ir.target import Target
from engine.ir.tiles.instructions import multiply_add
from engine.ir.tiles.memory import VECTOR_BYTES
from engine.kernels.attention.feed import Feed
from engine.kernels.attention.flash import Forward, Pass, ToKey, ToQuery
from engine.kernels.attention.problem import HEADS_SECOND, Problem
from engine.kernels.attention.work import (
    FORWARD,
    TO_KEY,
    TO_QUERY,
    Bundle,
    Matrix,
    Role,
    Tiling,
    Work,
)
from engine.kernels.routine import Formula, Launcher, Routine, Strided

_Bundle = tuple[Sequence[Node], Node | None]  # matrices, and a number for each of their rows


def multiply_add_tilings(problem: Problem, role: Role, target: Target) -> Iterator[Tiling]:
    """Staging matters most for the streams, which all of a block's warps read."""
    instruction = multiply_add(float32, *((4, 8) if target.max_threads >= 32 else (1, 1)))
    groups = min(block_size(target) // instruction.threads, 4)
    yield Tiling(instruction, groups, 32, 1)
    yield Tiling(instruction, groups, 32, 1, own_stages=0)
    yield Tiling(instruction, groups, 32, 0, own_stages=0)
    yield Tiling(instruction, 1, 32, 0, own_stages=0)


@dataclass(frozen=True)
class FlashAttention:
    """A pass gets the first of `tilings` that fits the target's shared memory, if any does."""

    tilings: Callable[[Problem, Role, Target], Iterator[Tiling]] = multiply_add_tilings
    feed: Callable[[Tiling], type[Feed]] = lambda tiling: Feed

    def forward(self, problem: Problem, launcher: Launcher, target: Target) -> Results | None:
        wide = _widened_problem(problem)
        if not (tiling := self._tiling(wide, FORWARD, target)):
            return None
        work = Work(wide, FORWARD, tiling, wide.queries)
        bundles = [([x], None) for x in (wide.query, wide.key, wide.value)]
        numbers = [_numbers(work)] * (1 + problem.scores.keeps_peaks)
        output, *rows = self._launch(Forward, work, launcher, bundles, numbers)
        return Results(_restored(output, problem.widths[1]), *rows)

    def backward(
        self, problem: Problem, saved: Saved, launcher: Launcher, target: Target
    ) -> Sequence[Node] | None:
        wide, gradient = _widened_problem(problem), _widened(saved.gradient)
        first, second = (self._tiling(wide, role, target) for role in (TO_QUERY, TO_KEY))
        if not (first and second):
            return None
        queries = round_up(round_up(wide.queries, second.columns), first.rows)
        logs = pad(saved.logs, 2, 0, queries - wide.queries, math.inf)

        own = [wide.query, gradient, _widened(saved.output)], logs
        bundles: list[_Bundle] = [own, ([wide.key], None), ([wide.value], None)]
        work = Work(wide, TO_QUERY, first, queries)
        pairs = (*wide.query.shape[:3], work.extras.keys), wide.query.dtype
        others = [_numbers(work)] * 2 + [pairs] * problem.to_bias
        to_query, shifts, dots, *to_bias = self._launch(ToQuery, work, launcher, bundles, others)

        bundles = [([wide.key, wide.value], None), ([wide.query], shifts), ([gradient], dots)]
        work = Work(wide, TO_KEY, second, queries)
        results = to_query, *self._launch(ToKey, work, launcher, bundles, ())
        gradients = [
            _restored(x, problem.widths[n]) for x, n in zip(results, (0, 0, 1), strict=True)
        ]
        for x in to_bias:  # the blocks that were skipped are not written
            cut = take(x, 3, 0, problem.keys)
            gradients.append(within_reach(cut, problem.scores, problem.operands.documents, 0))
        return gradients

    def _tiling(self, problem: Problem, role: Role, target: Target) -> Tiling | None:
        for tiling in self.tilings(problem, role, target) if problem.suits_flash else ():
            if Work(problem, role, tiling, problem.queries).shared_bytes <= target.shared_bytes:
                return tiling
        return None

    def _launch(
        self,
        code: type[Pass],
        work: Work,
        launcher: Launcher,
        bundles: Sequence[_Bundle],
        others: Sequence[tuple[Shape, DType]],
    ) -> list[Node]:
        """The first bundle is the own one. The results are the sums, and then the `others`."""
        problem, role, extras = work.problem, work.role, work.extras
        layouts = {x: _strided(x, launcher) for matrices, _ in bundles for x in matrices}
        operands = {x: layout.base for x, layout in layouts.items()}
        operands |= {rows: rows for _, rows in bundles if rows}

        def emit(
            k: Builder, arrays: Sequence[Array], results: Sequence[Array], terms: Sequence[Formula]
        ) -> None:
            found = dict(zip(operands, arrays, strict=False))

            def matrix(x: Node, side: int) -> Matrix:
                return Matrix(found[x], layouts[x], x.shape, side)

            own, *streams = (
                Bundle(tuple(map(matrix, nodes, sides)), found[rows] if rows else None)
                for (nodes, rows), sides in zip(bundles, (role.own, [0], [1]), strict=True)
            )
            feed = self.feed(work.tiling)(k, work, extras.bound(arrays, terms), own, streams)
            feed.run(lambda tile: code(feed, tile, results).emit())

        rows = problem.batch, work.length, work.heads
        sums = (((*rows, problem.widths[side]), problem.query.dtype) for side in role.summed)
        name = f"{role.name} {problem.queries}x{problem.keys}"
        routine = Routine(name, (*sums, *others), problem.flops(*role.products), emit)
        return launcher.launch(routine, [*operands.values(), *extras.operands], extras.formulas)


def _numbers(work: Work) -> tuple[Shape, DType]:
    return (work.problem.batch, work.problem.heads, work.padded_queries), float32


def _widened(x: Node) -> Node:
    """With zeros after the features, up to whole vectors."""
    return take(x, 3, 0, round_up(x.shape[3], VECTOR_BYTES // x.dtype.itemsize))


def _widened_problem(problem: Problem) -> Problem:
    query, key, value = map(_widened, (problem.query, problem.key, problem.value))
    return replace(problem, operands=problem.operands._replace(query=query, key=key, value=value))


def _strided(x: Node, launcher: Launcher) -> Strided:
    """A copy engine cannot repeat a row."""
    layout = launcher.strided(x, vector := VECTOR_BYTES // x.dtype.itemsize)
    if layout.strides[2] or x.shape[2] == 1:
        return layout
    return launcher.strided(x.copy(), vector)


def _restored(result: Node, features: int) -> Node:
    return take(permute(result, HEADS_SECOND), 3, 0, features)

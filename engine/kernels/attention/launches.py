"""Attention on any GPU, as launches of the passes of `flash`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from engine.base.dtypes import float32
from engine.base.errors import CompileError
from engine.base.expr import round_up
from engine.graph.movement import pad, permute, take
from engine.graph.node import Node
from engine.ir.builder import Builder
from engine.ir.launch import block_size
from engine.ir.program import Array
from engine.ir.target import Target
from engine.ir.tiles.instructions import multiply_add
from engine.ir.tiles.memory import VECTOR_BYTES
from engine.kernels.attention.feed import Feed
from engine.kernels.attention.flash import Forward, Pass, ToKey, ToQuery
from engine.kernels.attention.problem import HEADS_SECOND, Problem, Saved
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
    """A pass gets the first of `tilings` that fits the target's shared memory."""

    tilings: Callable[[Problem, Role, Target], Iterator[Tiling]] = multiply_add_tilings
    feed: Callable[[Tiling], type[Feed]] = lambda tiling: Feed

    def forward(self, problem: Problem, launcher: Launcher, target: Target) -> Sequence[Node]:
        wide = _widened_problem(problem)
        work = Work(wide, FORWARD, self._tiling(wide, FORWARD, target), wide.queries)
        bundles = [([x], None) for x in (wide.query, wide.key, wide.value)]
        output, logs = self._launch(Forward, work, launcher, bundles, numbers=1)
        return _restored(output, problem), logs

    def backward(
        self, problem: Problem, saved: Saved, launcher: Launcher, target: Target
    ) -> Sequence[Node]:
        wide, gradient = _widened_problem(problem), _widened(saved.gradient)
        first, second = (self._tiling(wide, role, target) for role in (TO_QUERY, TO_KEY))
        queries = round_up(round_up(wide.queries, second.columns), first.rows)
        logs = pad(saved.logs, 2, 0, queries - wide.queries, math.inf)

        own = [wide.query, gradient, _widened(saved.output)], logs
        bundles: list[_Bundle] = [own, ([wide.key], None), ([wide.value], None)]
        work = Work(wide, TO_QUERY, first, queries)
        to_query, shifts, dots = self._launch(ToQuery, work, launcher, bundles, numbers=2)

        bundles = [([wide.key, wide.value], None), ([wide.query], shifts), ([gradient], dots)]
        others = self._launch(ToKey, Work(wide, TO_KEY, second, queries), launcher, bundles, 0)
        return [_restored(result, problem) for result in (to_query, *others)]

    def _tiling(self, problem: Problem, role: Role, target: Target) -> Tiling:
        for tiling in self.tilings(problem, role, target):
            if Work(problem, role, tiling, problem.queries).shared_bytes <= target.shared_bytes:
                return tiling
        raise CompileError(
            f"attention with {problem.features} features needs more shared memory than this "
            f"device's {target.shared_bytes:,} bytes; use fewer features, or float32"
        )

    def _launch(
        self,
        code: type[Pass],
        work: Work,
        launcher: Launcher,
        bundles: Sequence[_Bundle],
        numbers: int,
    ) -> list[Node]:
        """The first bundle is the own one. The results are matrices, then arrays of `numbers`."""
        problem, role = work.problem, work.role
        layouts = {x: _strided(x, launcher) for matrices, _ in bundles for x in matrices}
        operands = {x: layout.base for x, layout in layouts.items()}
        operands |= {rows: rows for _, rows in bundles if rows}

        def emit(
            k: Builder, arrays: Sequence[Array], results: Sequence[Array], bias: Formula | None
        ) -> None:
            found = dict(zip(operands, arrays, strict=True))
            matrices = {x: Matrix(found[x], layout, x.shape) for x, layout in layouts.items()}
            own, *streams = (
                Bundle(tuple(matrices[x] for x in nodes), found[rows] if rows else None)
                for nodes, rows in bundles
            )
            feed = self.feed(work.tiling)(k, work, own, streams)
            feed.run(lambda tile: code(feed, tile, bias, results).emit())

        matrix = (problem.batch, work.length, work.heads, problem.features), problem.query.dtype
        row = (problem.batch, problem.heads, work.padded_queries), float32
        shapes = (matrix,) * len(role.summed) + (row,) * numbers
        name = f"{role.name} {problem.queries}x{problem.keys}"
        routine = Routine(name, shapes, problem.flops(role.products), emit)
        return launcher.launch(routine, list(operands.values()), problem.padded_bias(*work.covered))


def _widened(x: Node) -> Node:
    """With zeros after the features, up to whole vectors."""
    return take(x, 3, 0, round_up(x.shape[3], VECTOR_BYTES // x.dtype.itemsize))


def _widened_problem(problem: Problem) -> Problem:
    query, key, value = map(_widened, (problem.query, problem.key, problem.value))
    return replace(problem, query=query, key=key, value=value)


def _strided(x: Node, launcher: Launcher) -> Strided:
    """A copy engine cannot repeat a row."""
    layout = launcher.strided(x, vector := VECTOR_BYTES // x.dtype.itemsize)
    if layout.strides[2] or x.shape[2] == 1:
        return layout
    return launcher.strided(x.copy(), vector)


def _restored(result: Node, problem: Problem) -> Node:
    return take(permute(result, HEADS_SECOND), 3, 0, problem.features)

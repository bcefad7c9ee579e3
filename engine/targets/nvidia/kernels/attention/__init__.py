"""Flash attention on NVIDIA's tensor cores. float32 goes to the portable family."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from engine.base.dtypes import float32
from engine.base.expr import round_up
from engine.graph.movement import pad, permute, take
from engine.graph.node import Node
from engine.ir.builder import Builder
from engine.ir.program import Array
from engine.ir.target import Target
from engine.kernels.attention.problem import HEADS_SECOND, Problem, Saved
from engine.kernels.portable import attention as portable
from engine.kernels.routine import Formula, Launcher, Routine, Strided
from engine.targets.nvidia.kernels.attention.ampere import AmpereBlock
from engine.targets.nvidia.kernels.attention.hopper import HopperBlock
from engine.targets.nvidia.kernels.attention.passes import Forward, Pass, ToKey, ToQuery
from engine.targets.nvidia.kernels.attention.tilings import tiling_for
from engine.targets.nvidia.kernels.attention.work import (
    FORWARD,
    TO_KEY,
    TO_QUERY,
    Bundle,
    Matrix,
    Work,
)
from engine.targets.nvidia.kernels.problem import VECTOR
from engine.targets.nvidia.target import is_hopper

_Bundle = tuple[Sequence[Node], Node | None]  # matrices, and a number for each of their rows


def _suits_tensor_cores(problem: Problem, target: Target) -> bool:
    return problem.query.dtype.is_half


def _widened(x: Node) -> Node:
    """With zeros after the features, up to whole vectors."""
    return take(x, 3, 0, round_up(x.shape[3], VECTOR))


def _widened_problem(problem: Problem) -> Problem:
    query, key, value = map(_widened, (problem.query, problem.key, problem.value))
    return replace(problem, query=query, key=key, value=value)


def _strided(x: Node, launcher: Launcher) -> Strided:
    """The copy engine cannot repeat a row."""
    layout = launcher.strided(x, VECTOR)
    if layout.strides[2] or x.shape[2] == 1:
        return layout
    return launcher.strided(x.copy(), VECTOR)


def _launch(
    code: type[Pass], work: Work, launcher: Launcher, bundles: Sequence[_Bundle], numbers: int
) -> list[Node]:
    """The first bundle is the own one. The results are matrices, and then arrays of `numbers`."""
    problem, role = work.problem, work.role
    layouts = {x: _strided(x, launcher) for matrices, _ in bundles for x in matrices}
    operands = {x: layout.base for x, layout in layouts.items()} | {x: x for _, x in bundles if x}

    def emit(
        k: Builder, arrays: Sequence[Array], results: Sequence[Array], bias: Formula | None
    ) -> None:
        found = dict(zip(operands, arrays, strict=True))
        matrices = {x: Matrix(found[x], layout, x.shape) for x, layout in layouts.items()}
        own, *streams = (
            Bundle(tuple(matrices[x] for x in nodes), found[rows] if rows else None)
            for nodes, rows in bundles
        )
        block = (HopperBlock if is_hopper(k.target) else AmpereBlock)(k, work, own, streams)
        block.run(lambda tile: code(block, tile, bias, results).emit())

    matrix = (problem.batch, work.length, work.heads, problem.features), problem.query.dtype
    row = (problem.batch, problem.heads, work.padded_queries), float32
    shapes = (matrix,) * len(role.summed) + (row,) * numbers
    name = f"{role.name} {problem.queries}x{problem.keys}"
    routine = Routine(name, shapes, problem.flops(role.products), emit)
    return launcher.launch(routine, list(operands.values()), problem.padded_bias(*work.covered))


def _restored(result: Node, problem: Problem) -> Node:
    return take(permute(result, HEADS_SECOND), 3, 0, problem.features)


def forward(problem: Problem, launcher: Launcher, target: Target) -> tuple[Node, Node]:
    if not _suits_tensor_cores(problem, target):
        return portable.forward(problem, launcher, target)
    wide = _widened_problem(problem)
    work = Work(wide, FORWARD, tiling_for(wide, FORWARD, target), wide.queries)
    bundles = [([x], None) for x in (wide.query, wide.key, wide.value)]
    output, logs = _launch(Forward, work, launcher, bundles, numbers=1)
    return _restored(output, problem), logs


def backward(problem: Problem, saved: Saved, launcher: Launcher, target: Target) -> Sequence[Node]:
    if not _suits_tensor_cores(problem, target):
        return portable.backward(problem, saved, launcher, target)
    wide, gradient = _widened_problem(problem), _widened(saved.gradient)
    first, second = (tiling_for(wide, role, target) for role in (TO_QUERY, TO_KEY))
    queries = round_up(round_up(wide.queries, second.columns), first.rows)
    logs = pad(saved.logs, 2, 0, queries - wide.queries, math.inf)

    own = [wide.query, gradient, _widened(saved.output)], logs
    bundles: list[_Bundle] = [own, ([wide.key], None), ([wide.value], None)]
    work = Work(wide, TO_QUERY, first, queries)
    to_query, shifts, dots = _launch(ToQuery, work, launcher, bundles, numbers=2)

    bundles = [([wide.key, wide.value], None), ([wide.query], shifts), ([gradient], dots)]
    others = _launch(ToKey, Work(wide, TO_KEY, second, queries), launcher, bundles, numbers=0)
    return [_restored(result, problem) for result in (to_query, *others)]

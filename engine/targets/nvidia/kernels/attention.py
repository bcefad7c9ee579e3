"""The tiling that each pass of attention gets on the tensor cores, as measured on Hopper."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from engine.base.expr import ceil_div
from engine.ir.launch import power_of_two
from engine.ir.target import Target
from engine.ir.tiles.instructions import MatrixInstruction
from engine.kernels.attention.feed import Feed
from engine.kernels.attention.launches import FlashAttention, multiply_add_tilings
from engine.kernels.attention.problem import Problem
from engine.kernels.attention.work import FORWARD, TO_KEY, TO_QUERY, Role, Tiling
from engine.targets.nvidia.kernels.attention_feed import BulkFeed

# With few features the softmax outlasts the products, so a third warpgroup pays. Its taller tiles
# waste more on the diagonal and at the end, which only long sequences make up for.
_TALL_FROM_QUERIES = 3072
_SHORT = 64  # queries and keys, which would leave three quarters of Hopper's tile empty


def _holds_more(problem: Problem) -> bool:
    """Whether a step has one more tile in registers: dropout's factors, or the scores' slopes."""
    return bool(problem.operands.factors or problem.operands.gates or problem.scores.cap)


def _hopper(wgmma: MatrixInstruction, problem: Problem, role: Role, size: int) -> Iterator[Tiling]:
    """Own rows are never held in registers, which the assembler may overwrite in the loop."""
    plain = partial(Tiling, wgmma)
    lagged = partial(plain, lagged=True)
    tiling = {
        FORWARD: (lagged(2, 128, 4, 2), lagged(2, 128, 2, 2), lagged(2, 64, 2)),
        TO_QUERY: (lagged(2, 128, 4, 2), lagged(2, 64, 4), plain(1, 64, 2)),
        TO_KEY: (plain(2, 128, 4, 2), plain(2, 64, 2, 2), plain(1, 64, 2)),
    }[role][size]
    has_more = _holds_more(problem)
    is_tight = size == 2 and role is TO_KEY and problem.limits_before
    if problem.operands.bias:  # its loads need registers
        columns = 64 if sum(problem.widths[side] for side in role.summed) <= 128 else 32
        tiling = replace(tiling, columns=columns, stages=max(tiling.stages, 3))
    elif is_tight or (has_more and role is not FORWARD and size != 1):
        tiling = replace(tiling, columns=tiling.columns // 2, stages=max(tiling.stages, 3))
    elif role is FORWARD and size == 0 and problem.queries >= _TALL_FROM_QUERIES and not has_more:
        tiling = replace(tiling, groups=3)
    yield tiling


def _ampere(mma: MatrixInstruction, problem: Problem, role: Role, size: int) -> Iterator[Tiling]:
    plain = partial(Tiling, mma, stages=2)
    if size == 2 and _holds_more(problem):  # or it spills, for more blocks than shared memory holds
        plain = partial(plain, resident=1)
    is_light = not (problem.operands.factors or problem.scores.keeps_peaks)
    yield {
        FORWARD: (plain(4, 64, slabs=2, held=is_light), plain(4, 32, slabs=2), plain(4, 32)),
        TO_QUERY: (plain(4, 64, held=True), plain(4, 32, held=True), plain(4, 16)),
        TO_KEY: (plain(4, 64, held=True), plain(4, 32), plain(4, 32)),
    }[role][size]
    yield from (plain(4, 16), plain(2, 16))  # for cards with less shared memory


def _short(mma: MatrixInstruction, problem: Problem, role: Role, size: int) -> Iterator[Tiling]:
    """Small blocks, of which many share a multiprocessor, with no more warps than have rows."""
    rows, columns = (problem.queries, problem.keys)[:: -1 if role.owns_keys else 1]
    most = 32 if _holds_more(problem) else _SHORT
    for tiling in _ampere(mma, problem, role, size):
        groups = min(tiling.groups, power_of_two(ceil_div(rows, 16)))
        step = min(tiling.columns, most, 16 * power_of_two(ceil_div(columns, 16)))
        yield replace(tiling, groups=groups, slabs=1, columns=step)


def _tilings(problem: Problem, role: Role, target: Target) -> Iterator[Tiling]:
    """Each table has a tiling for up to 64 features, one for 128 and one for 256."""
    if not (fitting := [x for x in target.instructions if x.operand is problem.query.dtype]):
        return multiply_add_tilings(problem, role, target)
    size = (max(problem.widths) > 64) + (max(problem.widths) > 128)
    if max(problem.queries, problem.keys) <= _SHORT:
        return _short(fitting[-1], problem, role, size)
    return (_hopper if fitting[0].asynchrony else _ampere)(fitting[0], problem, role, size)


FLASH = FlashAttention(_tilings, lambda tiling: BulkFeed if tiling.instruction.asynchrony else Feed)

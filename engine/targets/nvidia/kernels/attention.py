"""The tiling that each pass of attention gets on the tensor cores, as measured on Hopper."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from engine.ir.target import Target
from engine.kernels.attention.feed import Feed
from engine.kernels.attention.launches import FlashAttention, multiply_add_tilings
from engine.kernels.attention.problem import Problem
from engine.kernels.attention.work import FORWARD, TO_KEY, TO_QUERY, Role, Tiling
from engine.targets.nvidia.instructions import MMA, WGMMA
from engine.targets.nvidia.kernels.attention_feed import BulkFeed
from engine.targets.nvidia.target import is_hopper

# With few features the softmax outlasts the products, so a third warpgroup pays. Its taller tiles
# waste more on the diagonal and at the end, which only long sequences make up for.
_TALL_FROM_QUERIES = 3072


def _hopper(problem: Problem, role: Role, size: int) -> Iterator[Tiling]:
    """Own rows are never held in registers, which the assembler may overwrite in the loop."""
    plain = partial(Tiling, WGMMA[problem.query.dtype])
    lagged = partial(plain, lagged=True)
    tiling = {
        FORWARD: (lagged(2, 128, 4, 2), lagged(2, 128, 2, 2), lagged(2, 64, 2)),
        TO_QUERY: (lagged(2, 128, 4, 2), lagged(2, 64, 4), plain(1, 64, 2)),
        TO_KEY: (plain(2, 128, 4, 2), plain(2, 64, 2, 2), plain(1, 64, 2)),
    }[role][size]
    if problem.bias:  # its loads need registers
        columns = 64 if problem.features * len(role.summed) <= 128 else 32
        tiling = replace(tiling, columns=columns, stages=max(tiling.stages, 3))
    elif role is FORWARD and size == 0 and problem.queries >= _TALL_FROM_QUERIES:
        tiling = replace(tiling, groups=3)
    yield tiling


def _ampere(problem: Problem, role: Role, size: int) -> Iterator[Tiling]:
    plain = partial(Tiling, MMA[problem.query.dtype], stages=2)
    yield {
        FORWARD: (plain(4, 64, slabs=2, held=True), plain(4, 32, slabs=2), plain(4, 32)),
        TO_QUERY: (plain(4, 64, held=True), plain(4, 32, held=True), plain(4, 16)),
        TO_KEY: (plain(4, 64, held=True), plain(4, 32), plain(4, 32)),
    }[role][size]
    yield from (plain(4, 16), plain(2, 16))  # for cards with less shared memory


def _tilings(problem: Problem, role: Role, target: Target) -> Iterator[Tiling]:
    """Each table has a tiling for up to 64 features, one for 128 and one for 256."""
    if not problem.query.dtype.is_half:
        return multiply_add_tilings(problem, role, target)
    size = (problem.features > 64) + (problem.features > 128)
    return (_hopper if is_hopper(target) else _ampere)(problem, role, size)


FLASH = FlashAttention(_tilings, lambda tiling: BulkFeed if tiling.instruction.asynchrony else Feed)

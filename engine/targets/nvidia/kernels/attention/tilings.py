"""The tiling that each pass gets."""

from __future__ import annotations

from dataclasses import replace

from engine.base.errors import CompileError
from engine.ir.target import Target
from engine.kernels.attention.problem import Problem
from engine.targets.nvidia.kernels.attention.work import (
    FORWARD,
    TO_KEY,
    TO_QUERY,
    Role,
    Tiling,
    Work,
)
from engine.targets.nvidia.target import is_hopper

# By the most features. The first that fits the shared memory is taken.
_HOPPER = {
    FORWARD: {
        64: [Tiling(8, 128, 4, 2, lagged=True)],
        128: [Tiling(8, 128, 2, 2, lagged=True)],
        256: [Tiling(8, 64, 2, lagged=True)],
    },
    TO_QUERY: {
        64: [Tiling(8, 128, 4, 2, lagged=True)],
        128: [Tiling(8, 64, 4, lagged=True)],
        256: [Tiling(4, 64, 2)],
    },
    TO_KEY: {
        64: [Tiling(8, 128, 4, 2)],
        128: [Tiling(8, 64, 2, 2)],
        256: [Tiling(4, 64, 2)],
    },
}
_AMPERE = {
    FORWARD: {
        64: [Tiling(4, 64, 2, slabs=2, held=True)],
        128: [Tiling(4, 32, 2, slabs=2)],
        256: [Tiling(4, 32, 2)],
    },
    TO_QUERY: {
        64: [Tiling(4, 64, 2, held=True)],
        128: [Tiling(4, 32, 2, held=True)],
        256: [Tiling(4, 16, 2), Tiling(2, 16, 2)],
    },
    TO_KEY: {
        64: [Tiling(4, 64, 2, held=True)],
        128: [Tiling(4, 32, 2)],
        256: [Tiling(4, 32, 2), Tiling(4, 16, 2)],
    },
}


# With few features the softmax outlasts the products, so a third warpgroup pays. Its taller tiles
# waste more on the diagonal and at the end, which only long sequences make up for.
_TALL, _TALL_FROM_QUERIES = Tiling(12, 128, 4, 2, lagged=True), 3072


def _candidates(problem: Problem, role: Role, target: Target) -> list[Tiling]:
    table = (_HOPPER if is_hopper(target) else _AMPERE)[role]
    tilings = table[min(most for most in table if problem.features <= most)]
    if not is_hopper(target):
        return tilings
    if problem.bias:  # its loads need registers
        columns = 64 if problem.features * len(role.summed) <= 128 else 32
        return [replace(x, columns=columns, stages=max(x.stages, 3)) for x in tilings]
    if role is FORWARD and problem.features <= 64 and problem.queries >= _TALL_FROM_QUERIES:
        return [_TALL]
    return tilings


def tiling_for(problem: Problem, role: Role, target: Target) -> Tiling:
    for tiling in _candidates(problem, role, target):
        if Work(problem, role, tiling, problem.queries).shared_bytes <= target.shared_bytes:
            return tiling
    raise CompileError(
        f"attention with {problem.features} features needs more shared memory than this card's "
        f"{target.shared_bytes:,} bytes; use fewer features, or float32"
    )

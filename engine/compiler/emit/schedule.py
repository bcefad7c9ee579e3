"""How a nest is spread over vectors, threads and parts. Nothing here depends on a CPU's cores."""

from __future__ import annotations

from typing import NamedTuple

from engine.compiler.nest import Nest, size_of
from engine.dtypes import DType, int32, int64
from engine.expr import ceil_div
from engine.ir.launch import TASK_ELEMENTS, block_size, power_of_two
from engine.opcodes import TRANSCENDENTAL, Op
from engine.target import Target


def index_type(target: Target, largest: int) -> DType:
    """A GPU indexes with 32 bits where the `largest` count of elements leaves room."""
    return int32 if target.is_gpu and largest < 1 << 30 else int64


def weight(nest: Nest) -> int:
    """Roughly the instructions for one element."""
    return sum(20 if term.op in TRANSCENDENTAL else 1 for term in nest.terms())


def is_row_wise(nest: Nest) -> bool:
    """Whether the innermost axis, along which vectors lie, is reduced."""
    return bool(nest.axes) and nest.axes[-1].reduced


class Tiling(NamedTuple):
    """A GPU block: `across` threads for different results, times `along` that share one."""

    lanes: int
    across: int
    along: int
    results: int  # vectors or elements
    extent: int  # vectors or elements in each result


def threads_along(extent: int, most: int) -> int:
    """The threads that share one result, so that each has a few steps to take."""
    return min(most, power_of_two(ceil_div(extent, 4)))


def gpu_tiling(nest: Nest, target: Target) -> Tiling:
    threads, total, inner = block_size(target), size_of(nest.axes), nest.inner_size()
    widths = [t.dtype.itemsize for t in nest.terms() if t.op is Op.LOAD]
    narrowest = min([*widths, *(member.node.dtype.itemsize for member in nest.members)])
    lanes = min(16 // max(narrowest, 2), inner & -inner)
    while lanes > 1 and total // lanes < target.cores * 4 * threads:
        lanes //= 2
    results, extent = size_of(nest.kept), size_of(nest.reduced)
    if is_row_wise(nest):
        extent //= lanes
        along = threads_along(extent, threads)
        return Tiling(lanes, threads // along, along, results, extent)
    results //= lanes
    # Neighbouring threads read neighbouring results: a whole warp, unless that leaves few blocks.
    least = min(32 if total > 1 << 19 else 8, power_of_two(results), threads)
    along = threads_along(extent, threads // least)
    return Tiling(lanes, threads // along, along, results, extent)


def parts_for(nest: Nest, target: Target) -> int:
    """Into how many parts to cut the reduced axes, for parallelism, locality and accuracy."""
    results, extent = size_of(nest.kept), size_of(nest.reduced)
    if target.is_gpu:
        tiling = gpu_tiling(nest, target)
        steps = ceil_div(tiling.extent, tiling.along)
        wanted = 8 * target.cores // ceil_div(tiling.results, tiling.across)
        return 1 if steps <= 64 else max(min(wanted, steps // 8), ceil_div(steps, 4096))
    if is_row_wise(nest):
        length = TASK_ELEMENTS if results < 16 else 8 * TASK_ELEMENTS
    else:
        length = min(max(TASK_ELEMENTS // nest.inner_size(), 256), 2048)
    return 1 if extent <= 2 * length else ceil_div(extent, length)

"""How a nest is spread over vectors, threads and parts. Nothing here depends on a CPU's cores."""

from __future__ import annotations

from typing import NamedTuple

from engine.base.dtypes import DType, int32, int64
from engine.base.expr import ceil_div
from engine.base.opcodes import TRANSCENDENTAL
from engine.ir.launch import TASK_ELEMENTS, block_size, power_of_two
from engine.ir.target import Target
from engine.kernels.loops.nest import Nest, size_of
from engine.kernels.loops.terms import TermKind

LONG_ROW = 1 << 15  # elements
_HELD, _HELD_CROSSING, _HELD_STEPS = 24, 16, 8  # the most elements, and vectors, of a thread
_HELD_BLOCK, HELD_THREADS = 128, 512  # the fewest threads in a block, and those on a multiprocessor
_WIDE_ROW, _FOLLOWED_ROWS = 512, 16  # elements, and the rows that a CPU can fetch ahead along
_LEAST_TURNS = 4  # rows for each part of a crossing reduction


def index_type(target: Target, largest: int) -> DType:
    """A GPU indexes with 32 bits where the `largest` count of elements leaves room."""
    return int32 if target.narrow_indices and largest < 1 << 30 else int64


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
    widths = [t.dtype.itemsize for t in nest.terms() if t.op is TermKind.LOAD]
    narrowest = min([*widths, *(member.node.dtype.itemsize for member in nest.members)])
    # A store of two vectors would fill half of each sector of memory at a time.
    written = [min(m.node.dtype.itemsize, 4) for m in nest.members if m.role == "full" and m.stored]
    lanes = min(16 // max(narrowest, 2, *written), inner & -inner)
    while lanes > 1 and total // lanes < target.cores * 4 * threads:
        lanes //= 2
    results, extent = size_of(nest.kept), size_of(nest.reduced)
    if is_row_wise(nest):
        if nest.last_stage and extent >= LONG_ROW and target.warp:
            # Few rows at a time, so that they stay on the chip from pass to pass.
            threads = target.max_threads // (1 if extent > 2 * LONG_ROW else 2)
        extent //= lanes
        along = threads_along(extent, threads)
        return Tiling(lanes, threads // along, along, results, extent)
    results //= lanes
    # Neighbouring threads read neighbouring results: a whole warp, unless that leaves few blocks.
    least = min(32 if total > 1 << 19 else 8, power_of_two(results), threads)
    along = threads_along(extent, threads // least)
    return Tiling(lanes, threads // along, along, results, extent)


def _most_along(target: Target) -> int:
    return HELD_THREADS if target.warp else block_size(target)


def held_lanes(nest: Nest) -> int:
    streamed = [load.node for load in nest.loads() if load.node.numel >= size_of(nest.axes)]
    widest, inner = max((x.dtype.itemsize for x in streamed), default=4), nest.inner_size()
    return min(16 // max(widest, 2), inner & -inner)


def held_tiling(nest: Nest, target: Target) -> Tiling | None:
    """For a GPU nest that passes over each row several times, if its threads can hold a row."""
    if not (nest.crossing or (nest.last_stage and is_row_wise(nest))):
        return None
    results, extent = size_of(nest.kept), size_of(nest.reduced)
    lanes, most = held_lanes(nest), _most_along(target)
    if nest.crossing:
        along = _crossing_along(extent)
    else:
        along = power_of_two(ceil_div(extent, min(_HELD, _HELD_STEPS * lanes)))
        while along < min(most, extent // lanes) and results * along < target.cores * _HELD_BLOCK:
            along *= 2
    across = max(min(_HELD_BLOCK, most) // along, 1)
    return Tiling(lanes, across, along, results, extent // lanes) if along <= most else None


def _crossing_along(extent: int) -> int:
    return power_of_two(ceil_div(extent, _HELD_CROSSING))


def crossing_parts(nest: Nest, target: Target) -> int:
    """Into how many parts a reduction across the nest's rows falls, or 0 if it cannot join."""
    along = _crossing_along(size_of(nest.reduced))
    if not (target.simt and is_row_wise(nest)) or along > _most_along(target):
        return 0
    parts = target.cores * HELD_THREADS // along
    return parts if size_of(nest.kept) >= _LEAST_TURNS * parts else 0


def _writes_wide_rows(nest: Nest) -> bool:
    """Beside its sums of columns, and more than a CPU's cache holds."""
    is_large = nest.inner_size() >= _WIDE_ROW and size_of(nest.axes) >= 16 * TASK_ELEMENTS
    return (
        is_large
        and not nest.last_stage
        and any(m.role == "full" and m.stored for m in nest.members)
    )


def parts_for(nest: Nest, target: Target) -> int:
    """Into how many parts to cut the reduced axes, for parallelism, locality and accuracy."""
    results, extent = size_of(nest.kept), size_of(nest.reduced)
    if nest.crossing:
        return 1
    if target.simt:
        tiling = gpu_tiling(nest, target)
        steps = ceil_div(tiling.extent, tiling.along)
        wanted = 8 * target.cores // ceil_div(tiling.results, tiling.across)
        return 1 if steps <= 64 else max(min(wanted, steps // 8), ceil_div(steps, 4096))
    if is_row_wise(nest):
        length = TASK_ELEMENTS if results < 16 else 8 * TASK_ELEMENTS
    elif _writes_wide_rows(nest):
        length = _FOLLOWED_ROWS
    else:
        length = min(max(TASK_ELEMENTS // nest.inner_size(), 256), 2048)
    return 1 if extent <= 2 * length else ceil_div(extent, length)

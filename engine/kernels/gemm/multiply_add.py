"""The choice of a template where there is no matrix unit, and a model of what each tiling costs."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from engine.base.dtypes import widened
from engine.base.expr import ceil_div
from engine.ir.target import Target
from engine.ir.tiles.instructions import multiply_add
from engine.ir.tiles.memory import VECTOR_BYTES
from engine.kernels.gemm import grouped
from engine.kernels.gemm.gemv import for_few_rows
from engine.kernels.gemm.operands import lanes_of
from engine.kernels.gemm.problem import Problem, arrange
from engine.kernels.gemm.template import Product, Template
from engine.kernels.gemm.tiled import TiledProduct
from engine.kernels.gemm.tiling import Tiling

_LEAST_SIDE, _LEAST_AREA, _LEAST_FLOPS = 4, 256, 1 << 16  # of a product that is worth tiles
_MOST_SUM_BYTES = 256  # of a thread
_LEAST_STEPS = 4  # of one part of a split depth

# A multiprocessor of a recent GPU, roughly.
_MULTIPLIERS = 128
_REGISTERS = 1 << 16
_BYTES_PER_CYCLE = 12
_LATENCY = 400  # cycles of a step that only other blocks can hide
_LAUNCH = 5000  # cycles

# (rows, columns, warps down, warps across)
TILES = (
    *((128, 128, 4, 2), (128, 64, 4, 1), (64, 128, 2, 2), (128, 32, 4, 1), (32, 128, 2, 2)),
    *((64, 64, 4, 2), (128, 16, 4, 1), (16, 128, 1, 4), (32, 32, 2, 1)),
)


def ranked(product: Product, target: Target) -> Sequence[Template]:
    """Empty for products so small or thin that a tile would be mostly padding."""

    def by_cost(problem: Problem) -> list[TiledProduct]:
        return sorted(candidates(problem, target), key=lambda template: cycles(template, target))

    if product.bounds:
        return grouped.ranked(product, target, 1, by_cost)
    if found := for_few_rows(product, target):
        return found
    rows, columns, depth = map(product.size, (product.rows, product.columns, product.depth))
    if (
        min(rows, columns, depth) < _LEAST_SIDE
        or rows * columns < _LEAST_AREA
        or product.flops < _LEAST_FLOPS
    ):
        return []
    return by_cost(arrange(product, 1))


def candidates(problem: Problem, target: Target) -> Iterator[TiledProduct]:
    """Those within the target's limits."""
    dtype = widened(problem.product.dtype)
    run = VECTOR_BYTES // dtype.itemsize
    # Narrow loads each need an address, so a deep step of them would take too many registers.
    is_wide = not any(x.node.shape[-1] % run for x in (problem.left, problem.right))
    for shape, depth in itertools.product(TILES, (16, 8) if is_wide else (8,)):
        instruction = multiply_add(dtype, *((8, 4) if shape[1] < 32 else (4, 8)), run)
        whole = TiledProduct(problem, tiling := Tiling(instruction, *shape, depth))
        if (
            tiling.threads <= target.max_threads
            and tiling.stages * whole.stage_bytes <= target.shared_bytes
            and tiling.sums * dtype.itemsize <= _MOST_SUM_BYTES
        ):
            resident = _REGISTERS // (min(_registers(whole), 255) * tiling.threads)
            yield from (whole.retiled(resident=resident, splits=n) for n in splits(whole, target))


def splits(whole: TiledProduct, target: Target) -> list[int]:
    """One part, and the counts that give every multiprocessor the same number of blocks."""
    tiles, steps = whole.schedule.count, whole.schedule.steps
    wished = (max(blocks * target.cores // tiles, 1) for blocks in (0, 1, 2, 3, 4, 6, 8, 16))
    lengths = {max(ceil_div(steps, count), _LEAST_STEPS) for count in wished}
    return sorted({ceil_div(steps, length) for length in lengths})  # so no part is empty


def _sides(template: TiledProduct) -> list[tuple[int, int, int]]:
    """For each operand: the tile's extent, the lanes of a load, and its windows."""
    problem, tiling = template.problem, template.tiling
    left = tiling.rows, lanes_of(problem.left, tiling), len(problem.windows)
    return [left, (tiling.columns, lanes_of(problem.right, tiling), 0)]


def _operands(tiling: Tiling) -> int:
    """The elements that a thread reads for each element of the depth."""
    return sum(len(dimension.offsets) for dimension in tiling.layout)


def _registers(template: TiledProduct) -> int:
    """An estimate, for a thread."""
    tiling, words = template.tiling, template.tiling.instruction.total.itemsize // 4
    count = words * (tiling.sums + _operands(tiling)) + 20
    for extent, lanes, windows in _sides(template):
        fetched = ceil_div(extent * tiling.depth, tiling.threads)
        count += words * fetched + ceil_div(fetched, lanes) * (2 + 2 * windows)
    return count


def cycles(template: TiledProduct, target: Target) -> float:
    tiling, problem, depth = template.tiling, template.problem, template.tiling.depth
    blocks = ceil_div(template.schedule.count, target.cores)  # on the busiest multiprocessor
    reading = 2 * _operands(tiling) * tiling.threads
    fetching = sum(
        extent * (3 + (8 + 6 * windows) / lanes) for extent, lanes, windows in _sides(template)
    )
    work = depth * (tiling.rows * tiling.columns + reading + fetching) + 40 * tiling.threads
    step = work / _MULTIPLIERS
    alone = step * max(_MULTIPLIERS / tiling.threads, 1) + _LATENCY
    round_of_steps = max(blocks * step, ceil_div(blocks, tiling.resident) * alone)
    total = round_of_steps * (template.schedule.steps + 32 / depth)  # with the start and the end
    if tiling.splits > 1:
        total += _LAUNCH + 8 * tiling.splits * problem.results / (_BYTES_PER_CYCLE * target.cores)
    return total

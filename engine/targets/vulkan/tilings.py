"""The tilings that products and attention get on cooperative matrices, from the device's limits."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from engine.base.dtypes import DType
from engine.base.expr import ceil_div
from engine.ir.launch import power_of_two
from engine.ir.target import Target
from engine.ir.tiles.instructions import MatrixInstruction
from engine.kernels.attention import problem as attention
from engine.kernels.attention import work
from engine.kernels.attention.launches import multiply_add_tilings
from engine.kernels.gemm import grouped, multiply_add
from engine.kernels.gemm.gemv import for_few_rows
from engine.kernels.gemm.problem import Problem, arrange
from engine.kernels.gemm.template import Product, Template
from engine.kernels.gemm.tiled import TiledProduct
from engine.kernels.gemm.tiling import Tiling

_VECTOR = 8  # elements of the widest access
_FEW_ROWS = 4  # up to which ordinary arithmetic keeps up with memory
_LEAST_PRODUCTS = 512  # in one batch entry; fewer leave even the smallest tile nearly empty
_THREADS, _MOST_THREADS = 128, 256  # of a block
_TILES = (
    *((128, 256), (256, 128), (128, 128), (128, 64), (64, 128), (256, 64), (64, 64), (128, 32)),
    *((32, 128), (64, 32), (32, 64), (128, 16), (16, 128), (32, 32)),
)

# A multiprocessor of a recent GPU, roughly.
_MULTIPLIERS = 1280
_REGISTERS = 1 << 16
_SHARED_BYTES_PER_CYCLE, _BYTES_PER_CYCLE = 128, 12
_LATENCY = 800  # cycles of a load, which has a step to arrive
_MEETING = 150  # cycles of a step that only other blocks can hide
_ENDS = 4000  # cycles of a tile's start and end, likewise
_LAUNCH = 5000  # cycles


def _instruction(target: Target, dtype: DType) -> MatrixInstruction | None:
    return next((x for x in target.instructions if x.operand is dtype), None)


def products(product: Product, target: Target) -> Sequence[Template]:
    """The cheapest first."""
    if not (instruction := _instruction(target, product.dtype)):
        return multiply_add.ranked(product, target)

    def by_cost(problem: Problem) -> list[TiledProduct]:
        every = candidates(problem, instruction, target)
        return sorted(every, key=lambda template: _cycles(template, target))

    if product.bounds:
        return grouped.ranked(product, target, _VECTOR, by_cost)
    if found := for_few_rows(product, target, _FEW_ROWS):
        return found
    groups = product.rows, product.columns, product.depth
    if not all(groups) or product.size(sum(groups, ())) < _LEAST_PRODUCTS:
        return []
    return by_cost(arrange(product, _VECTOR))


def _shared_among_warps(
    instruction: MatrixInstruction, rows: int, columns: int, target: Target
) -> Tiling | None:
    """The sums take at most half of a thread's registers, and a warp's part is nearly square."""
    height, width = (dimension.size for dimension in instruction.sums)
    fewest = max(rows * columns // (target.registers // 2), _THREADS) // instruction.threads
    warps = min(fewest, rows * columns // (height * width))
    if warps * instruction.threads > min(_MOST_THREADS, target.max_threads):
        return None
    counts = (1 << n for n in range(warps.bit_length()))
    cuts = [(n, warps // n) for n in counts if n * height <= rows and warps // n * width <= columns]
    down, across = min(cuts, key=lambda cut: rows // cut[0] + columns // cut[1])
    return Tiling(instruction, rows, columns, down, across, instruction.depth, stages=1)


def candidates(
    problem: Problem, instruction: MatrixInstruction, target: Target
) -> Iterator[TiledProduct]:
    """Those within the target's limits."""
    tilings = filter(None, (_shared_among_warps(instruction, *tile, target) for tile in _TILES))
    for tiling, depth in itertools.product(tilings, (64, 32, 16)):
        whole = TiledProduct(problem, tiling._replace(depth=depth))
        fetched = (tiling.rows + tiling.columns) * depth // (2 * tiling.threads)  # words
        if (
            depth >= instruction.depth
            and whole.stage_bytes <= target.shared_bytes
            and fetched <= target.registers // 6
        ):
            registers = tiling.sums * 3 // 2 + fetched + 32
            resident = max(_REGISTERS // (registers * tiling.threads), 1)
            for splits in multiply_add.splits(whole, target):
                yield whole.retiled(resident=resident, splits=splits)


def _cycles(template: TiledProduct, target: Target) -> float:
    """Operands pass through registers into shared memory, whose traffic is often the bound."""
    tiling, problem = template.tiling, template.problem
    blocks = ceil_div(template.schedule.count, target.cores)  # on the busiest multiprocessor
    # A line along the depth is short, and takes longer to fetch.
    left, right = (2 if x.transposed else 2.5 for x in (problem.left, problem.right))
    lines = tiling.rows * (left + tiling.across + len(problem.windows))
    lines += tiling.columns * (right + tiling.down)
    traffic = 2 * lines * tiling.depth / _SHARED_BYTES_PER_CYCLE
    step = max(traffic, tiling.rows * tiling.columns * tiling.depth / _MULTIPLIERS) + 40
    waves = ceil_div(blocks, tiling.resident)
    round_of_steps = max(blocks * step, waves * max(step + _MEETING, _LATENCY))
    total = round_of_steps * (template.schedule.steps + 1 + 64 / tiling.depth)
    total += waves * _ENDS / min(blocks, tiling.resident)
    if tiling.splits > 1:
        total += _LAUNCH + 8 * tiling.splits * problem.results / (_BYTES_PER_CYCLE * target.cores)
    return total


def attention_tilings(
    problem: attention.Problem, role: work.Role, target: Target
) -> Iterator[work.Tiling]:
    """From the one that takes the most shared memory on."""
    if instruction := _instruction(target, problem.query.dtype):
        rows = problem.keys if role.owns_keys else problem.queries
        slabs = power_of_two(ceil_div(rows, instruction.sums.rows.size))
        most = min(_THREADS // instruction.threads, slabs, 8)
        features = sum(problem.widths[side] for side in role.summed)
        has_room = target.registers > 128 and features <= 128
        columns = 32 if target.registers > 64 else 16
        held = has_room and max(problem.widths) <= 128
        for groups, stages in itertools.product((most, max(most // 2, 1)), (2, 1)):
            yield work.Tiling(instruction, groups, columns, stages, held=held, fetches_early=held)
    yield from multiply_add_tilings(problem, role, target)

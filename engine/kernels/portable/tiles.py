"""The ways to cut a product into blocks, and a model of what each costs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from engine.base.dtypes import widened
from engine.base.expr import ceil_div
from engine.ir.target import Target
from engine.kernels.gemm.template import Product
from engine.kernels.portable.operands import VECTOR_BYTES, Side

SKEW_ROOM = 64  # elements that a panel needs beyond its own, to keep clear of bank conflicts

# A multiprocessor of a recent GPU, approximately.
_MULTIPLIERS = 128
_REGISTERS = 1 << 16
_BYTES_PER_CYCLE = 12
_LATENCY = 400  # cycles of a step that only other blocks can hide
_LAUNCH = 5000  # cycles

_MOST_SUM_BYTES = 256  # of a thread
_LEAST_STEPS = 4  # of one part of a split depth


@dataclass(frozen=True)
class Tile:
    """The results of a block, and of each of its threads."""

    rows: int
    columns: int
    thread_rows: int
    thread_columns: int

    @property
    def sums(self) -> int:
        return self.thread_rows * self.thread_columns

    @property
    def threads(self) -> int:
        return self.rows * self.columns // self.sums


TILES = (
    Tile(128, 128, 8, 8),
    Tile(128, 64, 8, 8),
    Tile(64, 128, 8, 8),
    Tile(128, 32, 8, 4),
    Tile(32, 128, 4, 8),
    Tile(64, 64, 4, 4),
    Tile(128, 16, 4, 4),
    Tile(16, 128, 4, 4),
    Tile(32, 32, 4, 4),
)


@dataclass(frozen=True)
class Schedule:
    tile: Tile
    depth: int  # of one step
    splits: int
    resident: int  # blocks whose registers fit a multiprocessor

    def steps(self, product: Product) -> int:
        """Of each block."""
        return ceil_div(product.size(product.depth), self.depth * self.splits)

    def grid(self, product: Product) -> tuple[int, int, int]:
        """The counts of matrices of sums, of tiles down one, and of tiles across it."""
        down = ceil_div(product.size(product.rows), self.tile.rows)
        across = ceil_div(product.size(product.columns), self.tile.columns)
        return self.splits * product.size(product.batch), down, across


def candidates(product: Product, sides: tuple[Side, Side], target: Target) -> Iterator[Schedule]:
    """Those within the target's limits."""
    itemsize = widened(product.dtype).itemsize
    # Narrow loads each need an address, so a deep step of them would take too many registers.
    depths = (16, 8) if all(side.lanes * itemsize == VECTOR_BYTES for side in sides) else (8,)
    for tile, depth in itertools.product(TILES, depths):
        shared_bytes = 2 * itemsize * (depth * (tile.rows + tile.columns) + 2 * SKEW_ROOM)
        if (
            tile.threads <= target.max_threads
            and shared_bytes <= target.shared_bytes
            and tile.sums * itemsize <= _MOST_SUM_BYTES
        ):
            registers = min(_registers(tile, depth, sides, itemsize // 4), 255)
            whole = Schedule(tile, depth, 1, _REGISTERS // (registers * tile.threads))
            yield from (replace(whole, splits=n) for n in _splits(product, whole, target))


def _splits(product: Product, whole: Schedule, target: Target) -> list[int]:
    """One part, and the counts that give every multiprocessor the same number of blocks."""
    tiles, steps = math.prod(whole.grid(product)), whole.steps(product)
    wished = (max(blocks * target.cores // tiles, 1) for blocks in (0, 1, 2, 3, 4, 6, 8, 16))
    lengths = {max(ceil_div(steps, count), _LEAST_STEPS) for count in wished}
    return sorted({ceil_div(steps, length) for length in lengths})  # so no part is empty


def _registers(tile: Tile, depth: int, sides: tuple[Side, Side], words: int) -> int:
    """An estimate, for a thread whose numbers take `words` registers each."""
    count = words * (tile.sums + tile.thread_rows + tile.thread_columns) + 20
    for side, extent in zip(sides, (tile.rows, tile.columns), strict=True):
        fetched = ceil_div(extent * depth, tile.threads)
        count += words * fetched + ceil_div(fetched, side.lanes) * (2 + 2 * len(side.limits))
    return count


def cycles(product: Product, sides: tuple[Side, Side], schedule: Schedule, target: Target) -> float:
    tile, depth = schedule.tile, schedule.depth
    matrices, down, across = schedule.grid(product)
    blocks = -(-matrices * down * across // target.cores)  # on the busiest multiprocessor
    reading = 2 * (tile.thread_rows + tile.thread_columns) * tile.threads
    fetching = sum(
        extent * (3 + (8 + 6 * len(side.limits)) / side.lanes)
        for side, extent in zip(sides, (tile.rows, tile.columns), strict=True)
    )
    step = (depth * (tile.rows * tile.columns + reading + fetching) + 40 * tile.threads) / (
        _MULTIPLIERS
    )
    alone = step * max(_MULTIPLIERS / tile.threads, 1) + _LATENCY
    round_of_steps = max(blocks * step, ceil_div(blocks, schedule.resident) * alone)
    total = round_of_steps * (schedule.steps(product) + 32 / depth)  # with the start and the end
    if schedule.splits > 1:
        partial_bytes = 8 * matrices * product.size(product.rows) * product.size(product.columns)
        total += _LAUNCH + partial_bytes / (_BYTES_PER_CYCLE * target.cores)
    return total

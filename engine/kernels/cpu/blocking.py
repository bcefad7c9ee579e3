"""Sizing a CPU product's register tile, cache blocks and tasks, from a model of their cost."""

from __future__ import annotations

from dataclasses import dataclass

from engine.dtypes import DType, bfloat16, widened
from engine.expr import ceil_div
from engine.kernels.template import Product
from engine.quantized import STEP
from engine.target import Target

# Of the right operand, which a task's tiles reuse from the level 2 cache or from level 1.
PANEL_BYTES = (256 << 10, 32 << 10)
_TASK_TILES = 64
_UNPACKING_TILES = 48  # that repay unpacking a panel
_TASKS = 32  # wanted for any machine, so that the order of the sums is the same on all
_TASK_STEPS = 4096  # multiply-adds of a whole tile that repay a task
_LATENCY = 6  # cycles before a sum can be added to again


def evenly(size: int, most: int) -> int:
    """The length of the fewest near-equal pieces, of at most `most`, that cover `size`."""
    return ceil_div(size, ceil_div(size, most))


@dataclass(frozen=True)
class Tile:
    """Sums in registers: `height` positions of one row label, by `vectors` vectors of columns."""

    row: str
    height: int
    vectors: int
    lanes: int
    dtype: DType  # of the sums
    inner: str | None  # the label of the innermost loop; it belongs to no window
    paired: bool  # whether an element holds two bfloat16 of `inner`, for a dot instruction

    @property
    def width(self) -> int:
        return self.vectors * self.lanes


def ranked_tiles(product: Product, target: Target) -> list[Tile]:
    windowed = {label for w in product.windows for label in (w.outer, w.inner)}
    plain = [label for label in product.depth if label not in windowed]
    inner = max(plain, key=lambda x: (x == product.left_axes[-1], product.sizes[x]), default=None)
    can_pair = product.dtype is bfloat16 and target.has("avx512bf16")
    paired = can_pair and inner is not None and product.sizes[inner] >= 4
    dtype = widened(product.dtype)
    lanes = target.vector_bytes // dtype.itemsize

    def cycles(tile: Tile) -> float:
        """Two multiply-adds and two loads a cycle. Rows along a window need a padded copy."""
        size, loads = product.sizes[tile.row], tile.height + tile.vectors
        step = max(tile.height * tile.vectors / 2, loads / 2, _LATENCY) + loads / 16
        tiles = ceil_div(size, tile.height) * ceil_div(product.size(product.columns), tile.width)
        return step * tiles / size * (1.15 if tile.row in windowed else 1)

    candidates = [
        Tile(row, evenly(product.sizes[row], most), vectors, lanes, dtype, inner, paired)
        for row in reversed(product.rows)
        for vectors in range(1, 5)
        for most in [min((target.registers - vectors - 1) // vectors, 12)]
    ]
    return sorted(candidates, key=cycles)


@dataclass(frozen=True)
class Blocks:
    """The depth is a series of steps: one for each chunk of the inner label at each other index."""

    length: int  # of the inner label, in elements
    chunk: int
    steps: int
    block_steps: int  # that every tile of a task takes before any takes the next
    split_steps: int
    tiles: int
    task_tiles: int
    panels: int

    @property
    def splits(self) -> int:
        return ceil_div(self.steps, self.split_steps)

    @property
    def groups(self) -> int:
        return ceil_div(self.tiles, self.task_tiles)


def choose_blocks(product: Product, tile: Tile, panel_bytes: int) -> Blocks:
    size = product.sizes[tile.inner] if tile.inner else 1
    length = ceil_div(size, 2) if tile.paired else size
    deepest = panel_bytes // (tile.width * tile.dtype.itemsize)
    chunk = evenly(length, deepest if tile.inner == product.left_axes[-1] else deepest // 4)
    chunk += -chunk % STEP if product.packed else 0
    steps = product.size(product.depth) // size * ceil_div(length, chunk)
    rows = product.sizes[tile.row]
    tiles = product.size(product.rows) // rows * ceil_div(rows, tile.height)
    panels = ceil_div(product.size(product.columns), tile.width)

    others, depth = panels * product.size(product.batch), steps * chunk
    wanted = min(_TASKS, ceil_div(tiles * others * depth, _TASK_STEPS))
    whole_tasks = ceil_div(tiles, _TASK_TILES) * others
    splits = max(min(wanted // whole_tasks, depth // _TASK_STEPS), 1)
    task_tiles = evenly(tiles, min(ceil_div(tiles * others * splits, wanted), _TASK_TILES))
    if product.packed:  # each task unpacks the panel anew
        task_tiles = max(task_tiles, evenly(tiles, _UNPACKING_TILES))
    split_steps = ceil_div(steps, splits)
    block_steps = evenly(split_steps, max(deepest // chunk, 1))
    return Blocks(length, chunk, steps, block_steps, split_steps, tiles, task_tiles, panels)

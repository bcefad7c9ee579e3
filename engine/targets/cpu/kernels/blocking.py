"""Sizing a CPU product's register tile, cache blocks and tasks, from a model of their cost."""

from __future__ import annotations

from dataclasses import dataclass

from engine.base.dtypes import DType, bfloat16, widened
from engine.base.expr import ceil_div
from engine.base.quantized import STEP
from engine.ir.target import Target
from engine.kernels.gemm.template import Product
from engine.kernels.scratch import tallest_tile

# Of the right operand, which a task's tiles reuse from the level 2 cache or from level 1.
PANEL_BYTES = (256 << 10, 32 << 10)
_TASK_TILES = 64
_STREAMING_ROWS, _STREAMS = 32, 16  # up to which rows stream a matrix, and its lines at a time
_STREAM_COLUMNS, _STREAM_DEPTH = 1024, 256  # of such a task, at the most and at the least
# A tile narrower than this uses the left operand too little, so its task takes several panels.
_WIDE, _TASK_COLUMNS = 64, 256
_NARROW_DEPTH = 192  # of such a task's blocks, where it takes the most columns
_STAGED_DEPTH = 2048  # that repays a split, where smaller tasks would each copy the same operand
_PACKING_ROWS = 32  # that take as long to multiply as the right operand takes to pack
_FEW_CHANNELS = 8  # that make too short a loop
_MOST_UNROLLED = 32  # steps
_UNPACKING_TILES = 48  # that repay unpacking a panel
_TASKS = 32  # wanted for any machine, so that the order of the sums is the same on all
_TASK_STEPS = 4096  # multiply-adds of a whole tile that repay a task
_LATENCY, _PAIRED_LATENCY = 4.5, 6  # cycles before a sum can be added to again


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
    taps: str | None  # a label whose loop is unrolled, because the innermost one is short

    @property
    def width(self) -> int:
        return self.vectors * self.lanes


def ranked_tiles(product: Product, target: Target) -> list[Tile]:
    windowed = {label for w in product.windows for label in (w.outer, w.inner)}
    plain = [label for label in product.depth if label not in windowed]
    plain.reverse()  # of equally long ones, the innermost in memory
    inner = max(plain, key=lambda x: (x == product.left_axes[-1], product.sizes[x]), default=None)
    can_pair = product.dtype is bfloat16 and target.has("avx512bf16")
    paired = can_pair and inner is not None and product.sizes[inner] >= 4
    dtype = widened(product.dtype)
    lanes = target.vector_bytes // dtype.itemsize

    is_shallow = inner is None or product.sizes[inner] < _FEW_CHANNELS
    taps = next((label for label in reversed(product.depth) if label in windowed), None)
    if not is_shallow or product.size(filter(None, (taps, inner))) > _MOST_UNROLLED:
        taps = None

    latency = _PAIRED_LATENCY if paired else _LATENCY
    # Rows along a window need a padded copy, but with few channels they share their cache lines.
    along_window = 0.9 if taps else 1.15

    def cycles(tile: Tile) -> float:
        """Two multiply-adds and two loads a cycle."""
        size, loads = product.sizes[tile.row], tile.height + tile.vectors
        step = max(tile.height * tile.vectors / 2, loads / 2, latency) + loads / 16
        step *= (
            1.05 if tile.vectors > 2 and target.registers <= 16 else 1
        )  # more comes from level 2
        if product.size(product.columns) % tile.width:  # padding slows the packing
            step *= 1 + _PACKING_ROWS / (_PACKING_ROWS + product.size(product.rows)) / 2
        tiles = ceil_div(size, tile.height) * ceil_div(product.size(product.columns), tile.width)
        return step * tiles / size * (along_window if tile.row in windowed else 1)

    candidates = [
        Tile(row, evenly(product.sizes[row], most), vectors, lanes, dtype, inner, paired, taps)
        for row in (getattr(axis, "outer", axis) for axis in reversed(product.left_axes))
        if row in product.rows
        for vectors in range(1, 5)
        for most in [tallest_tile(target, vectors)]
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
    task_panels: int

    @property
    def splits(self) -> int:
        return ceil_div(self.steps, self.split_steps)

    @property
    def groups(self) -> int:
        return ceil_div(self.tiles, self.task_tiles)

    @property
    def strips(self) -> int:
        return ceil_div(self.panels, self.task_panels)


def is_staged(product: Product, tile: Tile) -> bool:
    """Whether a task copies its part of a transposed left operand, tile by tile.

    A tile would use too little of each cache line.
    """
    is_transposed = product.rows == product.left_axes[-1:] and not product.windows
    return is_transposed and not tile.paired and not product.packed


def streams_right(product: Product, tile: Tile) -> bool:
    """Whether few rows meet a wide matrix of [depth, columns], to be read line by line."""
    columns, is_plain = product.size(product.columns), not (tile.paired or product.packed)
    lies_so = product.right_labels == (*product.batch, tile.inner, *product.columns)
    is_flat = product.size(product.rows) <= _STREAMING_ROWS and columns >= _TASK_COLUMNS
    return is_plain and lies_so and is_flat and not (product.windows or columns % tile.width)


def _streaming_blocks(product: Product, tile: Tile, tiles: int) -> Blocks:
    """So few lines at a time that the processor follows each one."""
    length, columns = product.size(product.depth), product.size(product.columns)
    panels, chunk = columns // tile.width, evenly(length, _STREAMS)
    task_panels, steps = evenly(panels, _STREAM_COLUMNS // tile.width), ceil_div(length, chunk)
    others = ceil_div(panels, task_panels) * product.size(product.batch)
    splits = max(min(_TASKS // others, length // _STREAM_DEPTH), 1)
    return Blocks(
        length, chunk, steps, 1, ceil_div(steps, splits), tiles, tiles, panels, task_panels
    )


def _tasks(
    product: Product, tile: Tile, tiles: int, panels: int, depth: int
) -> tuple[int, int, int]:
    """A task's tiles and panels, and the splits of the depth."""
    batches = product.size(product.batch)
    most_splits = max(depth // (_STAGED_DEPTH if is_staged(product, tile) else _TASK_STEPS), 1)
    wanted = min(_TASKS, ceil_div(tiles * panels * batches * depth, _TASK_STEPS))
    is_narrow = (tile.width < _WIDE or is_staged(product, tile)) and not product.packed
    task_panels = evenly(panels, _TASK_COLUMNS // tile.width if is_narrow else 1)
    while task_panels > 1:  # where tasks are scarce, they get at most twice as many columns as rows
        others = ceil_div(panels, task_panels) * batches * most_splits
        if 2 * tiles * tile.height * others >= wanted * task_panels * tile.width:
            break
        task_panels = evenly(panels, task_panels - 1)
    others = ceil_div(panels, task_panels) * batches
    most_tiles = _TASK_TILES // (2 if task_panels > 1 else 1)
    splits = max(min(wanted // (ceil_div(tiles, most_tiles) * others), most_splits), 1)
    task_tiles = evenly(tiles, min(ceil_div(tiles * others * splits, wanted), most_tiles))
    if product.packed:  # each task unpacks the panel anew
        task_tiles = max(task_tiles, evenly(tiles, _UNPACKING_TILES))
    return task_tiles, task_panels, splits


def choose_blocks(product: Product, tile: Tile, panel_bytes: int) -> Blocks:
    size = product.sizes[tile.inner] if tile.inner else 1
    length = ceil_div(size, 2) if tile.paired else size
    rows, taps = product.sizes[tile.row], product.sizes[tile.taps] if tile.taps else 1
    tiles = product.size(product.rows) // rows * ceil_div(rows, tile.height)
    if streams_right(product, tile):
        return _streaming_blocks(product, tile, tiles)
    panels = ceil_div(product.size(product.columns), tile.width)
    depth = product.size(product.depth) // size * length
    task_tiles, task_panels, splits = _tasks(product, tile, tiles, panels, depth)

    deepest = panel_bytes // (tile.width * tile.dtype.itemsize)
    is_strided = tile.inner != product.left_axes[-1]
    if task_panels > 1 or is_staged(product, tile):
        deepest = min(deepest, _NARROW_DEPTH * min(_TASK_COLUMNS // (task_panels * tile.width), 2))
        is_strided = is_strided and not is_staged(product, tile)
    chunk = evenly(length, deepest // 4 if is_strided else deepest)
    chunk += -chunk % STEP if product.packed else 0
    steps = depth // length // taps * ceil_div(length, chunk)
    split_steps = ceil_div(steps, splits)
    block_steps = evenly(split_steps, max(deepest // (chunk * taps), 1))
    return Blocks(
        length, chunk, steps, block_steps, split_steps, tiles, task_tiles, panels, task_panels
    )

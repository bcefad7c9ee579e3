"""Matrix products and direct convolutions on a CPU, as one loop nest.

A task takes a group of tiles and one panel of columns. A tile's rows run along a single label, for
a convolution usually the images, so they all meet padding at once: such steps are skipped.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence

from engine.dtypes import bfloat16, float32, uint32
from engine.expr import ceil_div
from engine.graph.contraction import Window
from engine.ir.builder import Builder
from engine.ir.program import Array, Value, Variable
from engine.kernels.cpu.blocking import Blocks, Tile
from engine.kernels.cpu.packing import pack_left, pack_right, unpack_panel, window_bounds
from engine.kernels.epilogues import prefetch
from engine.kernels.template import Epilogue, Product, Template

Index = Mapping[str, Value]


def _unravel(position: Value, sizes: Mapping[str, int]) -> dict[str, Value]:
    index = {}
    for label in reversed(list(sizes)):
        index[label], position = position % sizes[label], position // sizes[label]
    return index


def _widened(k: Builder, element: Value, lanes: int) -> Value:
    """A bfloat16 is broadcast first, so that it never passes through a scalar register."""
    if element.dtype is not bfloat16:
        return element
    return (k.fit(element, bfloat16, 2 * lanes).bitcast(uint32) << 16).bitcast(float32)


class Gemm(Template):
    def __init__(self, product: Product, tile: Tile, blocks: Blocks) -> None:
        self.product, self.tile, self.blocks = product, tile, blocks
        left, self._axes = pack_left(product, tile)
        self.name = "convolution" if product.windows else "gemm"
        right = product.packed.words if product.packed else pack_right(product, tile)
        self.operands, self.splits = (left, right), self.blocks.splits
        # Pairs that lie side by side already are read as one element.
        self._shape = left.shape
        if tile.paired and left.dtype is not uint32:
            self._shape = (*left.shape[:-1], left.shape[-1] // 2)
        self._strides = [math.prod(self._shape[dim + 1 :]) for dim in range(left.ndim)]

    def _sizes(self, labels: Sequence[str]) -> dict[str, int]:
        return {label: self.product.sizes[label] for label in labels}

    def _stride(self, label: str | None) -> int:
        """Of the left operand, for one step of a row label or of the inner one."""
        for axis, stride in zip(self._axes, self._strides, strict=True):
            if axis == label or (isinstance(axis, Window) and axis.outer == label):
                return stride * (axis.outer_step if isinstance(axis, Window) else 1)
        return 0

    def emit(self, k: Builder, operands: Sequence[Array], epilogue: Epilogue) -> None:
        tile, blocks = self.tile, self.blocks
        left, right = (x.viewed_as(uint32) for x in operands) if tile.paired else operands
        batches = self.product.size(self.product.batch)
        grid = {"split": self.splits, "batch": batches, "group": blocks.groups}
        grid["panel"] = blocks.panels
        task = _unravel(k.grid(math.prod(grid.values())), grid)
        first_tile = task["group"] * blocks.task_tiles
        tiles = k.minimum(blocks.tiles - first_tile, blocks.task_tiles)
        first_step = task["split"] * blocks.split_steps
        end = k.minimum(first_step + blocks.split_steps, blocks.steps)
        batch = _unravel(task["batch"], self._sizes(self.product.batch))
        panel = task["batch"] * blocks.panels + task["panel"]
        outer = task["split"] * batches + task["batch"]

        area = tile.height * tile.width
        scratch = k.shared(tile.dtype, blocks.task_tiles * area)
        places = range(0, area, tile.lanes)
        with k.loop(first_step, end, blocks.block_steps) as block:
            stream = self._stream(k, right, panel, block)
            with k.loop(0, tiles) as slot:
                sums = [k.variable(k.const(0, tile.dtype, tile.lanes)) for _ in places]
                if blocks.block_steps < blocks.split_steps:
                    with k.when(block > first_step):
                        for total, place in zip(sums, places, strict=True):
                            total.set(k.load(scratch, slot * area + place, tile.lanes, tile.lanes))
                rows, _ = self._rows(k, first_tile + slot)
                with k.when(block + blocks.block_steps >= end):  # it arrives during the multiplying
                    for row, _, column, lanes in self._results(k, first_tile + slot, outer, task):
                        prefetch(k, epilogue, row, column, lanes, stores=True, dtype=tile.dtype)
                with k.loop(block, k.minimum(block + blocks.block_steps, end)) as step:
                    self._step(k, left, *stream, {**batch, **rows}, step, sums)
                for total, place in zip(sums, places, strict=True):
                    k.store(scratch, slot * area + place, total.get(), tile.lanes)

        # In a loop of its own, or what it hoists would crowd the sums out of their registers.
        with k.loop(0, tiles) as slot:
            for row, at, column, lanes in self._results(k, first_tile + slot, outer, task):
                epilogue(row, column, k.load(scratch, slot * area + at, lanes), lanes)

    def _stream(self, k: Builder, right: Array, panel: Value, block: Value) -> tuple[Array, Value]:
        """Where a block finds its panel, and which of the lines there is the panel's first."""
        product, tile, blocks = self.product, self.tile, self.blocks
        if not product.packed:
            others = product.size(label for label in product.depth if label != tile.inner)
            return right, panel * others * blocks.length
        first, lines = block * blocks.chunk, blocks.block_steps * blocks.chunk
        unpacked = k.shared(uint32 if tile.paired else tile.dtype, lines * tile.width)
        end = k.minimum(first + lines, blocks.length)
        unpack_panel(k, product, tile, right, unpacked, panel, (first, end))
        return unpacked, -first

    def _rows(self, k: Builder, number: Value) -> tuple[Index, Value]:
        """A tile's first row, and how many of its rows repeat those of the tile before.

        The last tile moves back so as to end with the label: no tile is partial.
        """
        row, height, sizes = self.tile.row, self.tile.height, self._sizes(self.product.rows)
        index = _unravel(number, {**sizes, row: ceil_div(sizes[row], height)})
        wanted = index[row] * height
        index[row] = k.minimum(wanted, sizes[row] - height)
        return index, wanted - index[row]

    def _step(
        self,
        k: Builder,
        left: Array,
        right: Array,
        first_line: Value,
        rows: Index,
        step: Value,
        sums: Sequence[Variable],
    ) -> None:
        tile, blocks = self.tile, self.blocks
        others = self._sizes([label for label in self.product.depth if label != tile.inner])
        chunks = ceil_div(blocks.length, blocks.chunk)
        start = step % chunks * blocks.chunk
        index = {**rows, **_unravel(step // chunks, others), tile.inner or "": start}
        offset, checks = k.const(0, k.index), []
        for axis, size, stride in zip(self._axes, self._shape, self._strides, strict=True):
            if isinstance(axis, Window):
                at = index[axis.outer] * axis.outer_step + index[axis.inner] * axis.inner_step
                at += axis.offset
                low, high = window_bounds(axis, self.product)
                checks += [k.below(at, size)] if low < 0 or high >= size else []
            else:
                at = index[axis]
            offset += at * stride
        position = first_line + step // chunks * blocks.length + start
        count = k.minimum(blocks.length - start, blocks.chunk) if chunks > 1 else blocks.length
        inside = functools.reduce(operator.and_, checks) if checks else True
        with k.when(inside), k.loop(0, count) as n:
            at = offset + n * self._stride(tile.inner)
            self._multiply(k, left, at, right, (position + n) * tile.width, sums)

    def _multiply(
        self, k: Builder, left: Array, a: Value, right: Array, b: Value, sums: Sequence[Variable]
    ) -> None:
        """One element of each row, times one row of the panel."""
        tile, stride = self.tile, self._stride(self.tile.row)
        columns = [
            k.load(right, b + start, tile.lanes, tile.lanes)
            for start in range(0, tile.width, tile.lanes)
        ]
        if stride == 1:  # every step is on another cache line: fetch the next tiles'
            k.prefetch(left, a + 64 // left.dtype.itemsize)
            if k.target.registers <= 16:  # and a small tile's step is too short to wait for its own
                k.prefetch(left, a + 8 * self._stride(tile.inner))
        for row in range(tile.height):
            element = _widened(k, k.load(left, a + row * stride), tile.lanes)
            for column, total in zip(columns, sums[row * tile.vectors :], strict=False):
                if tile.paired:
                    total.set(k.dot_pairs(total.get(), column, element))
                else:
                    total.set(k.fma(element, column, total.get()))

    def _results(
        self, k: Builder, number: Value, outer: Value, task: Index
    ) -> Iterator[tuple[Value, Value, Value, int]]:
        """From inside loops over a tile's new results: row, place in the tile, column and lanes.

        `outer` is the position in [splits, batch].
        """
        tile, product = self.tile, self.product
        index, repeated = self._rows(k, number)
        columns, first = product.size(product.columns), task["panel"] * tile.width
        lanes = tile.lanes * (2 - tile.vectors % 2)  # two registers hide a long formula's latency
        whole = columns - columns % lanes
        with k.loop(repeated, tile.height) as n:
            row = outer
            for label in product.rows:
                row = row * product.sizes[label] + index[label] + (n if label == tile.row else 0)
            line = n * tile.width - first
            if whole:
                with k.loop(first, k.minimum(first + tile.width, whole), lanes) as column:
                    yield row, line + column, column, lanes
            if whole < columns:
                with k.when(task["panel"].eq(self.blocks.panels - 1)):
                    yield row, line + whole, k.const(whole, k.index), columns - whole

"""Convolutions over two dimensions with a stride of 1, and both their gradients, by Winograd.

    result[r, y, x, column] = Σ left[r, y + i, x + j, d] × right[i, j, d, column]

Both (y, x) and (i, j) are cut into patches. A transform turns a patch into up to 6×6 points, and at
each point there is a plain product: rows (r, patch) by depth (d, patch) by columns. For a 3×3
filter that is a quarter of the multiplications. A task transforms its own blocks in its scratch
space, so nothing transformed reaches main memory.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from engine.base.expr import ceil_div
from engine.graph.movement import permute, reshape
from engine.graph.node import Node
from engine.ir.builder import Builder
from engine.ir.program import Array, Operand, Value
from engine.ir.target import Target
from engine.kernels.gemm.template import Epilogue, Product, Template
from engine.kernels.scratch import multiply, tile_vectors
from engine.targets.cpu.kernels.blocking import evenly
from engine.targets.cpu.kernels.minimal_filters import MOST_POINTS, minimal_filter
from engine.targets.cpu.kernels.patches import Load, Patch, Planes, masked

_ROWS, _COLUMNS, _DEPTH = 96, 128, 64  # of a block, at most
_TASKS = 16  # wanted for any machine
_TRANSFORM = 7  # multiply-adds that take as long as transforming one point
_WORTHWHILE = 0.8  # of the direct method's time
_LEAST_FLOPS = 1 << 24


class Side(NamedTuple):
    """The rows or the depth: one plain label, and two labels of windows, cut into patches."""

    label: str  # empty if there is none
    size: int
    extents: tuple[int, ...]
    patch: tuple[int, ...]

    @property
    def grid(self) -> list[int]:
        return list(map(ceil_div, self.extents, self.patch))

    @property
    def total(self) -> int:
        return self.size * math.prod(self.grid)

    def locate(self, position: Value) -> tuple[Value, Value, Value]:
        """The label's index, and the patch's corner."""
        high, wide = self.grid
        corner = position // wide % high * self.patch[0], position % wide * self.patch[1]
        return position // (high * wide), *corner


def _sides(product: Product, lanes: int) -> Iterator[tuple[Side, Side, bool]]:
    """Each way to cut the rows and the depth, and whether the channels are the rows'.

    Vectors lie along the channels, so their side is a single patch.
    """
    sides = []
    for group, labels in (
        (product.rows, [window.outer for window in product.windows]),
        (product.depth, [window.inner for window in product.windows]),
    ):
        label, *more = [x for x in group if x not in labels] or [""]
        if more:
            return
        sides.append(Side(label, product.sizes.get(label, 1), *[product.shape(labels)] * 2))
    for in_rows, (channels, images) in ((False, sides[::-1]), (True, sides)):
        if channels.size % lanes == 0:
            lengths = (range(2, MOST_POINTS + 2 - n) for n in channels.patch)
            for patch in itertools.product(*lengths):
                cut = images._replace(patch=patch)
                yield (channels, cut, in_rows) if in_rows else (cut, channels, in_rows)


def winograd(product: Product, target: Target) -> list[Template]:
    """The best such template, if there is one that is clearly faster than the direct method."""
    lanes, windows = target.vector_bytes // 4, product.windows
    if len(windows) != 2 or any((w.outer_step, abs(w.inner_step)) != (1, 1) for w in windows):
        return []
    if product.batch or product.flops < _LEAST_FLOPS or product.size(product.columns) % lanes:
        return []
    candidates = [Winograd(product, target, *sides) for sides in _sides(product, lanes)]
    direct = product.flops / 2
    for window in windows:  # it skips the taps that fall on padding
        size = product.left.shape[product.left_axes.index(window)]
        outer, inner = product.shape((window.outer, window.inner))
        starts = [window.offset + n * window.inner_step for n in range(inner)]
        direct *= sum(max(min(x + outer, size) - max(x, 0), 0) for x in starts) / (outer * inner)
    best = sorted(candidates, key=lambda each: each.cost)[:1]
    return [each for each in best if each.cost < _WORTHWHILE * direct]


class Winograd(Template):
    name = "winograd"

    def __init__(
        self, product: Product, target: Target, rows: Side, depth: Side, channels_in_rows: bool
    ) -> None:
        self.product, self.rows, self.depth, self._in_rows = product, rows, depth, channels_in_rows
        self.columns, self.lanes = product.size(product.columns), target.vector_bytes // 4
        self._filters = list(map(minimal_filter, rows.patch, depth.patch))
        self._points = math.prod(len(each.inputs) for each in self._filters)

        def block(size: int, most: int, unit: int) -> int:
            return unit * evenly(size // unit, max(most // unit, 1))

        row_unit, depth_unit = (self.lanes, 1) if channels_in_rows else (1, self.lanes)
        width = self.lanes * tile_vectors(target, self.columns // self.lanes)
        self.height = block(rows.total, _ROWS, row_unit)
        self.length = block(depth.total, _DEPTH, depth_unit)
        strips, steps = ceil_div(rows.total, self.height), ceil_div(depth.total, self.length)
        is_few = not channels_in_rows and strips * ceil_div(self.columns, _COLUMNS) < _TASKS
        self.width = block(self.columns, _COLUMNS // (1 + is_few), width)
        self._grid = strips, ceil_div(self.columns, self.width)
        splits = min(ceil_div(_TASKS, math.prod(self._grid)), steps // 2) if channels_in_rows else 1
        self._split_length = evenly(steps, ceil_div(steps, max(splits, 1))) * self.length
        self.splits = ceil_div(depth.total, self._split_length)
        self.operands = self._left(), self._right()

    @property
    def cost(self) -> float:
        """In multiply-adds."""
        area, length = self.height * self.width, self.depth.total
        transformed = (self.height + self.width) * length + area * self.splits
        channels = self.rows if self._in_rows else self.depth
        copied = self.product.left.numel * (self.product.left_axes[-1] != channels.label)
        per_task = self._points * (area * length + _TRANSFORM * transformed)
        return math.prod(self._grid) * per_task + 4 * _TRANSFORM * copied

    def _left(self) -> Node:
        """[image, y, x, channel]."""
        product = self.product
        images, channels = (self.depth, self.rows) if self._in_rows else (self.rows, self.depth)
        axes = [x for x in (images.label, *product.windows, channels.label) if x]
        x = permute(product.left, [product.left_axes.index(axis) for axis in axes])
        return reshape(x, (images.size, *x.shape[-3:]))

    def _right(self) -> Node:
        """[d, i, j, column]."""
        product, x = self.product, self.product.right
        labels = self.depth.label, *(w.inner for w in product.windows), *product.columns
        x = permute(x, [product.right_labels.index(label) for label in labels if label])
        return reshape(x, (self.depth.size, *self.depth.extents, self.columns))

    def emit(self, k: Builder, operands: Sequence[Array], epilogue: Epilogue) -> None:
        (strips, panels), height, width, length = self._grid, self.height, self.width, self.length
        task = k.grid(self.splits * strips * panels)
        split, wanted = task // (strips * panels), task // panels % strips * height
        # The last blocks move back, so that all are whole.
        top = k.minimum(wanted, self.rows.total - height)
        first = k.minimum(task % panels * width, self.columns - width)
        lefts = Planes(k, self._points, *((length, height) if self._in_rows else (height, length)))
        rights, sums = (Planes(k, self._points, lines, width) for lines in (length, height))
        patch = Patch(k, max(lefts.columns, width), self.lanes)

        begin = split * self._split_length
        end = k.minimum(begin + self._split_length, self.depth.total)
        with k.loop(begin, end, length) as start:
            count = k.minimum(end - start, length)
            spans = (start, count), (top, height)
            self._transform_left(patch, operands[0], lefts, *spans[:: 1 if self._in_rows else -1])
            self._transform_right(patch, operands[1], rights, (start, count), first)

            def added(new: Value, at: Operand, _: Operand) -> Value:
                if self._split_length == length:
                    return new
                return new + masked(k, k.load(sums.array, at, new.lanes, new.lanes), start > begin)

            with k.loop(0, self._points) as point:
                left = lefts.plane(point).transposed() if self._in_rows else lefts.plane(point)
                shape = height, width, count
                multiply(k, sums.plane(point), left, rights.plane(point), shape, added)

        with k.loop(wanted - top, height) as line:
            columns = first, task % panels * width
            self._finish(patch, sums, line, top + line, split, columns, epilogue)

    def _transform_left(
        self,
        patch: Patch,
        array: Array,
        planes: Planes,
        items: tuple[Value, Operand],
        channels: tuple[Value, Operand],
    ) -> None:
        """`items` and `channels` are each a start and a count."""
        k, side = patch.k, self.depth if self._in_rows else self.rows
        offsets = [
            window.offset + min(window.inner_step, 0) * (extent - 1)
            for window, extent in zip(self.product.windows, self.depth.extents, strict=True)
        ]
        with k.loop(0, items[1]) as line:
            image, y, x = side.locate(items[0] + line)
            corner = image, y + offsets[0], x + offsets[1], channels[0]
            source = patch.reader(array, self.operands[0].shape, corner, side.patch[1])
            matrices = [each.inputs for each in self._filters]
            patch.transform(matrices, channels[1], source, planes.writer(line))

    def _transform_right(
        self, patch: Patch, array: Array, planes: Planes, depth: tuple[Value, Value], first: Value
    ) -> None:
        shape = self.operands[1].shape
        backwards = [window.inner_step < 0 for window in self.product.windows]
        with patch.k.loop(0, depth[1]) as line:
            corner = *self.depth.locate(depth[0] + line), first
            source = patch.reader(array, shape, corner, self.depth.patch[1], backwards)
            matrices = [each.taps for each in self._filters]
            patch.transform(matrices, self.width, source, planes.writer(line))

    def _finish(
        self,
        patch: Patch,
        sums: Planes,
        line: Value,
        position: Value,
        split: Value,
        columns: tuple[Value, Value],
        epilogue: Epilogue,
    ) -> None:
        """One patch of results. `columns` has the block's first, and the first that is new."""
        k, product, lanes = patch.k, self.product, self.lanes
        (high, wide), across = self.rows.patch, len(self._filters[1].inputs)
        results = Planes(k, high * wide, 1, self.width)

        def source(i: Value, j: int) -> Load:
            start = sums.plane(i * across + j).at(line, 0)
            return lambda at: k.load(sums.array, at + start, lanes, lanes)

        matrices = [each.outputs for each in self._filters]
        patch.transform(matrices, self.width, source, results.writer(0))
        plain, y, x = self.rows.locate(position)
        with (
            k.loop(0, k.minimum(self.rows.extents[0] - y, high)) as i,
            k.loop(0, k.minimum(self.rows.extents[1] - x, wide)) as j,
        ):
            labels = self.rows.label, *(window.outer for window in product.windows)
            index, row = dict(zip(labels, (plain, y + i, x + j), strict=True)), split
            for label in product.rows:
                row = row * product.sizes[label] + index[label]
            start = results.plane(i * wide + j).at(0, -columns[0])
            with k.loop(columns[1], columns[0] + self.width, lanes) as column:
                epilogue(row, column, k.load(results.array, column + start, lanes, lanes), lanes)

"""The grouped product on a CPU.

A task takes one tile of one group, and copies each block of its operands into its scratch space. So
only the matrices of groups that have rows are read, and none is packed or unpacked whole.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from engine.base.dtypes import widened
from engine.base.expr import ceil_div, round_up
from engine.base.quantized import STEP
from engine.graph.movement import take
from engine.graph.node import Node
from engine.ir.builder import Builder
from engine.ir.program import Array, Operand, Value
from engine.ir.target import Target
from engine.kernels import scratch
from engine.kernels.gemm.groups import Groups, most_tiles
from engine.kernels.gemm.template import GROUP, Epilogue, Product, Template
from engine.kernels.scratch import Matrix
from engine.kernels.unpacking import Unpacker

# The three matrices of a task then stay in the level 2 cache.
_ROWS, _COLUMNS, _DEPTH = 192, 128, 256


class _Span(NamedTuple):
    first: Value
    length: Value


class GroupedGemm(Template):
    name = "grouped_gemm"

    def __init__(self, product: Product, target: Target) -> None:
        assert product.bounds
        self.product, self.dtype = product, widened(product.dtype)
        self.lanes = lanes = target.vector_bytes // self.dtype.itemsize
        groups = product.rows, product.columns, product.depth
        self.rows, self.columns, self.depth = map(product.size, groups)
        self.width = min(round_up(self.columns, lanes), _COLUMNS)
        self.height = scratch.tallest_tile(
            target, scratch.tile_vectors(target, self.width // lanes)
        )

        def whole_vectors(x: Node) -> Node:
            return take(x, x.ndim - 1, 0, round_up(x.shape[-1], lanes))

        right = product.packed.words if product.packed else whole_vectors(product.stored_right)
        self.operands = whole_vectors(product.left), right, product.bounds

    def _task(self, k: Builder, bounds: Array) -> tuple[Value, _Span, _Span, _Span]:
        """Its group, and its part of the rows, the columns and the depth."""
        product, across = self.product, ceil_div(self.columns, self.width)
        groups, down = Groups(k, product, bounds), ceil_div(self.rows, _ROWS)
        count = product.sizes[GROUP] * down if product.batch else most_tiles(product, _ROWS)
        task = k.grid(count * across)
        tile, column = task // across, task % across * self.width
        columns = _Span(column, k.minimum(self.columns - column, self.width))
        if product.batch:  # a group's rows are the depth
            (group, first, stop, _), row = groups.whole(tile // down), tile % down * _ROWS
            rows = _Span(row, k.minimum(self.rows - row, _ROWS))
            return group, rows, columns, _Span(first, stop - first)
        group, first, stop, real = groups.of_tile(tile, _ROWS)
        depth = _Span(k.const(0, k.index), k.where(real, k.const(self.depth, k.index), 0))
        return group, _Span(first, stop - first), columns, depth

    def emit(self, k: Builder, operands: Sequence[Array], epilogue: Epilogue) -> None:
        (left, right, bounds), lanes, width, height = operands, self.lanes, self.width, self.height
        group, rows, columns, depth = self._task(k, bounds)
        room, line = round_up(_ROWS + height, lanes), self.operands[0].shape[1]
        sums, lefts, rights = (
            k.shared(self.dtype, count) for count in (room * width, room * _DEPTH, _DEPTH * width)
        )

        def multiply(first: Operand, stop: Value, count: int, length: Value) -> None:
            with k.loop(first, stop, count) as row:
                a = Matrix(lefts, _DEPTH, start=row * _DEPTH)
                if self.product.batch:
                    a = Matrix(lefts, room, start=row).transposed()
                scratch.multiply(
                    k,
                    Matrix(sums, width, start=row * width),
                    a,
                    Matrix(rights, width),
                    (count, width, length),
                    lambda new, at, _: new + k.load(sums, at, lanes, lanes),
                )

        with k.when(rows.length > 0):
            with k.loop(0, (rows.length + height) * width, lanes) as at:
                k.store(sums, at, k.const(0, self.dtype, lanes), lanes)
            with k.loop(0, depth.length, _DEPTH) as done:
                block = _Span(depth.first + done, k.minimum(depth.length - done, _DEPTH))
                if self.product.batch:
                    self._copy(k, Matrix(lefts, room), Matrix(left, line), block, rows)
                else:
                    self._copy(k, Matrix(lefts, _DEPTH), Matrix(left, line), rows, block)
                self._pack(k, rights, right, group, block, columns)
                # A register tile that is half full or more runs whole; its spare rows are dropped.
                tiled = (rows.length + height // 2) // height * height
                multiply(0, tiled, height, block.length)
                multiply(tiled, rows.length, 1, block.length)
            top = rows.first + (group * self.rows if self.product.batch else 0)
            self._finish(k, sums, _Span(top, rows.length), columns, epilogue)

    def _copy(self, k: Builder, to: Matrix, source: Matrix, lines: _Span, along: _Span) -> None:
        with k.loop(0, lines.length) as line, k.loop(0, along.length, self.lanes) as at:
            vector = k.load(
                source.array, source.at(lines.first + line, along.first + at), self.lanes
            )
            k.store(to.array, to.at(line, at), vector.cast(self.dtype), self.lanes)

    def _pack(
        self, k: Builder, to: Array, right: Array, group: Value, depth: _Span, columns: _Span
    ) -> None:
        """A block of the right operand as [depth, column]."""
        product, lanes, width = self.product, self.lanes, self.width
        if product.packed:
            unpacker = Unpacker(k, right, product.packed.form, self.depth, lanes)
            with k.loop(0, columns.length, lanes) as column, k.loop(0, depth.length, STEP) as line:
                row = group * self.columns + columns.first + column
                for n, weight in enumerate(
                    unpacker.step(row, (depth.first + line) // STEP).weights()
                ):
                    k.store(to, (line + n) * width + column, weight, lanes)
            return
        strides, stride = {GROUP: 0}, 1
        for label, size in zip(
            product.right_labels[::-1], self.operands[1].shape[::-1], strict=True
        ):
            strides[label], stride = stride, stride * size
        steps = (strides[label] for label in (*product.depth, *product.columns))
        source = Matrix(right, next(steps), next(steps), group * strides[GROUP])
        if product.right_labels[-1] in product.columns:
            self._copy(k, Matrix(to, width), source, depth, columns)
            return
        with k.loop(0, columns.length, lanes) as column, k.loop(0, depth.length, lanes) as line:
            own = (k.minimum(columns.first + column + n, self.columns - 1) for n in range(lanes))
            square = [k.load(right, source.at(depth.first + line, x), lanes) for x in own]
            for n, vector in enumerate(scratch.transposed(k, [x.cast(self.dtype) for x in square])):
                k.store(to, (line + n) * width + column, vector, lanes)

    def _finish(
        self, k: Builder, sums: Array, rows: _Span, columns: _Span, epilogue: Epilogue
    ) -> None:
        lanes, (first, length) = self.lanes, columns
        whole = self.columns - self.columns % lanes
        with k.loop(0, rows.length) as n:
            row, line = rows.first + n, n * self.width - first
            if whole:
                with k.loop(first, k.minimum(first + length, whole), lanes) as column:
                    epilogue(row, column, k.load(sums, line + column, lanes), lanes)
            if rest := self.columns - whole:
                with k.when(first + length >= self.columns):
                    epilogue(row, k.const(whole, k.index), k.load(sums, line + whole, rest), rest)

"""Cooperative matrices, as the record of a matrix instruction that the tile algorithms take.

Vulkan does not say which thread holds which element of a matrix. An operand stays opaque: it is
loaded from shared memory as a whole. The order of the sums is measured on the device, by `probe`,
and so epilogues and a softmax work on them in registers, as on any other matrix unit.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from engine.base.dtypes import DType, float32, int32, named
from engine.ir.builder import Builder
from engine.ir.program import Value
from engine.ir.tiles.instructions import Grid, MatrixInstruction, Sums
from engine.ir.tiles.layout import Digit, Dimension, Layout
from engine.ir.tiles.memory import Padded, SharedTile

LEFT, RIGHT, SUMS = range(3)  # SPIR-V's numbers for a matrix's uses
Places = tuple[tuple[tuple[int, int], ...], ...]  # each thread's elements, as (row, column)


class Fragment(NamedTuple):
    """A type of cooperative matrix. In the IR a whole one is a scalar of its `dtype`."""

    use: int
    dtype: DType
    rows: int
    columns: int
    length: int  # the elements of a thread, if none is held twice

    @staticmethod
    def parse(text: str) -> tuple[str, Fragment]:
        verb, use, dtype, *sizes = text.split()
        return verb, Fragment(int(use), named(dtype), *map(int, sizes))

    def _emit(self, verb: str, operands: Sequence[Value], *results: DType) -> tuple[Value, ...]:
        text = " ".join(map(str, (verb, self.use, self.dtype.name, *self[2:])))
        return operands[0].builder.assembly(text, operands, results)

    def load(self, address: Value, stride: int, by_columns: bool) -> Value:
        """From shared memory. The address and the stride are in bytes, and multiples of 16."""
        numbers = (address.builder.const(int(x), int32) for x in (stride, by_columns))
        return self._emit("load", [address, *numbers], self.dtype)[0]

    def multiply(self, left: Value, right: Value, sums: Value) -> Value:
        return self._emit("multiply", [left, right, sums], self.dtype)[0]

    def join(self, elements: Sequence[Value]) -> Value:
        return self._emit("join", elements, self.dtype)[0]

    def split(self, matrix: Value) -> Sequence[Value]:
        return self._emit("split", [matrix], *[self.dtype] * self.length)

    def true_length(self, matrix: Value) -> Value:
        return self._emit("length", [matrix], int32)[0]


class Shape(NamedTuple):
    """A product that a device offers, with sums in float32."""

    dtype: DType
    rows: int
    columns: int
    depth: int

    def fragments(self, warp: int) -> list[Fragment]:
        dtype, rows, columns, depth = self
        kinds = (dtype, rows, depth), (dtype, depth, columns), (float32, rows, columns)
        return [Fragment(use, x, m, n, m * n // warp) for use, (x, m, n) in enumerate(kinds)]


def layout_from(places: Places, rows: int, columns: int) -> Layout | None:
    """The layout in which threads hold these elements, each in the same order, if there is one."""
    warp = len(places)
    bits = [1 << n for n in range(warp.bit_length() - 1)]

    def dimension(dim: int, size: int) -> Dimension:
        strides, digits = {places[bit][0][dim]: bit for bit in bits}, list[Digit]()
        for weight in (1 << n for n in range(size.bit_length() - 1)):
            stride = strides.get(weight, 0)
            if digits and digits[0].size * digits[0].stride == stride:  # it goes on
                digits[0] = Digit(2 * digits[0].size, digits[0].stride)
            else:
                digits.insert(0, Digit(2, stride))
        return Dimension(tuple(digits))

    def first(dimension: Dimension, thread: int) -> int:
        index = 0
        for size, stride in dimension.digits:
            index = index * size + (thread // stride % size if stride else 0)
        return index

    layout = Layout(dimension(0, rows), dimension(1, columns))
    own = sorted(places[0]) == list(itertools.product(*(x.offsets for x in layout)))
    shifted = tuple(
        tuple((row + first(layout.rows, n), x + first(layout.columns, n)) for row, x in places[0])
        for n in range(warp)
    )
    covers = len(set(itertools.chain(*places))) == rows * columns == warp * len(places[0])
    return layout if own and covers and shifted == places else None


@dataclass(frozen=True)
class _Unit:
    """An order has the (row, column) in a thread's grid of each of its elements."""

    fragments: tuple[Fragment, ...]
    grids: tuple[tuple[int, int], ...]  # the rows of each operand's, and the words in a row
    sums_order: tuple[tuple[int, int], ...]
    left_order: tuple[tuple[int, int], ...]

    def load(
        self, lane: Value, tile: SharedTile, rows: Sequence[int], is_left: bool
    ) -> Iterator[Sequence[Value]]:
        """The whole matrix takes the place of the first word of its grid."""
        assert isinstance(tile.arrangement, Padded)
        use, zero = LEFT if is_left else RIGHT, lane.builder.const(0, int32)
        address, (count, words) = tile.offsets(zero, zero, as_addresses=True), self.grids[use]
        stride = tile.arrangement.move(1, 0)[1] * tile.array.dtype.itemsize
        for first in rows[::count]:
            start = address(*tile.by_lines(first, 0))
            matrix = self.fragments[use].load(start, stride, tile.transposed == is_left)
            yield [matrix, *[zero] * (words - 1)]
            yield from [[zero] * words] * (count - 1)

    def multiply(self, k: Builder, sums: Sums, left: Grid, right: Grid, adds: bool) -> None:
        operand, _, total = self.fragments
        if (first := left[0][0]).dtype is int32:  # words, that were sums before
            halves = [k.pack(words).bitcast(operand.dtype) for words in left]
            first = operand.join([halves[row][column] for row, column in self.left_order])
        variables = [sums[row][column] for row, column in self.sums_order]
        product = total.multiply(first, right[0][0], total.join([x.get() for x in variables]))
        for variable, value in zip(variables, total.split(product), strict=True):
            variable.set(value)


class _Instruction(MatrixInstruction):
    def __repr__(self) -> str:
        """It keys the caches, and another driver may have another order."""
        return f"{self.sums}{self.multiply}"


@functools.cache
def instruction(shape: Shape, sums: Places, left: Places | None) -> MatrixInstruction | None:
    """None if the sums lie in no order that a `Layout` can describe."""
    dtype, rows, columns, depth = shape
    if not (layout := layout_from(sums, rows, columns)):
        return None

    def order(places: Places) -> tuple[tuple[int, int], ...]:
        down, across = (dimension.offsets for dimension in layout)
        return tuple((down.index(row), across.index(column)) for row, column in places[0])

    opaque = Dimension((Digit(depth // 2), Digit(2)))
    operands = [Layout(dimension, opaque) for dimension in layout]
    left_order: tuple[tuple[int, int], ...] = ()
    if left and layout.columns.run > 1 and layout_from(left, rows, depth) == layout:
        operands[LEFT], left_order = layout, order(left)
    grids = tuple((len(x.rows.offsets), len(x.columns.offsets) // 2) for x in operands)
    unit = _Unit(tuple(shape.fragments(warp := len(sums))), grids, order(sums), left_order)
    return _Instruction(
        "coop_mma",
        dtype,
        float32,
        warp,
        warp,
        layout,
        operands[LEFT],
        operands[RIGHT],
        unit.multiply,
        load=unit.load,
        swizzles=False,
    )

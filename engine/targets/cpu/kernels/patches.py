"""Winograd's transforms of a patch, for many channels, between memory and the scratch space."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from engine.base.dtypes import float32, uint32
from engine.base.expr import ceil_div
from engine.ir.builder import Builder
from engine.ir.program import Array, Operand, Value
from engine.kernels.scratch import Matrix
from engine.targets.cpu.kernels.minimal_filters import MOST_POINTS, Rows

_LINE = 16  # float32

Load = Callable[[Value], Value]  # of the vector at a place along the channels or the columns


def _combined(k: Builder, matrix: Rows, values: Sequence[Value]) -> Iterator[Value]:
    for row in matrix:
        terms = [(factor, value) for factor, value in zip(row, values, strict=True) if factor]
        (factor, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
        total = total if factor == 1 else total * factor
        for factor, value in rest:
            total = k.fma(value, factor, total)
        yield total


def masked(k: Builder, vector: Value, keep: Value) -> Value:
    mask = k.where(keep, k.const(uint32.highest, uint32), 0)
    return (vector.bitcast(uint32) & mask).bitcast(float32)


class Planes:
    """A matrix for each point. They lie an odd number of lines apart, to use all cache sets."""

    def __init__(self, k: Builder, points: int, rows: int, columns: int) -> None:
        self.k, self.columns = k, columns
        self._stride = (ceil_div(rows * columns, _LINE) | 1) * _LINE
        self.array = k.shared(float32, points * self._stride)

    def plane(self, point: Value) -> Matrix:
        return Matrix(self.array, self.columns, start=point * self._stride)

    def writer(self, row: Operand) -> Callable[[Value, Value, Value], None]:
        def write(point: Value, at: Value, vector: Value) -> None:
            self.k.store(self.array, self.plane(point).at(row, at), vector, vector.lanes)

        return write


class Patch:
    """Transforms one patch of many channels: along its rows, and then along its columns."""

    def __init__(self, k: Builder, channels: int, lanes: int) -> None:
        self.k, self._lanes = k, lanes
        self._between = Planes(k, MOST_POINTS**2, 1, channels)

    def reader(
        self,
        array: Array,
        shape: Sequence[int],
        corner: Sequence[Value],
        step: int,
        backwards: Sequence[bool] = (False, False),
    ) -> Callable[[Value, int], Load]:
        """Of an array [image, y, x, channel], with zeros around each image.

        The next patch lies `step` to the right. `backwards` says whether y and x are flipped.
        """
        k, (image, top, left, first), (_, high, wide, channels) = self.k, corner, shape

        def source(i: Value, j: int) -> Load:
            inside = k.below(top + i, high) & k.below(left + j, wide)
            y = high - 1 - top - i if backwards[0] else top + i
            x = wide - 1 - left - j if backwards[1] else left + j
            pixel = (image * high + y) * wide + x
            start = k.where(inside, pixel, 0) * channels + first

            def load(at: Value) -> Value:
                k.prefetch(array, start + at + step * channels)  # for the next patch
                return masked(k, k.load(array, start + at, self._lanes).cast(float32), inside)

            return load

        return source

    def transform(
        self,
        matrices: Sequence[Rows],
        channels: Operand,
        source: Callable[[Value, int], Load],
        write: Callable[[Value, Value, Value], None],
    ) -> None:
        k, lanes, between, (down, along) = self.k, self._lanes, self._between, matrices
        with k.loop(0, len(down[0])) as i:
            loads = [source(i, j) for j in range(len(along[0]))]
            with k.loop(0, channels, lanes) as at:
                for j, vector in enumerate(_combined(k, along, [load(at) for load in loads])):
                    between.writer(0)(i * len(along) + j, at, vector)
        with k.loop(0, len(along)) as column, k.loop(0, channels, lanes) as at:
            places = (between.plane(column + n * len(along)).at(0, at) for n in range(len(down[0])))
            values = [k.load(between.array, place, lanes, lanes) for place in places]
            for n, vector in enumerate(_combined(k, down, values)):
                write(column + n * len(along), at, vector)

"""Tiles in memory. Each is made of lines, whose elements lie side by side.

A place is given as a run-time index plus a move that is known, which becomes an instruction's
immediate offset. In a tile in shared memory, the two must have no bit in common.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, TypeVar

from engine.base.dtypes import DType, int32
from engine.base.expr import ceil_div, round_up
from engine.ir.builder import Builder
from engine.ir.program import Array, Value

X = TypeVar("X")
Index = Value | int
VECTOR_BYTES = 16  # the widest access of a thread
LINE_BYTES = 128  # which cover all the banks of shared memory
SWIZZLE_BYTES = 8 * LINE_BYTES  # after which the swizzle repeats


@dataclass(frozen=True)
class Swizzled:
    """Panels of 128-byte lines whose vectors are permuted, as matrix units read them.

    The same vector of eight lines in a row then covers all banks.
    """

    dtype: DType
    lines: int
    length: int
    alignment = SWIZZLE_BYTES

    @property
    def width(self) -> int:
        """Of a panel."""
        return LINE_BYTES // self.dtype.itemsize

    @functools.cached_property
    def nbytes(self) -> int:
        return round_up(ceil_div(self.length, self.width) * self.lines * LINE_BYTES, SWIZZLE_BYTES)

    def unswizzled(self, line: Any, along: Any) -> Any:
        return (along // self.width * self.lines + line) * self.width + along % self.width

    def offset(self, line: Value, along: Value) -> Value:
        return (line % 8 * (self.width // 8)) ^ self.unswizzled(line, along)

    def move(self, lines: int, along: int) -> tuple[int, int]:
        """The bits that it flips in an offset, and what it then adds."""
        within = along % self.width
        flipped = within ^ (lines % 8 * (self.width // 8))
        return flipped, self.unswizzled(lines, along - within)


@dataclass(frozen=True)
class Padded:
    """Lines end to end, with a gap after every `period` so that those start in different banks."""

    dtype: DType
    lines: int
    length: int
    period: int = 1
    gap: int = 0
    alignment = VECTOR_BYTES

    @property
    def width(self) -> int:
        return self.length

    @functools.cached_property
    def nbytes(self) -> int:
        size = self.lines * self.length + self.lines // self.period * self.gap
        return round_up(size * self.dtype.itemsize, VECTOR_BYTES)

    def offset(self, line: Value, along: Value) -> Value:
        return line * self.length + line // self.period * self.gap + along

    def move(self, lines: int, along: int) -> tuple[int, int]:
        return 0, lines * self.length + lines // self.period * self.gap + along


@dataclass(frozen=True, kw_only=True)
class _View:
    """Its lines are its rows, or if it is `transposed` its columns."""

    array: Array
    transposed: bool = False
    corner: tuple[Index, Index] = (0, 0)  # (line, along): the part that is known at run time
    shift: tuple[int, int] = (0, 0)  # and the rest

    @property
    def T(self) -> Self:
        return replace(self, transposed=not self.transposed)

    def by_lines(self, row: X, column: X) -> tuple[X, X]:
        return (column, row) if self.transposed else (row, column)

    def at(self, row: Index, column: Index) -> Self:
        """The part from this element on."""
        corner, shift = list(self.corner), list(self.shift)
        for dim, index in enumerate(self.by_lines(row, column)):
            if isinstance(index, Value):
                corner[dim] += index
            else:
                shift[dim] += index
        return replace(self, corner=(corner[0], corner[1]), shift=(shift[0], shift[1]))


@dataclass(frozen=True, kw_only=True)
class SharedTile(_View):
    arrangement: Swizzled | Padded
    start: Index = 0

    @property
    def lanes(self) -> int:
        """Of the widest access."""
        gap = self.arrangement.gap if isinstance(self.arrangement, Padded) else 0
        return min(VECTOR_BYTES // self.array.dtype.itemsize, gap & -gap or VECTOR_BYTES)

    def slot(self, number: Index) -> SharedTile:
        """Of those that were allocated together."""
        number = number.cast(int32) if isinstance(number, Value) else number
        size = self.arrangement.nbytes // self.array.dtype.itemsize
        return replace(self, start=self.start + number * size)

    def offsets(
        self, line: Value, along: Value, as_addresses: bool = False
    ) -> Callable[[int, int], Value]:
        """From a move to the offset in the array, or to the address in bytes."""
        unit, (lines, further) = self.array.dtype.itemsize if as_addresses else 1, self.shift
        offset = self.arrangement.offset(line + self.corner[0], along + self.corner[1]) * unit
        start = self.address(line.builder) if as_addresses else self.start

        def moved(down: int, across: int) -> Value:
            flipped, added = self.arrangement.move(lines + down, further + across)
            return start + (offset ^ (flipped * unit) if flipped else offset) + added * unit

        return moved

    def address(self, k: Builder) -> Value:
        """Of its slot."""
        return k.address(self.array) + self.start * self.array.dtype.itemsize


def allocate(k: Builder, arrangement: Swizzled | Padded, slots: int = 1) -> SharedTile:
    count = slots * arrangement.nbytes // arrangement.dtype.itemsize
    array = k.shared(arrangement.dtype, count, arrangement.alignment)
    return SharedTile(array=array, arrangement=arrangement)


class Part(NamedTuple):
    """What an element's line, or its place along it, adds to its address."""

    offset: Value
    shift: int = 0
    tests: Sequence[Value] = ()  # that it is in range
    coordinates: Sequence[Value] = ()  # in each sliding window


class Access(NamedTuple):
    offset: Value
    shift: int
    inside: Value | bool  # where it is false, reads give zeros and writes are dropped


Axis = Callable[[Value, int], Part]  # from an index and a move


def all_of(tests: Sequence[Value | bool]) -> Value | bool:
    """A test that is known to hold is `True`, which costs no instruction."""
    unknown = [test for test in tests if test is not True]
    return functools.reduce(operator.and_, unknown) if unknown else True


@dataclass(frozen=True, kw_only=True)
class GlobalTile(_View):
    axes: tuple[Axis, Axis]  # for its lines, and along them
    lanes: int  # so many neighbours are always one aligned vector, in range or not
    limits: Sequence[int] = ()  # of the coordinates
    reused: bool = False  # whether it is worth a place in the first-level cache

    def accesses(
        self, line: Value, along: Value, lines: Sequence[int], moves: Sequence[int]
    ) -> Iterator[tuple[int, int, Access]]:
        """For each of `lines`, each of the `moves` along it."""
        k, (by_line, by_move), (down, across) = line.builder, self.axes, self.shift
        line, along = line + self.corner[0], along + self.corner[1]
        parts = [by_move(along, across + move) for move in moves]
        for number in lines:
            first = by_line(line, down + number)
            for move, second in zip(moves, parts, strict=True):
                windows = zip(first.coordinates, second.coordinates, self.limits, strict=True)
                tests = [*first.tests, *second.tests, *(k.below(a + b, n) for a, b, n in windows)]
                offset, shift = first.offset + second.offset, first.shift + second.shift
                yield number, move, Access(offset, shift, all_of(tests))


def strided(first: Value, stride: int, size: int | None, start: Index = 0) -> Axis:
    """An axis from the index `first` on. With no `size`, all of it is in range."""
    k = first.builder

    def part(index: Value, move: int) -> Part:
        index = first.cast(k.index) + index
        tests = [] if size is None else [k.below(index + move, size)]
        return Part(index * stride + start, move * stride, tests)

    return part

"""Which thread holds which element of a tile."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from engine.ir.program import Value


class Digit(NamedTuple):
    """A digit of an index. It is `thread // stride % size`, or with no stride a thread has all."""

    size: int
    stride: int = 0


@dataclass(frozen=True)
class Dimension:
    """A tile's rows or columns, as the digits of their index, outermost first."""

    digits: tuple[Digit, ...] = ()

    def inside(self, *outer: Digit) -> Dimension:
        return Dimension((*(digit for digit in outer if digit.size > 1), *self.digits))

    @property
    def size(self) -> int:
        return math.prod(digit.size for digit in self.digits)

    @property
    def run(self) -> int:
        """How many neighbours one thread holds."""
        return self.digits[-1].size if self.digits and not self.digits[-1].stride else 1

    @cached_property
    def offsets(self) -> list[int]:
        """Of a thread's elements, from its first."""
        offsets = [0]
        for size, stride in self.digits:
            offsets = [x * size + n for x in offsets for n in range(1 if stride else size)]
        return offsets

    def index(self, thread: Value, number: Value | int = 0) -> Value:
        """Of a thread's element with this place among `offsets`."""
        index, weight = thread.builder.const(0, thread.dtype), 1
        for size, stride in reversed(self.digits):
            index += (thread // stride % size if stride else number % size) * weight
            number, weight = number if stride else number // size, weight * size
        return index


class Layout(NamedTuple):
    """A thread holds a grid of elements: some rows, by some columns."""

    rows: Dimension = Dimension()
    columns: Dimension = Dimension()


def layout_of(rows: list[Digit], columns: list[Digit]) -> Layout:
    return Layout(Dimension().inside(*rows), Dimension().inside(*columns))

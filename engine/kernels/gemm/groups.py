"""How a kernel of a grouped product finds its group. See `graph.grouped` for the bounds.

No table of work is built, so the launch is the same for any sizes of the groups. The rows after the
last group count as one more, whose depth is empty.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from engine.ir.builder import Builder
from engine.ir.program import Array, Value
from engine.kernels.gemm.template import GROUP, Product


class Stretch(NamedTuple):
    """Some of a group's rows. There are none if it stops before it starts."""

    group: Value  # the last one, for rows that are not `real`
    first: Value
    stop: Value
    real: Value | bool = True


class Groups:
    def __init__(self, k: Builder, product: Product, bounds: Array) -> None:
        self._k, self._bounds, self._count = k, bounds, product.sizes[GROUP]
        self._rows = product.size(product.rows)

    def whole(self, group: Value) -> Stretch:
        return Stretch(group, self._bound(group), self._bound(group + 1))

    def of_row(self, row: Value) -> Stretch:
        group = self._last(lambda group: self._bound(group) <= row)
        return Stretch(self._k.minimum(group, self._count - 1), row, row + 1, group < self._count)

    def of_tile(self, tile: Value, height: int) -> Stretch:
        """One of `most_tiles`. Each group's follow from its own start, so it may have a spare."""
        k = self._k
        group = self._last(lambda group: self._bound(group) // height + group <= tile)
        start, real = self._bound(group), group < self._count
        first = start + (tile - start // height - group) * height
        end = k.where(real, self._bound(k.minimum(group + 1, self._count)), self._rows)
        return Stretch(
            k.minimum(group, self._count - 1), first, k.minimum(first + height, end), real
        )

    def _bound(self, group: Value) -> Value:
        return self._k.load(self._bounds, group).cast(self._k.index)

    def _last(self, has_begun: Callable[[Value], Value]) -> Value:
        """A binary search from 0 to the count."""
        k = self._k
        found = k.const(0, k.index)
        for bit in reversed(range(self._count.bit_length())):
            trial = k.minimum(found + (1 << bit), self._count)
            found = k.where(has_begun(trial), trial, found)
        return found


def most_tiles(product: Product, height: int) -> int:
    return product.size(product.rows) // height + product.sizes[GROUP] + 1


def goes_row_by_row(product: Product, rows: int = 1) -> bool:
    """Whether groups have so few rows, on average, that each is best a linear layer of its own."""
    is_few = product.size(product.rows) <= rows * product.sizes[GROUP]
    return is_few and bool(product.packed or product.is_linear)

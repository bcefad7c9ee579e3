"""Padded tensors as nodes: which of their elements are real, and moving those between paddings."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Sequence

from engine.base.dtypes import Scalar, int32, int64
from engine.base.opcodes import Op
from engine.graph.movement import expand, replaced, reshape
from engine.graph.node import Node, Shape, apply, const, iota, where
from engine.graph.primitives import gather
from engine.passes.extents.axes import Axes, Axis, Extent, is_packed, size, varies


class Lanes:
    def __init__(self, bounds: Shape, extents: Sequence[Node]) -> None:
        """Each extent is an int64 with no dimensions."""
        self._bounds, self._extents, self._device = bounds, extents, extents[0].device

    def shape(self, axes: Axes) -> Shape:
        return tuple(size(axis, self._bounds) for axis in axes)

    def real(self, axes: Axes, dims: Iterable[int] | None = None) -> Node | None:
        """False in the padding of those dimensions. None if they have none."""
        shape, masks = self.shape(axes), []
        for dim in range(len(axes)) if dims is None else dims:
            if varies(axes[dim]):
                along = replaced((1,) * len(axes), dim, shape[dim])
                masks.append(expand(reshape(self._real(axes[dim]), along), shape))
        return functools.reduce(operator.and_, masks) if masks else None

    def filled(self, x: Node, axes: Axes, value: Scalar, dims: Iterable[int] | None = None) -> Node:
        return x if (real := self.real(axes, dims)) is None else where(real, x, value)

    def positions(self, axis: Axis) -> Node:
        """Each element's index among the real ones, with a dimension for each factor."""
        digits = self._digits(axis)
        result = digits[0]
        for digit, factor in zip(digits[1:], axis[1:], strict=True):
            result = result * self._size(factor, digit) + digit
        return result

    def loaded(self, x: Node, axis: Axis) -> Node:
        """From the real elements alone, which come first in `x`. It reads nothing past them."""
        axis, width = _rows(axis)
        return _gathered(x, where(self._real(axis), self.positions(axis), 0), width)

    def stored(self, x: Node, axis: Axis) -> Node:
        """With the real elements first."""
        if is_packed(axis):
            return x
        axis, width = _rows(axis)
        (row,) = self._digits((size(axis, self._bounds),))
        count = functools.reduce(operator.mul, (self._size(factor, row) for factor in axis))
        return _gathered(x, where(row < count, self._places(axis, row), 0), width)

    def moved(self, x: Node, old: Axis, new: Axis) -> Node:
        """The same elements in the same order, with other padding between them."""
        width = math.gcd(_rows(old)[1], _rows(new)[1])
        old, new = _rows(old, width)[0], _rows(new, width)[0]
        places = self._places(old, self.positions(new).cast(int64))
        return _gathered(x, where(self._real(new), places, 0), width)

    def _digits(self, axis: Axis) -> list[Node]:
        shape = self.shape(tuple((factor,) for factor in axis))
        dtype = int32 if math.prod(shape) < 1 << 31 else int64
        return [iota(shape, dim, self._device, dtype) for dim in range(len(axis))]

    def _size(self, factor: int | Extent, like: Node) -> Node:
        if isinstance(factor, int):
            return like.full_like(factor)
        return expand(self._extents[factor.number].cast(like.dtype), like.shape)

    def _real(self, axis: Axis) -> Node:
        pairs = zip(self._digits(axis), axis, strict=True)
        masks = (digit < self._size(factor, digit) for digit, factor in pairs if varies((factor,)))
        return functools.reduce(operator.and_, masks)

    def _places(self, axis: Axis, positions: Node) -> Node:
        """The inverse of `positions`: where those real elements lie."""
        places, stride = const(0, positions.shape, positions.dtype, self._device), 1
        for factor in reversed(axis[1:]):
            count = self._size(factor, positions)
            places = places + apply(Op.REM, positions, count) * stride
            positions, stride = positions / count, stride * size((factor,), self._bounds)
        return places + positions * stride


def _rows(axis: Axis, width: int | None = None) -> tuple[Axis, int]:
    """The axis as rows of a fixed width, by default the widest, that hold no padding."""
    if isinstance(last := axis[-1], Extent):
        return axis, 1
    width = width or last
    return axis[:-1] + (last // width,) * (last > width), width


def _gathered(x: Node, rows: Node, width: int) -> Node:
    index = expand(reshape(rows.cast(int64), (*rows.shape, 1)), (*rows.shape, width))
    return gather(reshape(x, (x.numel // width, width)), [index, rows.ndim])

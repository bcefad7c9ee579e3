"""From examples of one graph at several sizes to what each dimension is made of.

A dimension that varies is padded to a bound. One that a reshape makes of several keeps them as its
factors, with the padding of each inside it, so that the reshape still moves nothing.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from engine.base.opcodes import Op
from engine.graph.contraction import Window
from engine.graph.flat import Line
from engine.graph.node import Shape

Sizes = tuple[int, ...]  # of one dimension, in each example


@dataclass(frozen=True)
class Extent:
    """A size that is known only at run time."""

    number: int


Axis = tuple[int | Extent, ...]  # its factors, outermost first
Axes = tuple[Axis, ...]


def joined(axes: Iterable[Axis]) -> Axis:
    """The one axis that several make. Fixed factors that meet are multiplied, and none is 1."""
    factors: list[int | Extent] = []
    for factor in (factor for axis in axes for factor in axis if factor != 1):
        if factors and isinstance(factor, int) and isinstance(factors[-1], int):
            factors[-1] *= factor
        else:
            factors.append(factor)
    return tuple(factors)


def varies(*axes: Axis) -> bool:
    return any(isinstance(factor, Extent) for axis in axes for factor in axis)


def is_packed(axis: Axis) -> bool:
    """Whether all its padding comes after its last element."""
    return not varies(axis[1:])


def size(axis: Axis, extents: Sequence[int]) -> int:
    return math.prod(x if isinstance(x, int) else extents[x.number] for x in axis)


class Analysis(NamedTuple):
    shapes: list[Axes]  # the distinct ones
    kinds: list[int]  # for each line, which of those it has
    places: list[tuple[int, int]]  # for each extent, a line and a dimension of that size

    def extents(self, shapes: Sequence[Shape]) -> Shape | None:
        """Those for which the lines have these shapes, if there are such."""
        extents = tuple(shapes[line][dim] for line, dim in self.places)
        return extents if self.at(extents) == shapes else None

    def at(self, extents: Sequence[int]) -> list[Shape]:
        distinct = [tuple(size(axis, extents) for axis in axes) for axes in self.shapes]
        return [distinct[kind] for kind in self.kinds]

    def volume(self, extents: Sequence[int]) -> int:
        """A measure of the work that depends on the extents."""
        return sum(size(joined(axes), extents) for axes in self.shapes if varies(*axes))


class _Dimension(NamedTuple):
    line: int
    sizes: Sizes


_Part = int | _Dimension


def analyse(lines: Sequence[Line], examples: Sequence[Sequence[Shape]]) -> Analysis:
    """Each example has a shape for every line, and no size of 0."""
    sizes = [list(zip(*shapes, strict=True)) for shapes in zip(*examples, strict=True)]
    dimensions = _Dimensions()
    for number, line in enumerate(lines):
        operation = line.sources[0] if line.op is Op.RESULT else number
        for tensor in (*line.sources, number):
            for each in sizes[tensor]:
                dimensions.unite(_Dimension(tensor, each), _Dimension(operation, each))
    parts = [[dimensions.part(n, each) for each in shape] for n, shape in enumerate(sizes)]
    for number, line in enumerate(lines):
        if line.op is Op.RESHAPE:
            dimensions.relate(parts[line.sources[0]], parts[number])
        dimensions.packed.update(parts[n][dim] for n, dim in _by_position(number, line, lines))
    shapes: dict[Axes, int] = {}
    kinds = [shapes.setdefault(tuple(map(dimensions.axis, x)), len(shapes)) for x in parts]
    places = {each: (n, dim) for n, shape in enumerate(sizes) for dim, each in enumerate(shape)}
    return Analysis(list(shapes), kinds, [places[each] for each in dimensions.extents])


class _Dimensions:
    """Those of equal sizes that meet in an operation are one, and are padded alike."""

    def __init__(self) -> None:
        self.packed: set[_Part] = set()  # those that may have no padding inside
        self.extents: dict[Sizes, Extent] = {}
        self._parents: dict[_Dimension, _Dimension] = {}
        self._factors: dict[_Part, list[_Part]] = {}
        self._axes: dict[_Dimension, Axis] = {}

    def _root(self, dimension: _Dimension) -> _Dimension:
        while (parent := self._parents.get(dimension)) is not None:
            self._parents[dimension] = self._parents.get(parent, parent)
            dimension = parent
        return dimension

    def unite(self, first: _Dimension, second: _Dimension) -> None:
        if len(set(first.sizes)) > 1:
            older, newer = sorted((self._root(first), self._root(second)))
            if older != newer:
                self._parents[newer] = older

    def part(self, line: int, sizes: Sizes) -> _Part:
        return self._root(_Dimension(line, sizes)) if len(set(sizes)) > 1 else sizes[0]

    def relate(self, old: Sequence[_Part], new: Sequence[_Part]) -> None:
        """Learn the factors of a reshape's dimensions from those of its other side."""
        for known, sought in ((old, new), (new, old)):
            for part, factors in zip(sought, _cut(self._finest(known), sought), strict=False):
                if isinstance(part, _Dimension) and len(factors) > 1:
                    self._factors.setdefault(part, factors)

    def _finest(self, parts: Sequence[_Part]) -> list[_Part]:
        split = (self._finest(self._factors[x]) if x in self._factors else [x] for x in parts)
        return [part for some in split for part in some if part != 1]

    def axis(self, part: _Part) -> Axis:
        if isinstance(part, int):
            return joined([(part,)])
        if part not in self._axes:
            axis = joined(map(self.axis, self._factors.get(part, ())))
            if not axis or (part in self.packed and not is_packed(axis)):
                axis = (self.extents.setdefault(part.sizes, Extent(len(self.extents))),)
            self._axes[part] = axis
        return self._axes[part]


def _cut(parts: list[_Part], wholes: Sequence[_Part]) -> Iterator[list[_Part]]:
    """The run of parts that makes up each whole, for as long as one does."""
    parts = parts[::-1]
    count = max((len(x.sizes) for x in (*parts, *wholes) if not isinstance(x, int)), default=1)
    for whole in wholes:
        rest, run = (whole,) * count if isinstance(whole, int) else whole.sizes, []
        while max(rest) > 1:
            part = parts.pop()
            if isinstance(part, int) and len(set(rest)) == 1 and part % rest[0] == 0:
                parts += [part // rest[0]] * (part > rest[0])
                part = rest[0]
            sizes = (part,) * count if isinstance(part, int) else part.sizes
            if any(a % b for a, b in zip(rest, sizes, strict=True)):
                return
            rest = tuple(a // b for a, b in zip(rest, sizes, strict=True))
            run.append(part)
        yield run


def _by_position(number: int, line: Line, lines: Sequence[Line]) -> Iterable[tuple[int, int]]:
    """The (line, dimension) pairs in which this line's operation counts elements."""
    arg, first = line.arg, line.sources[0] if line.sources else number
    match line.op:
        case Op.SLICE | Op.ARGSORT:
            return (first, arg[0]), (number, arg[0])
        case Op.UNFOLD:
            return (first, arg.dim), (number, arg.dim), (number, arg.dim + 1)
        case Op.SKEW:
            return (first, arg.dim), (first, arg.dim + 1), (number, arg.dim + 1)
        case Op.GATHER | Op.SCATTER:
            axes = arg if line.op is Op.GATHER else arg.axes
            return ((first, dim) for dim, axis in enumerate(axes) if axis is None)
        case Op.CONTRACT:
            labels = {label for window in arg.windows for label in (window.outer, window.inner)}
            tensors = zip((*line.sources, number), (arg.left, arg.right, arg.result), strict=True)
            return (
                (n, dim)
                for n, axes in tensors
                for dim, axis in enumerate(axes)
                if axis in labels or isinstance(axis, Window)
            )
        case Op.GROUPED:
            return ((n, 1) for n in (*line.sources, number))
        case Op.ATTENTION:
            return ((n, dim) for n in line.sources for dim in range(len(lines[n].shape)))
    return ()

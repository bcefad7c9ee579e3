"""Which graphs run on a plan with run-time extents, and at which bounds.

The first few sizes of a graph get plans of their own, as does any that the program keeps using.
Only the order of the calls decides, never a clock or the disk, so a program repeats its results.
"""

from __future__ import annotations

import functools
import threading
from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from engine.base.dtypes import Scalar
from engine.base.opcodes import Op
from engine.graph.flat import FlatGraph, Line
from engine.graph.node import Shape, placeholder
from engine.ir.target import Target
from engine.passes.extents.axes import Analysis, Extent, analyse, varies
from engine.passes.plans import Fixed

_MAX_FAMILIES = 256
_LONG = 200  # lines, from which a graph is slow to compile
_OWN_PLANS, _OWN_PLANS_IF_SHORT = 2, 8  # sizes, before any is bounded
# Volumes below which padding costs nothing. A GPU does so much while the host prepares its step.
_SMALL, _SMALL_FOR_A_MULTIPROCESSOR = 1 << 14, 5 << 16
# The volume that runs in the time of a compile: on a CPU, and for each of a GPU's multiprocessors.
# A size borrows a larger plan until it has wasted that much, unless a few runs would do so.
_PRICE, _FEW_RUNS = 1 << 29, 32
_HABIT, _SHARE = 16, 8  # so many runs of one size earn it a plan, if they are 1 in so many of all


class Member(NamedTuple):
    """A graph, as the sizes and numbers that set it apart in its family."""

    form: _Form
    extents: Shape
    bounds: Shape
    nearest: Shape  # the bounds that would suit it best
    numbers: dict[int, Scalar]  # by line, of those that vary

    def padded(self, flat: FlatGraph) -> FlatGraph:
        """It takes the inputs of the exact graph, and reads its scalars."""
        graph = self.form.graphs[self.bounds]
        scalars = {
            line: Fixed(self.extents[source.number])
            if isinstance(source, Extent)
            else flat.scalars.get(source) or Fixed(self.numbers[source])
            for line, source in graph.scalars.items()
        }
        return replace(graph, scalars=scalars)

    def lines(self) -> tuple[Line, ...]:
        """Those of the exact graph, which need not be kept."""
        shapes = self.form.analysis.at(self.extents)
        return tuple(
            line._replace(shape=shape, arg=line.arg._replace(size=self.numbers[n]))
            if line.op is Op.CHECK and n in self.numbers
            else line._replace(shape=shape)
            for n, (line, shape) in enumerate(zip(self.form.model.lines, shapes, strict=True))
        )

    def is_outgrown(self) -> bool:
        """Count a run. Returns whether these extents have earned a plan that suits them better."""
        return self.form.count(self)


class _Form:
    """What varies in a family, as far as its examples show, and its graphs at some bounds."""

    def __init__(self, model: FlatGraph, examples: Sequence[_Example], target: Target) -> None:
        self.model = model
        self._small = target.cores * _SMALL_FOR_A_MULTIPROCESSOR if target.simt else _SMALL
        self._price = _PRICE * (target.cores if target.simt else 1)
        self.analysis: Analysis = analyse(model.lines, [x.shapes for x in examples])
        self._volume = functools.lru_cache(_MAX_FAMILIES)(self.analysis.volume)
        self.fixed = {
            line: value
            for line, value in examples[0].numbers.items()
            if all(repr(x.numbers[line]) == repr(value) for x in examples)
        }
        self.graphs: dict[Shape, FlatGraph] = {}
        self.is_possible = True
        self.habits: set[Shape] = set()
        self._runs, self._waste = Counter[Shape](), Counter[Shape]()

    def extents(self, example: _Example) -> Shape | None:
        is_alike = all(repr(example.numbers[n]) == repr(value) for n, value in self.fixed.items())
        return self.analysis.extents(example.shapes) if is_alike else None

    def bounds(self, extents: Shape, nearest: Shape) -> Shape | None:
        """Those of the graph to run, which is then at hand. None if the exact one is better."""
        if extents in self.habits or not self.is_possible:
            return None
        volume = self._volume
        most = volume(nearest) + self._price // _FEW_RUNS
        ample = [x for x in self.graphs if all(map(int.__le__, extents, x)) and volume(x) <= most]
        if ample and self._waste[nearest] < self._price:
            return min(ample, key=volume)
        if not ample and all(_rung(extent) == extent for extent in extents):
            return None  # the program rounds its sizes itself
        if nearest not in self.graphs:
            from engine.passes.extents import bounding  # few programs need it

            try:
                self.graphs[nearest] = bounding.bounded(
                    self.model, self.analysis, nearest, self.fixed
                )
            except bounding.Unbounded:
                self.is_possible = False
                return None
        return nearest

    def nearest(self, extents: Shape) -> Shape:
        """Extents that are nearly equal, as a length and the next, step up together."""
        bounds = tuple(_rung(max(y for y in extents if y <= x + x // 8 + 1)) for x in extents)
        while self._volume(larger := tuple(_rung(x + 1) for x in bounds)) <= self._small:
            bounds = larger
        return bounds

    def count(self, member: Member) -> bool:
        _, extents, bounds, nearest, _ = member
        needed = _HABIT * (len(self.habits) + 1)  # so that sorted batches do not all compile
        if self._runs.total() >= _SHARE * needed:
            self._runs.clear()
        self._runs[extents] += 1
        if self._runs[extents] >= needed:
            self.habits.add(extents)
        self._waste[nearest] += self._volume(bounds) - self._volume(nearest)
        return extents in self.habits or (nearest != bounds and self._waste[nearest] >= self._price)


def _rung(extent: int) -> int:
    """The next of 2, 3, 4, 6, 8, 12, 16, ..."""
    power = 1 << max(extent - 1, 1).bit_length()
    return power * 3 // 4 if 2 < extent <= power * 3 // 4 else power


class _Example(NamedTuple):
    shapes: list[Shape]
    numbers: dict[int, Scalar]


class _Family:
    def __init__(self, flat: FlatGraph, target: Target) -> None:
        self._target = target
        blanks = [placeholder(x.shape, x.dtype, x.device) for x in flat.inputs]
        self.model = replace(flat, inputs=blanks)
        self.examples: list[_Example] = []
        self.form: _Form | None = None

    def is_for(self, flat: FlatGraph) -> bool:
        """Not if most floats differ: then it is another model, and not other data."""
        pairs = zip(flat.inputs, self.model.inputs, strict=True)
        differing = sum(a.shape != b.shape and a.dtype.is_floating_point for a, b in pairs)
        return differing <= max(4, len(flat.inputs) // 3)

    def member(self, example: _Example) -> tuple[_Form, Shape] | None:
        if self.form and (extents := self.form.extents(example)) is not None:
            return self.form, extents
        others = {tuple(x.shapes) for x in self.examples} - {tuple(example.shapes)}
        is_long = len(example.shapes) >= _LONG
        if not self.form and len(others) < (_OWN_PLANS if is_long else _OWN_PLANS_IF_SHORT):
            self.examples += [example] * all(x.shapes != example.shapes for x in self.examples)
            return None
        self.examples.append(example)
        self.form = _Form(self.model, self.examples, self._target)
        return self.member(example)


class _Families(threading.local):
    def __init__(self) -> None:
        self.by_skeleton: OrderedDict[object, _Family] = OrderedDict()  # latest use last


_own = _Families()


def member(flat: FlatGraph, written: Sequence[int], target: Target) -> Member | None:
    """None if the graph is to have its own plan. The `written` outputs overwrite inputs."""
    shapes = [line.shape for line in flat.lines]
    if any(0 in shape for shape in set(shapes)):
        return None
    checks = {n: line.arg.size for n, line in enumerate(flat.lines) if line.op is Op.CHECK}
    example, known = _Example(shapes, flat.literals | checks), _own.by_skeleton
    family = known.pop(key := _skeleton(flat), None)
    family = known[key] = family if family and family.is_for(flat) else _Family(flat, target)
    if len(known) > _MAX_FAMILIES:
        known.popitem(last=False)
    if not (found := family.member(example)):
        return None
    form, extents = found
    kinds = (form.analysis.kinds[flat.outputs[n]] for n in written)
    if any(varies(*form.analysis.shapes[kind]) for kind in kinds):
        return None
    numbers = {n: value for n, value in example.numbers.items() if n not in form.fixed}
    bounds = form.bounds(extents, nearest := form.nearest(extents))
    return Member(form, extents, bounds, nearest, numbers) if bounds else None


def _skeleton(flat: FlatGraph) -> object:
    lines = (
        (op, sources, arg.wrap if op is Op.CHECK else arg, len(shape), dtype)
        for op, sources, arg, shape, dtype in flat.lines
    )
    return flat.outputs, flat.inputs[0].device if flat.inputs else None, *lines


def forget() -> None:
    _own.by_skeleton.clear()

"""Which few places of a nest one GPU thread takes together.

At each of them some of the formula's tests are constant, or some of its loads are the same.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from engine.base.expr import Atom, Expr
from engine.ir.launch import block_size
from engine.ir.target import Target
from engine.kernels.loops.nest import Axis, Nest, size_of
from engine.kernels.loops.schedule import weight
from engine.kernels.loops.terms import index_test

_MOST_PLACES, _MOST_WEIGHT = 4, 200  # the formula is written out for each place
_LEAST_RUN = 16  # elements of an innermost part, so that a warp takes whole sectors of memory
_BUSY = 32  # elements for each thread of one block on each core, that keep a card busy


class Cut(NamedTuple):
    """An axis in a few parts, which follow each other or take turns."""

    atom: Atom
    parts: int
    is_woven: bool = False


class Unrolling:
    def __init__(self, axes: Sequence[Axis], cuts: Sequence[Cut]) -> None:
        counts = {cut.atom: cut.parts for cut in cuts}
        self.axes = [axis._replace(size=axis.size // counts.get(axis.atom, 1)) for axis in axes]
        self.count, self._cuts = math.prod(counts.values()), cuts

    def places(self, first: dict[Atom, Expr]) -> Iterator[dict[Atom, Expr]]:
        """From the bindings of the shortened `axes`."""
        lengths = {axis.atom: axis.size for axis in self.axes}
        for numbers in itertools.product(*(range(cut.parts) for cut in self._cuts)):
            yield first | {
                atom: first[atom] * parts + n if is_woven else first[atom] + n * lengths[atom]
                for (atom, parts, is_woven), n in zip(self._cuts, numbers, strict=True)
            }


def for_map(nest: Nest, target: Target) -> Unrolling:
    cuts = itertools.chain(_woven(nest, nest.axes), _joined(nest), _sharing(nest, target))
    return Unrolling(nest.axes, _affordable(nest, cuts))


def for_reduction(nest: Nest) -> Unrolling:
    return Unrolling(nest.reduced, _affordable(nest, _woven(nest, nest.reduced)))


def _affordable(nest: Nest, cuts: Iterator[Cut]) -> list[Cut]:
    taken: dict[Atom, Cut] = {}
    for cut in cuts if weight(nest) <= _MOST_WEIGHT else ():
        if cut.parts * math.prod(x.parts for x in taken.values()) <= _MOST_PLACES:
            taken.setdefault(cut.atom, cut)
    return list(taken.values())


def _woven(nest: Nest, axes: Sequence[Axis]) -> Iterator[Cut]:
    """The phases of a stride's gradient."""
    atoms = {atom for term in nest.terms() for x in term.expressions for atom in x.terms}
    for axis in (x for x in axes if x is not nest.axes[-1]):
        own = [x for x in atoms if x.kind != "variable" and x.operand.terms == {axis.atom: 1}]
        if own and not axis.size % 2 and all(atom.bound == 2 for atom in own):
            yield Cut(axis.atom, 2, is_woven=True)


def _joined(nest: Nest) -> Iterator[Cut]:
    """The parts of a concatenation."""
    tests = [test for term in nest.terms() if (test := index_test(term))]
    for axis in reversed(nest.axes):
        own = [(x.constant, bound) for x, bound in tests if x.terms == {axis.atom: 1}]
        length = math.gcd(axis.size, *itertools.chain(*own))
        if length < axis.size and (axis is not nest.axes[-1] or not length % _LEAST_RUN):
            yield Cut(axis.atom, axis.size // length)


def _sharing(nest: Nest, target: Target) -> Iterator[Cut]:
    """Rows that share more bytes than they have of their own, as a norm's do."""
    loads = {x for x in nest.loads() if nest.axes and nest.axes[-1].atom in x.offset.variables}
    most = size_of(nest.axes) // (target.cores * block_size(target) * _BUSY)
    for axis in nest.axes[:-1]:
        shared = sum(x.node.dtype.itemsize for x in loads if axis.atom not in x.offset.variables)
        if 2 * shared > sum(x.node.dtype.itemsize for x in loads):
            yield from (Cut(axis.atom, n) for n in (4, 2) if n <= most and not axis.size % n)

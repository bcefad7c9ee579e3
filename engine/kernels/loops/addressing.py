"""Index expressions as values of a kernel, and the loads and stores at them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from engine.base import expr
from engine.base.dtypes import int64, uint64
from engine.base.expr import Atom, Expr
from engine.base.opcodes import Op
from engine.ir.builder import Builder
from engine.ir.program import Array, Value
from engine.kernels.loops.terms import Computed, Term

_LANE = "lane"


class Runtime(NamedTuple):
    """The name of a variable whose value the kernel has computed."""

    number: int
    value: Value

    def __str__(self) -> str:
        return f"v{self.number}"


_runtime_numbers = itertools.count(10**12)  # of equal length, so that they sort as they were made


def known(value: Value, size: int) -> Expr:
    """An expression for a value in [0, size)."""
    return expr.variable(Runtime(next(_runtime_numbers), value), size)


def lane(lanes: int) -> Expr:
    """The position in a vector."""
    return expr.variable(_LANE, lanes)


def checked(k: Builder, index: Value, size: int | Value, wrap: bool, faults: Array) -> Value:
    """An int64 index in [0, size). One out of range becomes 0 and goes into the fault record."""
    wrapped = k.where(index < 0, k.apply(Op.ADD, index, size), index) if wrap else index
    inside = k.below(wrapped, size)
    with k.when(~k.fold(Op.AND, inside)):
        k.store(faults, 0, size)
        k.store(faults, 1, k.fold(Op.MAX, k.where(inside, int64.lowest, index)))
    return k.where(inside, wrapped, 0)


class Addressing:
    """For one place in a kernel: it reuses the values that it made, so they must stay visible."""

    def __init__(
        self, k: Builder, lanes: int, value_of: Callable[[Term], Value] | None = None
    ) -> None:
        self._k, self.lanes, self._value_of = k, lanes, value_of
        self._values: dict[Atom, Value] = {}

    def index(self, expression: Expr) -> Value:
        """Scalar parts are summed first, so that only the last additions are on vectors."""
        parts = [self._atom(atom) * factor for atom, factor in expression.terms.items()]
        if not parts:
            return self._k.const(expression.constant, self._k.index)
        first, *rest = sorted(parts, key=lambda part: part.lanes)
        return sum(rest, first) + expression.constant

    def _atom(self, atom: Atom) -> Value:
        if atom not in self._values:
            self._values[atom] = self._compute_atom(atom)
        return self._values[atom]

    def _compute_atom(self, atom: Atom) -> Value:
        k, name = self._k, atom.operand
        if atom.kind != "variable":
            shift = max(-(name.low // atom.bound), 0)  # so that nothing negative is divided
            value = self.index(name + shift * atom.bound)
            return value // atom.bound - shift if atom.kind == "//" else value % atom.bound
        if isinstance(name, Runtime):
            return name.value.cast(k.index)
        if isinstance(name, Computed):  # under padding it may be anything, and is then unused
            assert self._value_of
            return k.minimum(self._value_of(name.term).cast(uint64), atom.bound - 1).cast(k.index)
        assert name == _LANE, f"the index {atom} is unbound"
        return k.const(tuple(range(atom.bound)), k.index)

    def _varies(self, atom: Atom) -> bool:
        return any(self._atom(variable).lanes > 1 for variable in atom.variables)

    def _split_lane(self, offset: Expr) -> tuple[Expr, int]:
        """The first lane's offset, and the step to the next."""
        step = sum(f for atom, f in offset.terms.items() if atom.operand is _LANE)
        return offset - lane(self.lanes) * step, step

    def is_consecutive(self, offset: Expr) -> bool:
        start, step = self._split_lane(offset)
        return step == 1 and not any(map(self._varies, start.terms))

    def store(self, array: Array, offset: Expr, value: Value) -> None:
        k, (start, _) = self._k, self._split_lane(offset)
        value = k.fit(value, array.dtype, self.lanes)
        if self.lanes == 1 or self.is_consecutive(offset):
            k.store(array, self.index(start), value, start.alignment)
        else:
            offsets = k.fit(self.index(offset), k.index, self.lanes)
            for n in range(self.lanes):
                k.store(array, offsets[n], value[n])

    def load(self, array: Array, size: int, offset: Expr, unsure: Sequence[Expr] = ()) -> Value:
        """Out of range, it gives any value but reads nothing outside the `size` elements.

        `unsure` has the parts of the index that may be out of range.
        """
        k = self._k
        safe = offset.low >= 0 and offset.high < size
        start, step = self._split_lane(offset)
        span = abs(step) * (self.lanes - 1) + 1

        def one_by_one() -> Value:
            offsets = self.index(offset)
            if not safe:
                offsets = k.where(k.below(offsets, size), offsets, 0)
            return k.pack([k.load(array, offsets[n]) for n in range(offsets.lanes)])

        if span > size or any(self._varies(atom) for atom in start.terms):
            return one_by_one()

        lowest = start + min(step, 0) * (self.lanes - 1)
        picks = [n * step - min(step, 0) * (self.lanes - 1) for n in range(self.lanes)]

        def together(at: Value) -> Value:
            if not step:
                return k.load(array, at)
            if abs(step) <= k.target.gather_gap:
                return k.select([k.load(array, at, span, lowest.alignment)], picks)
            return k.pack([k.load(array, at + pick) for pick in picks])

        at = self.index(lowest)
        if safe:
            return together(at)
        fits = k.below(at, size - span + 1)
        whole = step == 1 and not lowest.alignment % span and not size % span
        if whole or not step or not any(self._varies(x) for part in unsure for x in part.terms):
            return together(k.where(fits, at, 0))  # all lanes are in range, or none
        result = k.variable(k.const(0, array.dtype, self.lanes))
        self.index(offset)  # its atoms are computed here, where later code can see them
        with k.when(fits):
            result.set(together(at))
        with k.otherwise():
            result.set(one_by_one())
        return result.get()

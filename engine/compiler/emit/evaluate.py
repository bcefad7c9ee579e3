"""Evaluating formulas in a kernel, for one element or for a vector of neighbours."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from engine import expr
from engine.compiler.formula import Computed, Load, Term
from engine.compiler.nest import Member, Nest
from engine.dtypes import int64, uint64
from engine.expr import Atom, Expr
from engine.graph.node import Node
from engine.ir.builder import Builder
from engine.ir.program import Array, Value
from engine.opcodes import Op

_LANE = "lane"
_MAX_GAP = 4  # on a CPU, elements this close are loaded as one long vector and picked from it


class Buffers:
    """The kernel's buffers, in the order of first use. None stands for the fault record."""

    def __init__(self, k: Builder, aliases: Mapping[Node, Node]) -> None:
        self._k, self._aliases = k, aliases
        self.arrays: dict[Node | None, Array] = {}

    def __getitem__(self, node: Node | None) -> Array:
        if node is not None:
            node = self._aliases.get(node, node)
        if node not in self.arrays:
            self.arrays[node] = self._k.buffer(int64 if node is None else node.dtype)
        return self.arrays[node]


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


class Evaluator:
    """Values at one place in a kernel. What does not vary between lanes stays a scalar."""

    def __init__(
        self,
        k: Builder,
        buffers: Buffers,
        nest: Nest,
        bindings: Mapping[Atom, Expr],
        lanes: int,
        at_hand: Mapping[Node, Value] | None = None,
    ) -> None:
        """`bindings` gives the nest's variables; `at_hand`, nodes whose elements are computed."""
        self._k, self._buffers, self._bindings, self.lanes = k, buffers, bindings, lanes
        self._at_hand = at_hand or {}
        self._members = {m.node: m for m in nest.members if m.node is not nest.head}
        self._values: dict[Term | Atom, Value] = {}

    def vector(self, term: Term) -> Value:
        return self._k.fit(self.value(term), term.dtype, self.lanes)

    def store_all(self, members: Iterable[Member]) -> None:
        """All are computed before any is stored, as a store may overwrite what another reads."""
        values = [(member, self.of(member)) for member in members]
        for member, value in values:
            if member.stored:
                self.store(member.node, member.offset, value)

    def of(self, member: Member) -> Value:
        if member.node in self._at_hand:
            return self._at_hand[member.node]
        return self.value(member.term)

    def store(self, node: Node, offset: Expr, value: Value) -> None:
        k, array, offset = self._k, self._buffers[node], offset.substitute(self._bindings)
        start, step = self._split_lane(offset)
        value = k.fit(value, node.dtype, self.lanes)
        if self.lanes == 1 or (step == 1 and not any(map(self._varies, start.terms))):
            k.store(array, self._index(start), value, start.alignment)
        else:
            offsets = self._index(offset)
            for n in range(self.lanes):
                k.store(array, offsets[n], value[n])

    def value(self, root: Term) -> Value:
        pending = [root]
        while pending:
            term = pending[-1]
            missing = [x for x in self._needs(term) if x not in self._values]
            if missing:
                pending += reversed(missing)
            elif pending.pop() not in self._values:
                self._values[term] = self._compute(term)
        return self._values[root]

    def _needs(self, term: Term) -> tuple[Term, ...]:
        if term.op is Op.LOAD and term.arg.node in self._at_hand:
            return ()
        if term.op is Op.LOAD and (member := self._members.get(term.arg.node)):
            return (member.term,)
        return term.sources

    def _compute(self, term: Term) -> Value:
        k, args = self._k, [self._values[source] for source in self._needs(term)]
        match term.op:
            case Op.CONST:
                return k.const(term.arg, term.dtype)
            case Op.LOAD if term.arg.node in self._at_hand:
                return self._at_hand[term.arg.node]
            case Op.LOAD:
                return args[0] if term.arg.node in self._members else self.load(term.arg)
            case Op.INDEX:
                value, size = self._index(term.arg[0].substitute(self._bindings)), term.arg[1]
                return value.cast(term.dtype) if size is None else k.below(value, size)
            case Op.CAST:
                return args[0].cast(term.dtype)
            case Op.BITCAST:
                return args[0].bitcast(term.dtype)
            case Op.WHERE:
                return k.where(*args)
            case Op.CHECK:
                return self._check(args[0], *term.arg)
        return k.apply(term.op, *args)

    def _check(self, index: Value, size: int, wrap: bool) -> Value:
        k = self._k
        wrapped = k.where(index < 0, k.apply(Op.ADD, index, size), index) if wrap else index
        inside = k.below(wrapped, size)
        with k.when(~k.fold(Op.AND, inside)):
            k.store(self._buffers[None], 0, size)
            k.store(self._buffers[None], 1, k.fold(Op.MAX, k.where(inside, int64.lowest, index)))
        return k.where(inside, wrapped, 0)

    # Indices

    def _index(self, expression: Expr) -> Value:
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
            value = self._index(name + shift * atom.bound)
            return value // atom.bound - shift if atom.kind == "//" else value % atom.bound
        if isinstance(name, Runtime):
            return name.value.cast(k.index)
        if isinstance(name, Computed):  # under padding it may be anything, and is then unused
            return k.minimum(self.value(name.term).cast(uint64), atom.bound - 1).cast(k.index)
        assert name == _LANE, f"the index {atom} is unbound"
        return k.const(tuple(range(atom.bound)), k.index)

    def _varies(self, atom: Atom) -> bool:
        return any(self._atom(variable).lanes > 1 for variable in atom.variables)

    def _split_lane(self, offset: Expr) -> tuple[Expr, int]:
        """The first lane's offset, and the step to the next."""
        step = sum(f for atom, f in offset.terms.items() if atom.operand is _LANE)
        return offset - lane(self.lanes) * step, step

    # Loads

    def load(self, load: Load) -> Value:
        """Out of range, it gives any value but reads nothing outside the buffer."""
        k, array, size = self._k, self._buffers[load.node], load.node.numel
        offset = load.offset.substitute(self._bindings)
        safe = offset.low >= 0 and offset.high < size
        start, step = self._split_lane(offset)
        span = abs(step) * (self.lanes - 1) + 1

        def one_by_one() -> Value:
            offsets = self._index(offset)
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
            if abs(step) <= (1 if k.target.is_gpu else _MAX_GAP):
                return k.select([k.load(array, at, span, lowest.alignment)], picks)
            return k.pack([k.load(array, at + pick) for pick in picks])

        at = self._index(lowest)
        if safe:
            return together(at)
        fits = k.below(at, size - span + 1)
        unsure = (atom for part in load.unsure for atom in part.substitute(self._bindings).terms)
        if not step or not any(self._varies(atom) for atom in unsure):
            return together(k.where(fits, at, 0))  # all lanes are in range, or none
        result = k.variable(k.const(0, array.dtype, self.lanes))
        self._index(offset)  # its atoms are computed here, where later code can see them
        with k.when(fits):
            result.set(together(at))
        with k.otherwise():
            result.set(one_by_one())
        return result.get()

"""Evaluating formulas in a kernel, for one element or for a vector of neighbours."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping

from engine.base.dtypes import int64
from engine.base.expr import Atom, Expr
from engine.base.opcodes import APPROXIMATE, Op
from engine.graph.node import Node
from engine.ir.builder import Builder
from engine.ir.functions import approximate, float8
from engine.ir.program import Array, Value
from engine.kernels.loops.addressing import Addressing, checked
from engine.kernels.loops.nest import Member, Nest
from engine.kernels.loops.terms import Load, Term, TermKind, index_test

_MAX_PARAMETERS = 24  # beside 64 buffers, in the 1,024 bytes that every OpenCL device takes


class Buffers:
    """The kernel's buffers, in the order of first use. None stands for the fault record."""

    def __init__(self, k: Builder, aliases: Mapping[Node, Node]) -> None:
        self._k, self._aliases = k, aliases
        self.scalars: Node | None = None
        self._arrays: dict[Node | None, Array] = {}
        self.nodes: list[Node | None] = []

    def resolve(self, node: Node | None) -> Node | None:
        return None if node is None else self._aliases.get(node, node)

    def divert(self, node: Node, shared: Array) -> None:
        """From now on the node lies there."""
        self._arrays[self.resolve(node)] = shared

    def __getitem__(self, node: Node | None) -> Array:
        node = self.resolve(node)
        if node not in self._arrays:
            self._arrays[node] = self._k.buffer(int64 if node is None else node.dtype)
            self.nodes.append(node)
        return self._arrays[node]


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
        active: Value | None = None,
    ) -> None:
        """`bindings` gives the nest's variables; `at_hand`, nodes whose elements are computed.

        Where `active` is false the values mean nothing, so no index among them is a fault.
        """
        self._k, self._buffers, self._bindings, self.lanes = k, buffers, bindings, lanes
        self._at_hand, self._active = {} if at_hand is None else at_hand, active
        self._members = {m.node: m for m in nest.members if m.node is not nest.head}
        self._values: dict[Term, Value] = {}
        self._addressing = Addressing(k, lanes, self.value)

    def provide(self, values: Mapping[Term, Value]) -> None:
        """Terms that the caller has computed in a better way."""
        self._values.update(values)

    def assuming(self, node: Node, value: Value) -> Evaluator:
        """The same place, with a value for a node that is not yet computed."""
        other = copy.copy(self)
        other._at_hand, other._values = {**self._at_hand, node: value}, dict(self._values)
        return other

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
        self._addressing.store(self._buffers[node], offset.substitute(self._bindings), value)

    def is_below(self, index: Expr, bound: int) -> bool:
        """Whether it is certain to be."""
        return index.substitute(self._bindings).high < bound

    def prefetch(self, load: Load) -> None:
        offset = self._addressing.index(load.offset.substitute(self._bindings))
        self._k.prefetch(self._buffers[load.node], offset)

    def remember(self, term: Term, array: Array, offset: Expr) -> None:
        self._addressing.store(array, offset.substitute(self._bindings), self.value(term))

    def recall(self, term: Term, array: Array, size: int, offset: Expr) -> None:
        """Take the term's value from where it was remembered."""
        self._values[term] = self._addressing.load(array, size, offset.substitute(self._bindings))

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
        if term.op is TermKind.LOAD and term.arg.node in self._at_hand:
            return ()
        if term.op is TermKind.LOAD and (member := self._members.get(term.arg.node)):
            return (member.term,)
        return term.sources

    def _compute(self, term: Term) -> Value:
        k, args = self._k, [self._values[source] for source in self._needs(term)]
        match term.op:
            case Op.CONST:
                return k.const(term.arg, term.dtype)
            case TermKind.LOAD if term.arg.node in self._at_hand:
                return self._at_hand[term.arg.node]
            case TermKind.LOAD:
                return args[0] if term.arg.node in self._members else self._load(term.arg)
            case TermKind.INDEX:
                place, size = term.arg[0].substitute(self._bindings), term.arg[1]
                if size is not None and place.low >= 0 and place.high < size:
                    return k.const(True, term.dtype)
                if size is not None and (place.high < 0 or place.low >= size):
                    return k.const(False, term.dtype)
                value = self._addressing.index(place)
                return value.cast(term.dtype) if size is None else k.below(value, size)
            case Op.LT if test := index_test(term):
                place, bound = test[0].substitute(self._bindings), test[1]
                if place.high < bound or place.low >= bound:
                    return k.const(place.high < bound, term.dtype)
            case Op.EQ if args[1].lanes == 1 and self._counts_lanes(term.sources[0]):
                # As with a one-hot label: one subtraction, and then each lane meets a constant.
                steps = k.const(tuple(range(self.lanes)), args[0].dtype)
                return steps.eq(k.apply(Op.SUB, args[1], args[0][0]))
            case Op.CAST:
                return args[0].cast(term.dtype)
            case Op.BITCAST:
                return args[0].bitcast(term.dtype)
            case Op.ENCODE:
                return float8.encode(args[0], term.arg)
            case Op.DECODE:
                return float8.decode(args[0], term.arg)
            case Op.WHERE if (narrow := self._chosen_narrow(term)) is not None:
                return narrow
            case Op.WHERE:
                return k.where(*args)
            case Op.CHECK:
                index = args[0] if self._active is None else k.where(self._active, args[0], 0)
                limit = args[1] if term.arg.size is None else term.arg.size
                return checked(k, index, limit, term.arg.wrap, self._buffers[None])
        assert isinstance(term.op, Op)
        return (approximate.apply if term.arg == APPROXIMATE else k.apply)(term.op, *args)

    def _chosen_narrow(self, term: Term) -> Value | None:
        """A whole vector or zeros: a choice before the widening takes half the instructions."""
        test, then, otherwise = term.sources
        is_widened = then.op is Op.CAST and then.sources[0].dtype.is_half
        is_zero = otherwise.op is Op.CONST and repr(otherwise.arg) == "0.0"
        if not (is_widened and is_zero and self._values[test].lanes == 1):
            return None
        narrow = self._values[then.sources[0]]
        return self._k.where(self._values[test], narrow, 0).cast(term.dtype)

    def _counts_lanes(self, term: Term) -> bool:
        """Whether it is an index that rises by one from lane to lane."""
        if self.lanes == 1 or term.op is not TermKind.INDEX or term.arg[1] is not None:
            return False
        return self._addressing.is_consecutive(term.arg[0].substitute(self._bindings))

    def _load(self, load: Load) -> Value:
        k = self._k
        if (
            load.node is self._buffers.scalars
            and not load.offset.terms
            and len(k.kernel.constants) < _MAX_PARAMETERS
        ):
            # Its slot is no part of the code, or each layer's random key would need a compile.
            return k.load(self._buffers[load.node], k.parameter(load.offset.constant))
        offset, *unsure = (x.substitute(self._bindings) for x in (load.offset, *load.unsure))
        return self._addressing.load(self._buffers[load.node], load.node.numel, offset, unsure)

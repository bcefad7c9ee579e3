"""A loop nest: the stored nodes that one kernel computes over one space of indices."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Literal, NamedTuple

from engine.base import expr
from engine.base.expr import Atom, Expr
from engine.base.opcodes import Op
from engine.graph.node import Node
from engine.kernels.gemm.template import Staged, Template
from engine.kernels.loops.terms import Load, Term, TermKind, load_term, loads, reachable

# A full member has an element at each index, a reduced one combines its term over the reduced
# axes, and a kept one is computed from reduced ones. A crossing one combines its term over a part
# of the kept axes, and has an element for each part and each reduced index. A turned one is a
# full one that is stored transposed.
Role = Literal["full", "reduced", "kept", "crossing", "turned"]


def operands_of(node: Node) -> Sequence[Node]:
    """The sources that its kernel takes as whole buffers, rather than through formulas."""
    if node.op is Op.KERNEL:
        return node.sources[: node.arg.operands]
    if node.op is Op.SCATTER:
        return node.sources[:1]
    return node.sources if node.op in (Op.TEMPLATE, Op.MERGE) else ()


class Axis(NamedTuple):
    variable: Expr
    size: int
    reduced: bool = False
    merged: tuple[Atom, ...] = ()  # outer variables that stay 0 while this one runs on through them

    @property
    def atom(self) -> Atom:
        (atom,) = self.variable.variables
        return atom


@dataclass(frozen=True)
class Member:
    node: Node
    role: Role
    term: Term
    offset: Expr
    stage: int = 0  # the pass over the reduced axes in which, or after which, it is computed
    stored: bool = True  # False if nothing outside the nest reads it

    @cached_property
    def loads(self) -> list[Load]:
        return loads([self.term])

    @property
    def combine(self) -> Op:
        combine: Op = self.node.arg.combine
        return combine


@dataclass(eq=False)
class Nest:
    """Axes are in memory order. With a head, they are its own, and its kernel runs the members."""

    axes: list[Axis]
    members: list[Member] = field(default_factory=list)
    head: Node | None = None
    results: dict[int, Node] = field(default_factory=dict)  # of a routine, by position
    parts: int = 1  # into which the reduced axes are cut; `part_variable` numbers them
    # For a `Staged` template: a nest that each block runs for its left operand, and its own cores.
    lead: Nest | None = None
    cores: int = 0

    @property
    def template(self) -> Template | None:
        """The head's, if that is a product."""
        return self.head.arg.template if self.head and self.head.op is Op.TEMPLATE else None

    @property
    def is_staged(self) -> bool:
        return isinstance(self.template, Staged)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def kept(self) -> list[Axis]:
        return [axis for axis in self.axes if not axis.reduced]

    @property
    def reduced(self) -> list[Axis]:
        return [axis for axis in self.axes if axis.reduced]

    @property
    def crossing(self) -> list[Member]:
        return [member for member in self.members if member.role == "crossing"]

    @property
    def turned(self) -> list[Member]:
        return [member for member in self.members if member.role == "turned"]

    @property
    def last_stage(self) -> int:
        return max((member.stage for member in self.members), default=0)

    def terms(self) -> list[Term]:
        return reachable(member.term for member in self.members)

    def loads(self) -> list[Load]:
        """Of nodes that other kernels compute."""
        own = {self.head, *(member.node for member in self.members)}
        return [x for member in self.members for x in member.loads if x.node not in own]

    def plain_loads(self) -> list[Term]:
        """Those of each step that need nothing computed, and so can all start at once."""
        own = {member.node for member in self.members}
        terms = reachable(member.term for member in self.members if member.role != "kept")
        return [x for x in terms if x.op is TermKind.LOAD and not (x.sources or x.arg.node in own)]

    def reads(self) -> list[Node]:
        whole = operands_of(self.head) if self.head else ()
        whole = [*self.lead.reads(), *whole[1:]] if self.lead else whole
        return list(dict.fromkeys([*whole, *(load.node for load in self.loads())]))

    def expressions(self) -> set[Expr]:
        """All the places that it reads, writes or tests."""
        offsets = {member.offset for member in self.members}
        return offsets.union(*(term.expressions for term in self.terms()))

    def collapse(self, axes: Sequence[Axis]) -> list[Axis]:
        """Neighbouring axes as one, wherever every access runs on from one into the next."""
        expressions, runs = self.expressions(), list[Axis]()
        for axis in reversed(axes):
            if runs and all(_continues(x, axis, runs[0]) for x in expressions):
                size, merged = runs[0].size * axis.size, (*runs[0].merged, axis.atom)
                runs[0] = runs[0]._replace(size=size, merged=merged)
            else:
                runs.insert(0, axis)
        return runs

    def inner_size(self) -> int:
        """The length of the innermost run of axes along which every access is regular."""
        return self.collapse(self.axes)[-1].size if self.axes else 1


def _continues(expression: Expr, outer: Axis, inner: Axis) -> bool:
    nested = (atom for atom in expression.terms if atom.kind != "variable")
    if outer.reduced != inner.reduced or any(
        {outer.atom, inner.atom} & a.variables for a in nested
    ):
        return False
    return expression.terms.get(outer.atom, 0) == expression.terms.get(inner.atom, 0) * inner.size


@lru_cache(1024)
def _axis(number: int, size: int) -> Axis:
    return Axis(expr.variable(f"i{number}", size), size)


def axes_of(shape: Sequence[int]) -> list[Axis]:
    return [_axis(number, size) for number, size in enumerate(shape)]


def size_of(axes: Sequence[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def position(axes: Sequence[Axis]) -> Expr:
    return _position(tuple(axes))


@lru_cache(1024)
def _position(axes: tuple[Axis, ...]) -> Expr:
    return expr.ravel([axis.variable for axis in axes], [axis.size for axis in axes])


def bind(axes: Sequence[Axis], at: Expr) -> dict[Atom, Expr]:
    """The axes' variables at a row-major position."""
    parts = expr.unravel(at, [axis.size for axis in axes])
    zeros = {atom: expr.constant(0) for axis in axes for atom in axis.merged}
    return zeros | {axis.atom: part for axis, part in zip(axes, parts, strict=True)}


def part_variable(parts: int) -> Expr:
    return expr.variable("part", parts)


def in_parts(member: Member, parts: int) -> Member:
    """The member that leaves a reduction's total for each part, in a node of its own."""
    node = member.node
    partial = Node(Op.REDUCE, (), node.arg, (parts, node.numel), node.dtype, "", node.origin)
    offset = part_variable(parts) * node.numel + member.offset
    return replace(member, node=partial, offset=offset, stored=True)


def combining(nest: Nest, partials: Mapping[Node, Node]) -> Nest:
    """The nest that finishes another's reductions from their parts, and what follows from them."""
    parts = next(iter(partials.values())).shape[0]
    outer = Axis(expr.variable(f"p{len(nest.axes)}x{parts}", parts), parts, reduced=True)
    axes = [outer, *nest.kept]
    members = [
        replace(m, term=load_term(partials[m.node], position(axes))) if m.node in partials else m
        for m in nest.members
        if m.role != "full"
    ]
    return Nest(axes, members)


def split(nest: Nest, parts: int) -> tuple[Nest, Nest]:
    """A nest that reduces each part, and one that combines the parts and finishes the rest."""
    cut = {m.node: in_parts(m, parts) for m in nest.members if m.role == "reduced"}
    first = [cut.get(member.node, member) for member in nest.members if member.role != "kept"]
    second = combining(nest, {node: member.node for node, member in cut.items()})
    return Nest(nest.axes, first, parts=parts), second

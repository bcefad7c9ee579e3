"""Terms: one element of a node, as scalar operations on loads from the stored nodes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any, NamedTuple

from engine.base.dtypes import DType
from engine.base.expr import Expr
from engine.base.opcodes import Op
from engine.graph.node import Node

Index = tuple[Expr, ...]


class TermKind(StrEnum):
    """What a term can be, besides a constant or an elementwise operation."""

    LOAD = auto()  # arg: a `Load`
    # Its arg is (expression, None) for that value, or (expression, size) for a test of its range.
    INDEX = auto()
    BUNDLE = auto()  # several terms as one, so that the loads of all are found; it has no value


@dataclass(frozen=True, eq=False)
class Term:
    op: Op | TermKind
    dtype: DType
    sources: tuple[Term, ...]  # for a LOAD or an INDEX, the terms that stand in its expressions
    arg: Any

    @property
    def expressions(self) -> tuple[Expr, ...]:
        if self.op is TermKind.LOAD:
            return (self.arg.offset, *self.arg.unsure)
        return self.arg[:1] if self.op is TermKind.INDEX else ()


class Load(NamedTuple):
    node: Node
    offset: Expr
    unsure: tuple[Expr, ...]  # parts of the index that may be out of range; then it is unused


class Computed(NamedTuple):
    """The name of a variable whose value is a term's: an index read from memory."""

    number: int
    term: Term

    def __str__(self) -> str:
        return f"t{self.number}"


def reachable(roots: Iterable[Term]) -> list[Term]:
    seen = dict.fromkeys(roots)
    pending = list(seen)
    while pending:
        for source in pending.pop().sources:
            if source not in seen:
                seen[source] = None
                pending.append(source)
    return list(seen)


def loads(roots: Iterable[Term]) -> list[Load]:
    return [term.arg for term in reachable(roots) if term.op is TermKind.LOAD]


def index_test(term: Term) -> tuple[Expr, int] | None:
    """The index and the bound, if the term asks whether an index is below a constant."""
    if term.op is Op.LT and (index := term.sources[0]).op is TermKind.INDEX:
        bound = term.sources[1]
        return (
            (index.arg[0], bound.arg) if bound.op is Op.CONST and index.dtype.is_integer else None
        )
    return term.arg if term.op is TermKind.INDEX and term.arg[1] is not None else None


def computed_in(expression: Expr) -> tuple[Term, ...]:
    names = (variable.operand for variable in expression.variables)
    found = sorted((name for name in names if isinstance(name, Computed)), key=str)
    return tuple(name.term for name in found)


def load_term(node: Node, offset: Expr, unsure: tuple[Expr, ...] = ()) -> Term:
    return Term(TermKind.LOAD, node.dtype, computed_in(offset), Load(node, offset, unsure))

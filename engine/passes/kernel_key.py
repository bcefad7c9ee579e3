"""Telling that two nests are the same kernel on other buffers, so that a layer is emitted once."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from engine.base.opcodes import Op
from engine.graph.node import Node
from engine.kernels.loops.nest import Nest
from engine.kernels.loops.terms import TermKind


def kernel_key(nests: Sequence[Nest], aliases: Mapping[Node, Node]) -> tuple[object, list[Node]]:
    """A key that holds all that emitting reads, and the nodes that the key numbers."""
    numbers: dict[Node, int] = {}

    def number(node: Node) -> int:
        return numbers.setdefault(node, len(numbers))

    keys = [_key(nest, number) for nest in nests]
    places = [number(aliases.get(node, node)) for node in list(numbers)]
    return (*keys, *places, *((node.shape, node.dtype) for node in numbers)), list(numbers)


def _key(nest: Nest, number: Callable[[Node], int]) -> object:
    terms = {term: position for position, term in enumerate(nest.terms())}
    formulas = [
        (
            term.op,
            term.dtype,
            tuple(terms[source] for source in term.sources),
            (number(term.arg.node), *term.expressions)
            if term.op is TermKind.LOAD
            else repr(term.arg),
        )
        for term in terms
    ]
    members = [
        (number(m.node), m.role, terms[m.term], m.offset, m.stage, m.stored)
        + ((m.combine,) if m.role in ("reduced", "crossing") else ())
        for m in nest.members
    ]
    head: object = None
    if nest.head:
        around = (nest.head, *nest.head.sources, *nest.results.values())
        head = nest.head.op, _what(nest.head), tuple(nest.results), tuple(map(number, around))
    lead = _key(nest.lead, number) if nest.lead else None
    return head, lead, nest.cores, nest.parts, tuple(nest.axes), tuple(formulas), tuple(members)


def _what(head: Node) -> object:
    """A plan takes one template for each signature, and a routine follows from its launcher."""
    if head.op is Op.TEMPLATE:
        return head.arg.product.signature, head.arg.product.columns, head.arg.product.batch
    return (head.arg.operands, head.arg.facts) if head.op is Op.KERNEL else head.arg

"""The key by which a loop finds the plan of a graph that it has seen, and of its gradient."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from engine.base.dtypes import Scalar
from engine.base.opcodes import IDENTITIES, MOVEMENT, Op
from engine.graph.node import Node, needs
from engine.graph.placing import placement_of

_FACTS = attrgetter("op", "arg", "shape", "dtype", "requires_grad", "origin")
_IRREGULAR = frozenset({Op.CONST, Op.SCALAR, Op.SLICE, Op.BUNDLE, Op.TRANSFER, *IDENTITIES})


class KeyedGraph(NamedTuple):
    """Graphs with equal keys differ only in their buffers and their numbers."""

    nodes: list[Node]
    held: list[int]  # the places of those that are uncomputed, and the value of a live tensor
    numbers: dict[int, Scalar]  # by place: constants, scalars and the starts of slices
    key: tuple[Any, ...]


def is_held(node: Node) -> bool:
    """Whether a live tensor points at the node, so that it may be read again."""
    holder = node.holder() if node.holder else None
    if holder is None or holder._value is not node or not node.sources:
        return False
    return node.op not in MOVEMENT


def followed(node: Node, history: bool) -> Sequence[Node]:
    """The sources that a value needs, or with `history` those that a gradient may need too."""
    return node.sources if history and node.requires_grad else needs(node)


def keyed(roots: Sequence[Node], history: bool, is_sharded: bool) -> KeyedGraph | None:
    """Transfers from other devices must be done.

    None if it has a custom gradient, whose Python may do something else each time.
    """
    nodes = list(dict.fromkeys(roots))
    places = {node: n for n, node in enumerate(nodes)}
    key: list[Any] = [places[root] for root in roots]
    held, numbers = [], {}
    for place, node in enumerate(nodes):
        if node.buffer is not None:
            goes_on = history and node.requires_grad
            key.append((node.shape, node.dtype, is_sharded and placement_of(node), goes_on))
            if not goes_on:
                continue
        elif node.holder and is_held(node):
            held.append(place)
        if (op := node.op) not in _IRREGULAR:
            key.append(_FACTS(node))
            sources: Sequence[Node] = node.sources
        elif op is Op.BUNDLE or op is Op.TRANSFER:
            return None
        else:
            argument: object = None
            sources = followed(node, history)
            if op is Op.CONST or op is Op.SCALAR:
                numbers[place] = node.arg if op is Op.CONST else node.arg.value
            elif op is Op.SLICE:
                numbers[place], argument = node.arg.start, (node.arg.dim, node.arg.step)
            elif op is Op.LEAF:
                argument = node.arg() is None
            key.append((op, argument, node.shape, node.dtype, node.requires_grad))
        for source in sources:
            if (found := places.get(source)) is None:
                found = places[source] = len(nodes)
                nodes.append(source)
            key.append(found)
    return KeyedGraph(nodes, held, numbers, (*key, tuple(held)))

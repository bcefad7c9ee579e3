"""A graph written out as plain data, which identifies a computation apart from its inputs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from engine.base.dtypes import DType, Scalar
from engine.base.opcodes import IDENTITIES, Op
from engine.base.placement import is_group
from engine.graph.node import Node, Shape, ancestors, is_at_hand


class Line(NamedTuple):
    op: Op
    sources: tuple[int, ...]  # earlier lines
    arg: Any
    shape: Shape
    dtype: DType


def storage_of(node: Node) -> Node:
    """The node whose row-major bytes are this one's too."""
    while node.buffer is None and (node.op in IDENTITIES or node.op is Op.RESHAPE):
        if is_group(node.device) and node.shape != node.sources[0].shape:  # its parts may differ
            break
        node = node.sources[0]
    return node


def uncomputed(roots: Iterable[Node], across_devices: bool = False) -> list[Node]:
    """The nodes that the roots' values need, down to and with those that are at hand."""

    def needs(node: Node) -> Sequence[Node]:
        if node.buffer is not None or (node.op is Op.TRANSFER and not across_devices):
            return ()
        return node.sources[:1] if node.op in IDENTITIES else node.sources

    return ancestors(roots, needs)


@dataclass(frozen=True)
class FlatGraph:
    """Constants and the starts of slices stand apart as literals, as they may vary between runs."""

    lines: tuple[Line, ...]
    outputs: tuple[int, ...]
    literals: dict[int, Scalar]  # by line
    scalars: dict[int, Any]  # by line: an object whose `value` is read for each run
    inputs: list[Node]
    labels: list[str]  # by line, for profiles; they are no part of a plan's key

    @staticmethod
    def of(outputs: Sequence[Node], also: Sequence[Node] = ()) -> FlatGraph:
        """`also` has collectives, which run even if no output needs them."""
        lines: list[Line] = []
        position: dict[Node, int] = {}
        literals, scalars = {}, {}
        inputs: list[Node] = []
        labels = []
        for node in uncomputed([*outputs, *also]):
            op, arg, sources = node.op, node.arg, node.sources
            if is_at_hand(node):
                op, arg, sources = Op.INPUT, len(inputs), ()
                inputs.append(node)
            elif op in IDENTITIES:
                position[node] = position[sources[0]]
                continue
            elif op is Op.CONST:
                literals[len(lines)], arg = arg, None
            elif op is Op.SLICE:
                literals[len(lines)], arg = arg.start, (arg.dim, arg.step)
            elif op is Op.SCALAR:
                scalars[len(lines)], arg = arg, None
            position[node] = len(lines)
            earlier = tuple(position[source] for source in sources)
            labels.append(str(node.origin) if sources else "")
            lines.append(Line(op, earlier, arg, node.shape, node.dtype))
        results = tuple(position[node] for node in outputs)
        return FlatGraph(tuple(lines), results, literals, scalars, inputs, labels)

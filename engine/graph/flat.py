"""A graph written out as plain data, which identifies a computation apart from its inputs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from engine.base.dtypes import DType, Scalar
from engine.base.opcodes import IDENTITIES, Op
from engine.base.placement import is_group
from engine.graph.node import Node, Shape, ancestors, is_at_hand, needs
from engine.graph.subgraph import Subgraph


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
    if across_devices:
        return ancestors(roots, needs)
    return ancestors(roots, lambda node: () if node.op is Op.TRANSFER else needs(node))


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
        """`also` has nodes to keep even if no output needs them, such as collectives."""
        nodes = uncomputed([*outputs, *also])
        writer, position = _Writer(nodes), dict[Node, int]()
        for node in nodes:
            writer.write([node], position, str(node.origin))
        results: dict[int, None] = {}
        for node in outputs:
            if (line := position[node]) in results:  # two calls that are one
                line = len(writer.lines)
                writer.lines.append(
                    Line(Op.RESHAPE, (position[node],), None, node.shape, node.dtype)
                )
                writer.labels.append("")
            results[line] = None
        parts = writer.literals, writer.scalars, writer.inputs, writer.labels
        return FlatGraph(tuple(writer.lines), tuple(results), *parts)


class _Writer:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self.lines: list[Line] = []
        self.literals: dict[int, Scalar] = {}
        self.scalars: dict[int, Any] = {}
        self.inputs: list[Node] = []
        self.labels: list[str] = []
        self._calls: dict[tuple[Subgraph, tuple[int, ...]], dict[Node, int]] = {}
        self._steps: dict[Subgraph, list[Node]] = {}  # with what only the gradients need of them
        for graph in {node.arg.graph for node in nodes if node.op is Op.RECORDED}:
            if base := graph.base:
                steps = {*self._steps.get(base, base.steps), *graph.borrowed}
                self._steps[base] = sorted(steps, key=lambda node: node.serial)

    def write(self, nodes: Sequence[Node], position: dict[Node, int], label: str) -> None:
        """Those that have no line in `position` yet."""
        lines, find = self.lines, position.__getitem__
        for node in nodes:
            if node in position:
                continue
            op, arg, sources = node.op, node.arg, node.sources
            if is_at_hand(node):
                op, arg, sources = Op.INPUT, len(self.inputs), ()
                self.inputs.append(node)
            elif op in IDENTITIES:
                position[node] = position[sources[0]]
                continue
            elif op is Op.RECORDED:
                inner = self._call(arg.graph, tuple(map(find, sources)), label)
                position[node] = inner[arg.graph.outputs[arg.output]]
                continue
            elif op is Op.CONST:
                self.literals[len(lines)], arg = arg, None
            elif op is Op.SLICE:
                self.literals[len(lines)], arg = arg.start, (arg.dim, arg.step)
            elif op is Op.SCALAR:
                self.scalars[len(lines)], arg = arg, None
            position[node] = len(lines)
            self.labels.append(label if sources else "")
            lines.append(Line(op, tuple(map(find, sources)), arg, node.shape, node.dtype))

    def _call(self, graph: Subgraph, given: tuple[int, ...], label: str) -> dict[Node, int]:
        """The lines of a subgraph's nodes. A gradient shares those of its forward pass."""
        if (position := self._calls.get((graph, given))) is None:
            forward = graph.base and self._calls.get((graph.base, given[: len(graph.base.inputs)]))
            position = (forward or {}) | dict(zip(graph.inputs, given, strict=True))
            self.write(self._steps.get(graph, graph.steps), position, label)
            self._calls[graph, given] = position
        return position

"""Keeping the rows of a wide result aligned on a GPU, whatever their length.

A product with 50,257 columns can be stored and read only one element at a time. So it is computed
with whole lines of columns, and reductions along its rows run over the padding too. They then have
the shape of the padded copy that a gradient's product wants, and share its kernel.
"""

from __future__ import annotations

import math

from engine.base.expr import round_up
from engine.base.opcodes import ELEMENTWISE, Op, neutral
from engine.graph.movement import pad, replaced, reshape, take
from engine.graph.node import Node
from engine.graph.primitives import reduce
from engine.passes.graph import Graph, Rewriter
from engine.passes.options import Options

_VECTOR, _LINE = 8, 64  # 16-bit elements
_WIDE = 8  # columns for each step of the depth, from which the result's traffic outweighs the rest
_MANY_ROWS = 512  # that repay a padded copy of the other operand


def pad_rows(graph: Graph, options: Options) -> Graph:
    if not options.target.aligned_rows or not any(map(_wider, graph.nodes)):
        return graph
    rows = _PaddedRows()
    return Rewriter(lambda node: _wider(node) or rows.reduction(node), rows.note).graph(graph)


def _wider(node: Node) -> Node | None:
    """A contraction as a slice of a wider one, if that pays."""
    if node.op is not Op.CONTRACT or not node.dtype.is_half or node.arg.windows or not node.ndim:
        return None
    spec, label, columns, last = node.arg, node.arg.result[-1], node.shape[-1], node.ndim - 1
    sides = [
        dict(zip(x, y.shape, strict=True))
        for x, y in zip((spec.left, spec.right), node.sources, strict=True)
    ]
    own, other = sides[::-1] if label in spec.right else sides
    width = math.prod(size for x, size in own.items() if x not in other)
    rows = math.prod(size for x, size in other.items() if x not in own)
    depth = math.prod(size for x, size in own.items() if x not in spec.result)
    if label in other or width != columns or not columns % _VECTOR:
        return None
    if columns < _WIDE * max(depth, _LINE) or rows < _MANY_ROWS:
        return None
    extra = -columns % _LINE
    first, second = (
        pad(x, list(sizes).index(label), 0, extra) if sizes is own else x
        for x, sizes in zip(node.sources, sides, strict=True)
    )
    shape = replaced(node.shape, last, columns + extra)
    return take(Node(Op.CONTRACT, (first, second), spec, shape, node.dtype, ""), last, 0, columns)


class _PaddedRows:
    def __init__(self) -> None:
        self._rows: dict[Node, int] = {}  # the length in memory of the rows that a node follows

    def note(self, node: Node) -> None:
        """Nodes come after their sources."""
        if node.op is Op.SLICE and node.arg == (node.ndim - 1, 0, 1):
            length, whole = node.shape[-1], node.sources[0].shape[-1]
            if length % _VECTOR and length > _WIDE * _LINE and whole == round_up(length, _LINE):
                self._rows[node] = whole
        elif self._rows and (node.op in ELEMENTWISE or node.op is Op.RESHAPE):
            for source in node.sources:
                if source in self._rows and source.shape[-1:] == node.shape[-1:]:
                    self._rows[node] = self._rows[source]

    def reduction(self, node: Node) -> Node | None:
        """The same over whole rows: along them, or across the copy that a product wants."""
        if node.op is not Op.REDUCE or node.sources[0] not in self._rows:
            return None
        (combine, axes), (source,) = node.arg, node.sources
        last, length = source.ndim - 1, source.shape[-1]
        extra = self._rows[source] - length
        if axes == (last,):
            whole = pad(source, last, 0, extra, neutral(combine, node.dtype))
            return whole.derive(Op.REDUCE, node.arg, node.shape)
        if axes != tuple(range(last)) or source.op is not Op.CAST:
            return None
        whole = pad(reshape(source.sources[0], (source.numel // length, length)), 1, 0, extra)
        copy = whole.copy().cast(node.dtype)
        return reshape(take(reduce(copy, combine, [0]), 1, 0, length), node.shape)

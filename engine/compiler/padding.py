"""Keeping the rows of a wide result aligned on a GPU, whatever their length.

A product with 50,257 columns can be stored and read only one element at a time. So it is computed
with whole lines of columns, and reductions along its rows run over the padding too. They then have
the shape of the padded copy that a gradient's product wants, and share its kernel.
"""

from __future__ import annotations

from engine.expr import round_up
from engine.graph.movement import pad, replaced, reshape, take
from engine.graph.node import Node
from engine.graph.primitives import reduce
from engine.kernels.template import Product
from engine.opcodes import ELEMENTWISE, Op, neutral

_VECTOR, _LINE = 8, 64  # 16-bit elements
_WIDE = 8  # columns for each step of the depth, from which the result's traffic outweighs the rest
_MANY_ROWS = 512  # that repay a padded copy of the other operand


class Padding:
    def __init__(self) -> None:
        self._rows: dict[Node, int] = {}  # the length in memory of the rows that a node follows

    def product(self, node: Node, product: Product) -> Node | None:
        """A contraction as a slice of a wider one, if that pays."""
        rows, columns, depth = map(product.size, (product.rows, product.columns, product.depth))
        if not node.dtype.is_half or product.windows or product.columns != node.arg.result[-1:]:
            return None
        if not columns % _VECTOR or columns < _WIDE * max(depth, _LINE) or rows < _MANY_ROWS:
            return None
        (label,), extra, last = product.columns, -columns % _LINE, node.ndim - 1
        first, second = (
            pad(x, labels.index(label), 0, extra) if label in labels else x
            for x, labels in zip(node.sources, (node.arg.left, node.arg.right), strict=True)
        )
        shape = replaced(node.shape, last, columns + extra)
        return take(first.derive(Op.CONTRACT, node.arg, shape, second), last, 0, columns)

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
        (combine, axes), (source,) = node.arg, node.sources
        if source not in self._rows:
            return None
        last, length = source.ndim - 1, source.shape[-1]
        extra = self._rows[source] - length
        if axes == (last,):
            whole = pad(source, last, 0, extra, neutral(combine, node.dtype))
            return whole.derive(Op.REDUCE, node.arg, node.shape)
        if axes != tuple(range(last)) or source.op is not Op.CAST:
            return None
        whole = pad(reshape(source.sources[0], (source.numel // length, length)), 1, 0, extra)
        copy = whole.derive(Op.DENSE, None, whole.shape).cast(node.dtype)
        return reshape(take(reduce(copy, combine, [0]), 1, 0, length), node.shape)

"""The order in which each node's dimensions would lie in memory.

Inputs are row-major, and a template leaves its columns innermost. Everything else follows its
largest source, so what comes after a convolution stays channels-last with no copy.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from engine.base import expr
from engine.base.expr import Expr
from engine.base.opcodes import ELEMENTWISE, MOVEMENT, Op
from engine.graph.movement import affine_rows, reshape_groups
from engine.graph.node import Node, Shape


def source_index(node: Node, index: Sequence[Expr]) -> list[Expr]:
    """The index into a movement's source. Where it is out of range, the value is zero."""
    (source,) = node.sources
    if node.op is not Op.RESHAPE:
        rows = affine_rows(node)
        return [expr.linear([(index[d], f) for d, f in row.terms], row.offset) for row in rows]
    result = [expr.constant(0)] * source.ndim
    for old, new in reshape_groups(source.shape, node.shape):
        position = expr.ravel([index[d] for d in new], [node.shape[d] for d in new])
        parts = expr.unravel(position, [source.shape[d] for d in old])
        for dim, part in zip(old, parts, strict=True):
            result[dim] = part
    return result


def _ordered(shape: Shape, ranks: Mapping[int, tuple[int, ...]]) -> Shape:
    """Dimensions by rank. One with no rank, or of size 1, follows the dimension before it."""
    keys: list[tuple[int, ...]] = []
    for dim, size in enumerate(shape):
        keys.append(ranks[dim] if size > 1 and dim in ranks else keys[-1] if keys else ())
    return tuple(sorted(range(len(shape)), key=keys.__getitem__))


def _selects_in_place(node: Node) -> bool:
    """Whether it is a gather that leaves its source's dimensions where they are."""
    if node.op is not Op.GATHER or node.ndim != len(node.arg):
        return False
    return all(axis in (None, dim) for dim, axis in enumerate(node.arg))


def _is_fence(node: Node) -> bool:
    """What is computed again from it then gets the kernels that it had the first time."""
    return node.op is Op.DENSE and node.arg.purpose == "fence"


class Layouts:
    def __init__(self) -> None:
        self.order: dict[Node, Shape] = {}  # outermost first
        self._weight: dict[Node, int] = {}  # the elements in memory that gave the order
        self._offsets: dict[tuple[tuple[Expr, ...], Shape], Expr] = {}  # layers repeat them
        self._product: dict[Node, int] = {}  # the serial of the template whose axes it still has

    def _ranks(self, node: Node) -> dict[int, tuple[int, ...]]:
        return {dim: (rank,) for rank, dim in enumerate(self.order[node])}

    def is_row_major(self, node: Node) -> bool:
        return self.order[node] == tuple(range(node.ndim))

    def assign(self, node: Node) -> None:
        ranks: dict[int, tuple[int, ...]] = {}
        weight = node.numel
        if node.op in (Op.CONST, Op.IOTA):
            weight = 0
        elif node.op in ELEMENTWISE:
            leader = max(node.sources, key=self._precedence)
            self.order[node], self._weight[node] = self.order[leader], self._weight[leader]
            self._product[node] = self._product[leader]
            return
        elif node.op in MOVEMENT:
            weight = min(weight, self._weight[node.sources[0]])
            ranks = self._moved_ranks(node) if weight else {}
        elif node.op in (Op.REDUCE, Op.SCAN) or _selects_in_place(node) or _is_fence(node):
            ranks = self._ranks(node.sources[0])
        self.order[node], self._weight[node] = _ordered(node.shape, ranks), weight
        self._product[node] = node.serial if node.op is Op.TEMPLATE else 0
        if node.op in (Op.DENSE, Op.RESHAPE, Op.PERMUTE) and (
            self.shape(node) == self.shape(node.sources[0])
        ):
            self._product[node] = self._product[node.sources[0]]

    def _precedence(self, node: Node) -> tuple[int, int, bool]:
        """Of equals, the latest product leads, so that what follows can be its epilogue."""
        return self._weight[node], self._product[node], not self.is_row_major(node)

    def _moved_ranks(self, node: Node) -> dict[int, tuple[int, ...]]:
        (source,) = node.sources
        old = self._ranks(source)
        if node.op is Op.RESHAPE:
            groups = reshape_groups(source.shape, node.shape)
            return {dim: max(old[d] for d in left) for left, right in groups for dim in right}
        return {
            dim: (*old[row], -abs(factor))
            for row, affine in enumerate(affine_rows(node))
            for dim, factor in affine.terms
            if source.shape[row] > 1
        }

    def dims(self, node: Node) -> list[int]:
        """The dimensions longer than 1, outermost first."""
        return [dim for dim in self.order[node] if node.shape[dim] != 1]

    def shape(self, node: Node) -> Shape:
        return tuple(node.shape[dim] for dim in self.dims(node))

    def index(self, node: Node, parts: Sequence[Expr]) -> tuple[Expr, ...]:
        """The node's index, given one part for each of `dims`."""
        by_dim = dict(zip(self.dims(node), parts, strict=True))
        return tuple(by_dim.get(dim, expr.constant(0)) for dim in range(node.ndim))

    def offset(self, node: Node, index: Sequence[Expr]) -> Expr:
        key = tuple(index[dim] for dim in self.dims(node)), self.shape(node)
        if key not in self._offsets:
            self._offsets[key] = expr.ravel(*key)
        return self._offsets[key]

    def dense(self, node: Node) -> Node:
        """A node to keep in memory that holds this one's elements in row-major order.

        It is the node beneath any reshapes and permutations if that lies right, or else a copy.
        """
        if node.numel:
            index = [expr.variable(f"d{dim}", size) for dim, size in enumerate(node.shape)]
            wanted, base = expr.ravel(index, node.shape), node
            while base.op in (Op.RESHAPE, Op.PERMUTE):
                index, base = source_index(base, index), base.sources[0]
            if base.op not in MOVEMENT and self.offset(base, index) == wanted:
                return base
        return node.copy()

"""The grouped product: consecutive rows form groups, whose sizes are known only at run time.

`bounds` is int32 [groups + 1]. It rises from 0 to at most the rows, and group g has the rows from
bounds[g] up to bounds[g + 1]. The two forms are each other's gradients.
"""

from __future__ import annotations

from engine.base.opcodes import Op
from engine.graph.movement import permute
from engine.graph.node import Node

_SWAPPED = (0, 2, 1)


def by_rows(rows: Node, matrices: Node, bounds: Node) -> Node:
    """Each of the rows [M, K] times its group's matrix of [G, K, N]. A row of none gives zeros."""
    return rows.derive(Op.GROUPED, None, (rows.shape[0], matrices.shape[2]), matrices, bounds)


def over_rows(left: Node, right: Node, bounds: Node) -> Node:
    """[G, K, N]: for each group, its rows of `left` [M, K], transposed, times those of [M, N]."""
    shape = bounds.numel - 1, left.shape[1], right.shape[1]
    return left.derive(Op.GROUPED, None, shape, right, bounds)


def left_gradient(gradient: Node, result: Node, left: Node, right: Node, bounds: Node) -> Node:
    rows, matrices = (gradient, right) if result.ndim == 2 else (right, gradient)
    return by_rows(rows, permute(matrices, _SWAPPED), bounds)


def right_gradient(gradient: Node, result: Node, left: Node, right: Node, bounds: Node) -> Node:
    if result.ndim == 3:
        return by_rows(left, gradient, bounds)
    if right.op is Op.CAST:
        right = right.sources[0]
    if right.op is Op.PERMUTE and right.arg == _SWAPPED:  # it comes out as the weights lie
        return permute(over_rows(gradient, left, bounds), _SWAPPED)
    return over_rows(left, gradient, bounds)

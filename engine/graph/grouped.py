"""The grouped product: consecutive rows form groups, whose sizes are known only at run time.

Every tensor starts with a dimension of independent parts, which devices can share out. `bounds` is
int32 [parts, groups + 1]. It rises from 0 to at most the rows, and group g has the rows from
bounds[g] up to bounds[g + 1]. The two forms are each other's gradients.
"""

from __future__ import annotations

from engine.base.opcodes import Op
from engine.graph.movement import permute
from engine.graph.node import Node

_SWAPPED = (0, 1, 3, 2)


def by_rows(rows: Node, matrices: Node, bounds: Node) -> Node:
    """[P, M, N]: each row of [P, M, K] times its group's matrix of [P, G, K, N], or else zeros."""
    return rows.derive(Op.GROUPED, None, (*rows.shape[:2], matrices.shape[3]), matrices, bounds)


def over_rows(left: Node, right: Node, bounds: Node) -> Node:
    """[P, G, K, N]: each group's rows of [P, M, K], transposed, times its rows of [P, M, N]."""
    shape = left.shape[0], bounds.shape[1] - 1, left.shape[2], right.shape[2]
    return left.derive(Op.GROUPED, None, shape, right, bounds)


def left_gradient(gradient: Node, result: Node, left: Node, right: Node, bounds: Node) -> Node:
    rows, matrices = (gradient, right) if result.ndim == 3 else (right, gradient)
    return by_rows(rows, permute(matrices, _SWAPPED), bounds)


def right_gradient(gradient: Node, result: Node, left: Node, right: Node, bounds: Node) -> Node:
    if result.ndim == 4:
        return by_rows(left, gradient, bounds)
    while right.op in (Op.CAST, Op.EXPAND, Op.RESHAPE):
        right = right.sources[0]
    if right.op is Op.PERMUTE and right.arg == (0, 2, 1):  # it comes out as the weights lie
        return permute(over_rows(gradient, left, bounds), _SWAPPED)
    return over_rows(left, gradient, bounds)

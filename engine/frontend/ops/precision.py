"""The precision that operations give their operands, under autocast and its like."""

from __future__ import annotations

from engine.base.dtypes import DType, bfloat16, float32, float64
from engine.frontend.modes import modes
from engine.graph.node import Node

LEAST_FLOAT8_SIDE = 128  # of a weight; a thinner one's product is bound by memory


def _asked(node: Node) -> DType | None:
    return dict(modes.autocast).get(node.device.partition(":")[0])


def _autocast_dtype(node: Node) -> DType | None:
    """None where autocast leaves the node alone."""
    if not modes.autocast or not node.dtype.is_floating_point or node.dtype is float64:
        return None
    dtype = _asked(node)
    return bfloat16 if dtype and dtype.is_float8 else dtype


def wants_float8(weight: Node) -> bool:
    """Whether autocast gives a linear layer with this weight products of 8-bit floats."""
    is_wide = weight.ndim == 2 and min(weight.shape) >= LEAST_FLOAT8_SIDE
    return is_wide and _autocast_dtype(weight) is bfloat16 and _asked(weight) is not bfloat16


def allows_tf32(operand: Node) -> bool:
    return operand.dtype is float32 and modes.matmul_precision != "highest"


def lower_precision(*nodes: Node) -> tuple[Node, ...]:
    """The operands of a matrix product or a convolution, cast as autocast asks."""
    return tuple(node.cast(_autocast_dtype(node) or node.dtype) for node in nodes)


def full_precision(*nodes: Node) -> tuple[Node, ...]:
    """The operands of a loss or the like: 16-bit floats become float32 under autocast."""
    return tuple(node.cast(float32) if _autocast_dtype(node) else node for node in nodes)

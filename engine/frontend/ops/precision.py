"""The casts that operations apply to their operands under autocast."""

from __future__ import annotations

from engine.base.dtypes import DType, float32, float64
from engine.frontend.modes import modes
from engine.graph.node import Node


def _autocast_dtype(node: Node) -> DType | None:
    """None where autocast leaves the node alone."""
    if not modes.autocast or not node.dtype.is_floating_point or node.dtype is float64:
        return None
    return dict(modes.autocast).get(node.device.partition(":")[0])


def lower_precision(*nodes: Node) -> tuple[Node, ...]:
    """The operands of a matrix product or a convolution, cast as autocast asks."""
    return tuple(node.cast(_autocast_dtype(node) or node.dtype) for node in nodes)


def full_precision(*nodes: Node) -> tuple[Node, ...]:
    """The operands of a loss or the like: 16-bit floats become float32 under autocast."""
    return tuple(node.cast(float32) if _autocast_dtype(node) else node for node in nodes)

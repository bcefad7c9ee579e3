"""Saying how a node must lie on its group, and finding whether that is settled."""

from __future__ import annotations

from engine.base.opcodes import IDENTITIES, Op
from engine.base.placement import REPLICATED, Placement, is_group, spans_processes
from engine.graph.node import Node


def placement_of(node: Node) -> Placement | None:
    """None on a single device, and where it will follow from the computation."""
    if not is_group(node.device):
        return None
    while node.buffer is None:
        if node.op in (Op.SHARD, Op.TRANSFER, Op.INPUT):
            found: Placement | None = node.arg
            return found
        keeps = node.op in IDENTITIES or node.op in (Op.CAST, Op.RESHAPE)
        if not (keeps and node.sources and node.sources[0].shape == node.shape):
            return None
        node = node.sources[0]
    settled: Placement = node.buffer.memory.placement
    return settled


def placed(x: Node, placement: Placement | None) -> Node:
    """With None, `x` as it is. What arrives from elsewhere goes straight into its parts."""
    if placement is None or placement == placement_of(x):
        return x
    if x.op is Op.TRANSFER and x.buffer is None:
        return Node(Op.TRANSFER, x.sources, placement, x.shape, x.dtype, x.device)
    return x.derive(Op.SHARD, placement, x.shape)


def within_reach(x: Node) -> Node:
    """The value, placed so that this process's devices hold all of it between them."""
    return placed(x, REPLICATED) if spans_processes(x.device) else x

"""Saying how a node must lie on its group, and finding whether that is settled."""

from __future__ import annotations

from engine.base.opcodes import IDENTITIES, Op
from engine.base.placement import SUMMED, Sharding, is_group, replicated, spans_processes
from engine.graph.node import Node


def placement_of(node: Node) -> Sharding | None:
    """None on a single device, and where it will follow from the computation."""
    if not is_group(node.device):
        return None
    while node.buffer is None:
        if node.op in (Op.SHARD, Op.TRANSFER, Op.INPUT):
            found: Sharding | None = node.arg
            return found
        keeps = node.op in IDENTITIES or node.op in (Op.CAST, Op.RESHAPE)
        if not (keeps and node.sources and node.sources[0].shape == node.shape):
            return None
        node = node.sources[0]
    settled: Sharding = node.buffer.memory.sharding
    return settled


def placed(x: Node, placement: Sharding | None) -> Node:
    """With None, `x` as it is. What arrives from elsewhere goes straight into its parts."""
    if placement is None or placement == placement_of(x):
        return x
    if x.op is Op.TRANSFER and x.buffer is None and SUMMED not in placement:
        return Node(Op.TRANSFER, x.sources, placement, x.shape, x.dtype, x.device)
    return x.derive(Op.SHARD, placement, x.shape)


def within_reach(x: Node) -> Node:
    """The value, placed so that this process's devices hold all of it between them."""
    is_apart = spans_processes(x.device) or SUMMED in (placement_of(x) or ())
    return placed(x, replicated(x.device)) if is_apart else x

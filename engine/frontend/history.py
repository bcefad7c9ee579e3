"""The same value with another history, which is what decides where its gradient flows."""

from engine.base.opcodes import Op
from engine.frontend import saved
from engine.graph.node import Node, buffer_node, tracking
from engine.graph.primitives import call


def detached(node: Node) -> Node:
    """The same value with no history; a bare node where it is computed, so the history can go."""
    if node.buffer is None or not node.requires_grad:
        return node.detach()
    return buffer_node(node.buffer, node.shape, node.dtype, node.device)


def distinct(node: Node) -> Node:
    """The same value at a node of its own, so that two tensors are not one for their gradients."""
    if node.requires_grad:
        return node.derive(Op.RESHAPE, None, node.shape)
    saved.note_shared(node)
    return node


def with_history_of(old: Node, new: Node) -> Node:
    """An untracked write changes a value but, as in PyTorch, not how its gradient flows."""
    if not old.requires_grad:
        return detached(new)
    with tracking(True):
        return call("untracked write", [old], [new], lambda gradients: gradients)[0]

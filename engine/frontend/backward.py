"""Backward passes over tensors: accumulate into `.grad`, or return the gradients."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence

from engine.base.errors import GradientError, JitError
from engine.base.opcodes import Op
from engine.frontend import faults, pending, saved
from engine.frontend.cell import Cell
from engine.frontend.realize import realize
from engine.frontend.tracing import state
from engine.graph.gradients import differentiate, history
from engine.graph.node import Node, grad_mode
from engine.graph.placing import placed, placement_of

# Interior nodes whose gradient goes to a tensor's `.grad`, as `retain_grad` asks.
retained: weakref.WeakKeyDictionary[Node, weakref.ref[Cell]] = weakref.WeakKeyDictionary()
# A write to a very deep tensor is computed at once. Gradients this deep are computed together, or
# clipping would repeat the whole backward pass for each.
_DEEP = 1024


def gradients(
    roots: Sequence[Node],
    seeds: Sequence[Node],
    targets: Sequence[Node],
    create_graph: bool,
    retain_graph: bool,
) -> dict[Node, Node]:
    """The gradients of those targets that the roots depend on."""
    # A leaf that was written since the forward pass has a new node. Its older ones count for it.
    latest = {id(node.arg()): node for node in targets if node.op is Op.LEAF}
    meant = {node: node for node in targets}
    for node in (nodes := history(roots)):
        if node.op is Op.LEAF and node not in meant and id(node.arg()) in latest:
            meant[node] = latest[id(node.arg())]
        if node.op is Op.DETACH and node not in meant:
            raise GradientError(
                "a backward pass has been through this tensor already; to allow another, give the "
                "first one retain_graph=True"
            )
        if node.op in (Op.BUFFER, Op.INPUT) and node not in meant:
            raise JitError(
                "gradients cannot flow into or out of a jitted function; do the forward and the "
                "backward pass inside the same one, or detach the tensor that crosses"
            )
    saved.use(nodes, meant, retain_graph)
    recording, grad_mode.enabled = grad_mode.enabled, create_graph
    try:
        found: dict[Node, Node] = {}
        for node, part in differentiate(roots, seeds, meant).items():
            found[meant[node]] = found[meant[node]] + part if meant[node] in found else part
        for node in found:  # a parameter's gradient lies as the parameter does
            found[node] = placed(found[node], placement_of(node) if node.op is Op.LEAF else None)
    finally:
        grad_mode.enabled = recording
    if not state.tracer and faults.open_checks(roots):  # so that a bad batch reaches no `.grad`
        realize([*roots, *found.values()])
        pending.note_halfway()
    return found if create_graph else {node: value.detach() for node, value in found.items()}


def accumulate(
    roots: Sequence[Node],
    seeds: Sequence[Node],
    create_graph: bool,
    retain_graph: bool,
    wrap: Callable[[Node], Cell],
    only: Sequence[Cell] | None = None,
) -> None:
    """Add to the `.grad` of every leaf (or of `only`). `wrap` makes a tensor of a node."""
    if not state.tracer and pending.overdue():
        realize(pending.drain({root.device for root in roots}))
    owners: dict[Node, Cell] = {cell._node: cell for cell in only or ()}
    for node in history(roots) if only is None else ():
        reference = node.arg if node.op is Op.LEAF else retained.get(node)
        if reference and (owner := reference()) is not None:
            owners[node] = owner
    found = gradients(roots, seeds, list(owners), create_graph, retain_graph)
    for node, gradient in found.items():
        owner = owners[node]
        if (held := owner._grad) is None:
            owner._grad = wrap(gradient)
            if gradient.depth > _DEEP and not state.tracer:
                pending.note_write(owner._grad)
        elif create_graph:
            owner._grad = wrap(held._node + gradient)
        else:
            held._write(held._node.detach() + gradient)

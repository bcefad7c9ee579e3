"""Backward passes over tensors: accumulate into `.grad`, or return the gradients."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Sequence

from engine.base.errors import GradientError, JitError
from engine.base.opcodes import Op
from engine.base.placement import is_group
from engine.frontend import anomalies, faults, hooks, pending, repeats, saved
from engine.frontend.cell import Cell
from engine.frontend.modes import modes
from engine.frontend.realize import allocating, finish_transfers, realize
from engine.frontend.repeats import Derivation
from engine.frontend.tracing import state
from engine.graph.gradients import Trail, differentiate, history
from engine.graph.node import Node, tracking
from engine.graph.placing import placed, placement_of

# Interior nodes whose gradient goes to a tensor's `.grad`, as `retain_grad` asks.
retained: weakref.WeakKeyDictionary[Node, weakref.ref[Cell]] = weakref.WeakKeyDictionary()
# A write to a very deep tensor is computed at once. Gradients this deep are computed together, or
# clipping would repeat the whole backward pass for each.
_DEEP = 1024
# A loss's depth, and the parts of its derivation if that was computed with it.
_Reading = tuple[int | None, dict[Node, Node] | None, list[list[weakref.ref[Node]]]]


class _Losses(threading.local):
    def __init__(self) -> None:
        self.read: weakref.WeakKeyDictionary[Node, _Reading] = weakref.WeakKeyDictionary()
        self.expected: set[int] = set()  # the depths of those that were then differentiated


_losses = _Losses()


def _derive(
    roots: Sequence[Node], seeds: Sequence[Node], targets: Sequence[Node], create_graph: bool
) -> Derivation:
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
    with tracking(create_graph):
        found: dict[Node, Node] = {}
        trail: Trail | None = {} if modes.anomalies else None
        parts = differentiate(roots, seeds, meant, trail=trail)
        if trail is not None:
            anomalies.check(parts, trail)
        for node, part in parts.items():
            found[meant[node]] = found[meant[node]] + part if meant[node] in found else part
        for node in reversed(found):
            if hook := hooks.of_leaf(node):
                found[node] = hook(found[node])
        for node in found:  # a parameter's gradient lies as the parameter does
            found[node] = placed(found[node], placement_of(node) if node.op is Op.LEAF else None)
    return Derivation(found, saved.users(nodes, meant))


def _derive_leaves(roots: Sequence[Node], seeds: Sequence[Node]) -> Derivation:
    leaves = [x for x in history(roots) if x.op is Op.LEAF and x.arg() is not None]
    return _derive(roots, seeds, leaves, create_graph=False)


def _is_watched(roots: Sequence[Node]) -> bool:
    """Whether the backward pass has more to do than a plan that is looked up would."""
    return bool(retained) or modes.anomalies or hooks.any_behind(roots)


def _looked_up(roots: Sequence[Node], seeds: Sequence[Node]) -> Derivation | None:
    """The leaves' gradients, computed with the writes so far. None if the graph cannot repeat."""
    device = roots[0].device
    if is_group(device) or any(node.device != device for node in (*roots, *seeds)):
        return None
    wanted = [*roots, *pending.waiting(device)]
    try:
        finish_transfers([*wanted, *seeds])
        derivation = repeats.compute(wanted, seeds, _derive_leaves)
    except faults.ERRORS:
        return None  # nothing was kept, and the slow way finds which check failed
    if derivation:
        realize(pending.drain({device}))
        allocating(0)
        pending.note_halfway()
    return derivation


def gradients(
    roots: Sequence[Node],
    seeds: Sequence[Node],
    targets: Sequence[Node],
    create_graph: bool,
    retain_graph: bool,
) -> dict[Node, Node]:
    """The gradients of those targets that the roots depend on."""
    found, users, _ = _derive(roots, seeds, targets, create_graph)
    saved.use(users, retain_graph)
    if not state.tracer and faults.open_checks(roots):  # so that a bad batch reaches no `.grad`
        realize([*roots, *found.values()])
        pending.note_halfway()
    return found if create_graph else {node: value.detach() for node, value in found.items()}


def before_reading(number: Node) -> None:
    """If a loss like this one was last read and then differentiated, do both in one plan now."""
    while number.buffer is None and not number.requires_grad:
        if not (sources := [x for x in number.sources if x.numel == 1 and x.sources]):
            return
        number = sources[0]
    if number.buffer is None and number.op is not Op.LEAF and not state.tracer:
        if _is_watched([number]):
            return
        depth, derivation = number.depth, None
        if depth in _losses.expected:
            _losses.expected.remove(depth)
            with contextlib.suppress(GradientError, JitError):  # Nobody has asked for it yet.
                derivation = _looked_up([number], [number.full_like(1)])
        parts = (derivation.users, derivation.ends) if derivation else ()
        references = [list(map(weakref.ref, nodes)) for nodes in parts]
        _losses.read[number] = depth, derivation and derivation.gradients, references


def _computed(roots: Sequence[Node], seeds: Sequence[Node]) -> Derivation | None:
    if len(roots) == 1 and (seeds[0].op, seeds[0].arg) == (Op.CONST, 1):
        depth, found, references = _losses.read.pop(roots[0], (None, None, []))
        if depth is not None:
            _losses.expected.add(depth)
        if found is not None:
            users, ends = ([node for x in some if (node := x())] for some in references)
            return Derivation(found, users, ends)
    return _looked_up(roots, seeds)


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
    is_usual = not (state.tracer or create_graph or _is_watched(roots)) and only is None
    owners: dict[Node, Cell | None]
    if is_usual and (derivation := _computed(roots, seeds)):
        saved.use(derivation.users, retain_graph)
        saved.release(() if retain_graph else derivation.ends)
        found = derivation.gradients
        owners = {leaf: leaf.arg() for leaf in found}
    else:
        owners = {cell._node: cell for cell in only or ()}
        for node in history(roots) if only is None else ():
            reference = node.arg if node.op is Op.LEAF else retained.get(node)
            if reference and (owner := reference()) is not None:
                owners[node] = owner
        found = gradients(roots, seeds, list(owners), create_graph, retain_graph)
    for node, gradient in found.items():
        if (owner := owners[node]) is None:
            continue
        if node.op is Op.LEAF and not owner._value.requires_grad:  # frozen since the forward pass
            continue
        if (held := owner._grad) is None:
            owner._grad = wrap(gradient)
            if gradient.depth > _DEEP and not state.tracer:
                pending.note_write(owner._grad)
        elif create_graph:
            owner._grad = wrap(held._node + gradient)
        else:
            held._write(held._node.detach() + gradient)
    for node in () if is_usual else found:
        if own := hooks.of_leaf(node):
            with tracking(create_graph):
                for hook in tuple(own.after_accumulating.values()):
                    hook(owners[node])

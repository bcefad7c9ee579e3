"""The two misuses of a graph that PyTorch refuses: a second backward pass through it, and a write
to a tensor that its gradient reads.

Nodes never change, so either would still give a gradient, but seldom the one that was meant. The
tables have only what PyTorch is sure to save too, so that no program that runs there is refused.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Sequence

from engine.base.errors import GradientError
from engine.base.opcodes import MOVEMENT, Op
from engine.graph.gradients import history
from engine.graph.node import Node
from engine.graph.subgraph import Recorded, Subgraph

# By operation, or by the name of a call.
_SAVE_RESULT = {
    *(Op.EXP, Op.EXPM1, Op.TANH, Op.SQRT, "rsqrt", "tan", "root", "relu", "sigmoid"),
    *("softmax", "log_softmax", "attention"),
}
_SAVE_SOURCES = {
    *(Op.LOG, Op.LOG1P, Op.SIN, Op.COS, Op.ABS, Op.POW, Op.LOG2, Op.ERF, Op.ATAN),
    *("gelu", "silu", "mish", "softplus", "hardswish", "logsigmoid", "sinh", "cosh", "logit"),
    *("batch_norm", "group_norm", "layer_norm", "rms_norm", "binary_cross_entropy"),
}
_SAVE_FOR_THE_OTHER = {Op.MUL, Op.CONTRACT}  # each factor, if the other requires grad

# The values that were written over, each with what replaced it.
_overwritten: weakref.WeakKeyDictionary[Node, weakref.ref[Node]] = weakref.WeakKeyDictionary()
_shared: weakref.WeakSet[Node] = weakref.WeakSet()
_in_calls: weakref.WeakKeyDictionary[Subgraph, dict[int, list[int] | None]]
_in_calls = weakref.WeakKeyDictionary()
_spent: weakref.WeakSet[Node] = weakref.WeakSet()


def note_shared(node: Node) -> None:
    """Without a gradient, a copy has its source's node. A write may then be to either."""
    _shared.add(node)


def note_write(old: Node, new: Node) -> None:
    is_own = old.requires_grad or not (old in _shared or old.op is Op.INPUT or old.op in MOVEMENT)
    if is_own and new is not old:
        _overwritten[old] = weakref.ref(new)


def _saved_by(node: Node) -> Sequence[Node]:
    kind, sources = node.op, node.sources
    if kind is Op.RECORDED:
        return [(*sources, node)[place] for place in _saved_in_call(node.arg) or ()]
    if kind is Op.CALL:
        kind, sources = sources[1].arg.name, sources[1].sources
    if kind is Op.DIV:
        return sources if all(x.requires_grad for x in sources) else ()
    if kind in _SAVE_FOR_THE_OTHER:
        pairs = zip(sources, sources[::-1], strict=True)
        return [x for x, other in pairs if other.requires_grad]
    return [node] if kind in _SAVE_RESULT else sources if kind in _SAVE_SOURCES else ()


def _saved_in_call(call: Recorded) -> list[int] | None:
    """Which of its inputs, or -1 for its result. None if it saves nothing, not even of its own."""
    graph, output = call
    if output not in (known := _in_calls.setdefault(graph, {})):
        result = graph.outputs[output]
        values = [x for node in history([result]) for x in _saved_by(node)]
        places = {node: n for n, node in enumerate(graph.inputs)} | {result: -1}
        outer = (places.get(x, places.get(_transposed(x))) for x in values)
        known[output] = list({n for n in outer if n is not None}) if values else None
    return known[output]


def _transposed(value: Node) -> Node:
    return value.sources[0] if value.op is Op.PERMUTE and value.ndim == 2 else value


def _is_stale(value: Node, user: Node) -> bool:
    if value not in _overwritten:
        value = _transposed(value)
    if value not in _overwritten:
        return False
    # An operation in place, such as `x.mul_(y)`, reads the value that it replaces.
    new = _overwritten[value]()
    return user is value or new is None or user not in history([new], {value})


def users(nodes: Sequence[Node], targets: Collection[Node]) -> list[Node]:
    """Those in a history whose saved values a backward pass to the targets reads."""
    relevant, found = set(targets), []
    for node in nodes:
        if not relevant.isdisjoint(node.sources):
            relevant.add(node)
            if _saved_by(node) or (node.op is Op.RECORDED and _saved_in_call(node.arg) is not None):
                found.append(node)
    return found


def use(users: Sequence[Node], retain: bool) -> None:
    for node in users:
        if node in _spent:
            raise GradientError(
                "a backward pass has been through this graph already; detach what is carried over "
                "from an earlier step, or give the first pass retain_graph=True"
            )
        for value in _saved_by(node) if _overwritten else ():
            if _is_stale(value, node):
                raise GradientError(
                    f"a {value.dtype} tensor {list(value.shape)} that the gradient needs has been "
                    "modified by an inplace operation; use the form that returns a new tensor, "
                    "and step the optimizer only after every backward pass that uses its weights"
                )
    if not retain:
        _spent.update(users)


def following(users: Sequence[Node], roots: Sequence[Node]) -> list[Node]:
    """The users, and those in the roots' history whose gradients flow through one."""
    found = dict.fromkeys(users)
    for node in history(roots):
        if any(source in found for source in node.sources):
            found[node] = None
    return list(found)


def release(computed: Sequence[Node]) -> None:
    """No second pass may go through them, so a kept output need not hold the old weights."""
    for node in computed:
        node.op, node.sources, node.arg = Op.DETACH, (), None

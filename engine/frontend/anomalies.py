"""Finding the operation whose gradient first held a NaN."""

from __future__ import annotations

from collections.abc import Iterable

from engine.base.dtypes import int32
from engine.base.errors import GradientError
from engine.base.opcodes import Op
from engine.frontend.realize import realize, to_storage
from engine.frontend.tracing import forbid
from engine.graph.gradients import Trail
from engine.graph.node import Node
from engine.graph.primitives import reduce


def _with_nan(nodes: Iterable[Node]) -> set[Node]:
    flags = {x: reduce(x.ne(x).cast(int32), Op.MAX, range(x.ndim)) for x in nodes if x.numel}
    realize(flags.values())
    return {node for node, flag in flags.items() if to_storage(flag).any()}


def check(gradients: dict[Node, Node], trail: Trail) -> None:
    """Raise if a gradient has a NaN. One that is masked on the way there is no fault."""
    forbid("detecting anomalies", "call the function without jit to look for one")
    if not (spoiled := _with_nan(gradients.values())):
        return
    culprit = target = next(node for node, gradient in gradients.items() if gradient in spoiled)
    spoiled = _with_nan(part for parts in trail.values() for _, part in parts)
    while users := [user for user, part in trail.get(culprit, ()) if part in spoiled]:
        culprit = users[0]
    if culprit is target:
        raise GradientError("nan values came from the gradient given, a hook, or inf - inf")
    named = culprit.sources[1] if culprit.op is Op.CALL else culprit
    name = named.arg.name if named.op is Op.BUNDLE else named.op
    place = f" in {culprit.origin}" if culprit.origin else ""
    raise GradientError(
        f"the gradient of {name}{place} returned nan values; look at that operation's inputs"
    )

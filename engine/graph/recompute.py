"""A subgraph whose gradient reads a second copy of it, so that the first need not be kept."""

from __future__ import annotations

from collections.abc import Sequence

from engine.base.dtypes import bool_
from engine.base.opcodes import Op
from engine.graph.arguments import Copy
from engine.graph.gradients import differentiate
from engine.graph.node import Node, ancestors, const, grad_mode, is_at_hand
from engine.graph.primitives import call


def watermark() -> int:
    """A serial above that of every node so far."""
    return const(False, (), bool_, "").serial


def recomputed(outputs: Sequence[Node], start: int) -> list[Node]:
    """The outputs, with the nodes from the serial `start` on computed again for their gradient."""

    def inside(node: Node) -> bool:
        return node.serial >= start and node.op is not Op.LEAF

    reached = ancestors(outputs, lambda node: node.sources if inside(node) else ())
    inputs = [node for node in reached if not inside(node) and node.requires_grad]
    end = watermark()

    def backward(gradients: list[Node | None]) -> Sequence[Node | None]:
        pairs = [(y, g) for y, g in zip(outputs, gradients, strict=True) if g is not None]
        first_new = watermark()
        found = differentiate([y for y, _ in pairs], [g for _, g in pairs], inputs, stop=True)
        if grad_mode.enabled:  # a higher order needs the history, and so keeps it all anyway
            return [found.get(node) for node in inputs]

        def repeats(node: Node) -> bool:
            is_own = start <= node.serial < end or node.serial >= first_new
            return is_own and node.op is not Op.LEAF and not is_at_hand(node)

        copies: dict[Node, Node] = {}
        seeds = {g for _, g in pairs}
        for node in ancestors(found.values(), lambda node: node.sources if repeats(node) else ()):
            copies[node] = node
            if repeats(node) and node.sources:
                sources = tuple(copies[source] for source in node.sources)
                copies[node] = node.over(sources)
            elif node not in seeds and node.op not in (Op.CONST, Op.IOTA, Op.LEAF):
                # A copy of its own, or the compiler would merge the two computations again.
                copies[node] = node.copy(Copy("fence"))
        return [copies.get(found[node]) if node in found else None for node in inputs]

    return call("checkpoint", inputs, outputs, backward)

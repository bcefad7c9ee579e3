"""Plans of brief launches, such as a step of decoding, where each launch's start and end weigh.

Their launches start early, and neighbours share one, each with blocks of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from engine.base.opcodes import Op
from engine.graph.node import Node
from engine.kernels.loops.nest import Nest
from engine.passes.memory import buffers_of

_MOST = 4  # nests, which bounds the code's size and its buffers


def is_brief(nests: Sequence[Nest]) -> bool:
    """Whether all products have few rows. Beside large tiles, early launches cost 3% instead."""
    products = [x.head.arg.template for x in nests if x.head and x.head.op is Op.TEMPLATE]
    return bool(products) and all(template.is_brief for template in products)


def side_by_side(
    nests: Sequence[Nest], aliases: Mapping[Node, Node], threads: Callable[[Nest], int]
) -> list[list[Nest]]:
    """Such as a few rows' products with several matrices, or a map and the scatter after it."""

    def touches(reader: Nest, writer: Nest) -> bool:
        written = [member.node for member in writer.members] + [writer.head]
        used = {aliases.get(node, node) for node in buffers_of(reader)}
        return any(aliases.get(node, node) in used for node in written if node)

    groups: list[list[Nest]] = []
    for nest in nests:
        last = groups[-1] if groups else []
        if (
            0 < len(last) < _MOST
            and _belong_together(last[-1], nest)
            and not any(touches(nest, other) or touches(other, nest) for other in last)
            and threads(nest) == threads(last[0])
        ):
            last.append(nest)
        else:
            groups.append([nest])
    return groups


def shares_of(cores: int, nests: Sequence[Nest]) -> list[int]:
    """Products that fill cores divide them by their weights' bytes, so that all run at once."""
    heads = [x.head for x in nests if x.head and x.head.op is Op.TEMPLATE]
    if len(heads) < len(nests) or not all(head.arg.template.fills_cores for head in heads):
        return [cores] * len(nests)
    sizes = [head.sources[1].nbytes for head in heads]
    return [1 + max(cores - len(sizes), 0) * size // sum(sizes) for size in sizes]


def _belong_together(first: Nest, second: Nest) -> bool:
    if second.head and second.head.op is Op.SCATTER:
        return not (first.head or first.reduced or second.reduced)
    return all(x and x.op is Op.TEMPLATE for x in (first.head, second.head))

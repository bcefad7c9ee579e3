"""Plans of brief launches, such as a step of decoding, where each launch's start and end weigh.

Their launches start early, and neighbours share one, each with blocks of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from engine.base.opcodes import Op
from engine.graph.node import Node
from engine.kernels.loops.nest import Nest
from engine.passes.memory import buffers_of

_MOST = 4  # nests, which bounds the code's size and its buffers


def is_brief(nests: Sequence[Nest]) -> bool:
    """Whether all products have few rows. Beside large tiles, early launches cost 3% instead."""
    products = [nest.template for nest in nests if nest.template]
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


def with_shares(nests: Sequence[Nest], cores: int) -> Sequence[Nest]:
    """Products that fill cores divide them by their weights' bytes, so that all run at once."""
    if len(nests) == 1 or not all(nest.is_staged for nest in nests):
        return nests
    sizes = {nest: nest.head.sources[1].nbytes for nest in nests if nest.head}
    spare, total = max(cores - len(nests), 0), sum(sizes.values())
    return [replace(nest, cores=1 + spare * size // total) for nest, size in sizes.items()]


def _belong_together(first: Nest, second: Nest) -> bool:
    if second.head and second.head.op is Op.SCATTER:
        return not (first.head or first.reduced or second.reduced)
    return bool(first.template and second.template)

"""Moving a small norm or map into the products that read it, whose every block then computes it.

Those start by sending for their weights. A launch of its own would wait behind these for its load,
for its store, and once more for the products to load its result.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from engine.base.opcodes import Op
from engine.graph.node import Node
from engine.kernels.gemm.template import Staged
from engine.kernels.loops.nest import Nest, size_of
from engine.kernels.loops.schedule import is_row_wise, weight
from engine.passes.graph import Graph
from engine.passes.options import Options

_MOST_ROWS = 2
_MOST_WORK, _LEAST_WEIGHT = 1 << 20, 32  # instructions of a block; those that a load is worth


def is_staged(nest: Nest) -> bool:
    head = nest.head
    return bool(head and head.op is Op.TEMPLATE and isinstance(head.arg.template, Staged))


def make_leads(graph: Graph, options: Options) -> Graph:
    if not any(map(is_staged, graph.nests)):
        return graph
    readers: defaultdict[Node, list[Nest]] = defaultdict(list)
    for nest in graph.nests:
        for node in nest.reads():
            readers[node].append(nest)
    leads: dict[Nest, Nest] = {}
    for nest in graph.nests:
        stored = [member.node for member in nest.members if member.stored]
        if len(stored) != 1 or (node := stored[0]) in graph.outputs:
            continue
        if _only_stage(readers[node], node) and _fits(nest):
            leads |= dict.fromkeys(readers[node], nest)
    moved = set(leads.values())
    nests = (replace(x, lead=leads.get(x)) for x in graph.nests if x not in moved)
    return replace(graph, nests=tuple(nests))


def _fits(nest: Nest) -> bool:
    """Whether it is a map or has few rows, and is little enough work to repeat."""
    has_rows = is_row_wise(nest) and size_of(nest.kept) <= _MOST_ROWS
    is_light = size_of(nest.axes) * max(weight(nest), _LEAST_WEIGHT) <= _MOST_WORK
    return is_light and not nest.head and (has_rows or not nest.reduced)


def _only_stage(readers: Sequence[Nest], node: Node) -> bool:
    """Whether each has the node as its left operand, and has no other use for it."""
    return all(
        is_staged(nest)
        and nest.head
        and nest.head.sources[0] is node
        and all(load.node is not node for load in nest.loads())
        for nest in readers
    )

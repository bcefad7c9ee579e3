"""Moving a small norm or map into the products that read it, whose every block then computes it.

Those start by sending for their weights. A launch of its own would wait behind these for its load,
for its store, and once more for the products to load its result.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from engine.base.dtypes import float32
from engine.graph.node import Node
from engine.kernels.loops.nest import Nest, size_of
from engine.kernels.loops.schedule import is_row_wise, weight
from engine.passes.graph import Graph
from engine.passes.options import Options

_MOST_TOTALS = 2  # of one reduction, among which a block divides its threads
_MOST_WORK = 1 << 20  # instructions, which every block repeats
_MOST_BYTES = 128 << 10  # that a block loads, and holds in half of its registers


def make_leads(graph: Graph, options: Options) -> Graph:
    if not any(nest.is_staged for nest in graph.nests):
        return graph
    readers = Counter(node for nest in graph.nests for node in nest.reads())
    leads: dict[Nest, Nest] = {}
    for turn, nest in enumerate(graph.nests, 1):
        stored = [member.node for member in nest.members if member.stored]
        if len(stored) != 1 or (node := stored[0]) in graph.outputs:
            continue
        # Moved past other work, it might keep that from overwriting what it reads.
        following = graph.nests[turn : turn + readers[node]]
        if all(_stages(x, node) for x in following) and _fits(nest):
            leads |= dict.fromkeys(following, nest)
    moved = set(leads.values())
    nests = (replace(x, lead=leads.get(x)) for x in graph.nests if x not in moved)
    return replace(graph, nests=tuple(nests))


def _fits(nest: Nest) -> bool:
    """Whether one block can run it. Templates leave shared memory for float32 totals alone."""
    has_rows = is_row_wise(nest) and size_of(nest.kept) <= _MOST_TOTALS
    if nest.head or (nest.reduced and not has_rows):
        return False
    if any(x.role == "reduced" and x.node.dtype is not float32 for x in nest.members):
        return False
    size, loaded = size_of(nest.axes), sum(x.dtype.itemsize for x in nest.plain_loads())
    return size * weight(nest) <= _MOST_WORK and size * loaded <= _MOST_BYTES


def _stages(nest: Nest, node: Node) -> bool:
    """Whether it has the node as its left operand, and has no other use for it."""
    is_left = nest.is_staged and nest.head is not None and nest.head.sources[0] is node
    return is_left and all(load.node is not node for load in nest.loads())

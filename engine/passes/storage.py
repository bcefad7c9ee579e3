"""Which nodes get memory. Every other node is computed again wherever it is used.

To mark too many does little harm: fusion drops the store of a node that one kernel alone uses.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from engine.base.dtypes import widened
from engine.base.opcodes import APPROXIMATE, ELEMENTWISE, MOVEMENT, TRANSCENDENTAL, Op
from engine.graph.node import Node, ancestors
from engine.kernels.loops.nest import operands_of
from engine.passes.graph import Graph
from engine.passes.options import Options

# Each has a kernel of its own.
HEADS = frozenset({Op.TEMPLATE, Op.MERGE, Op.KERNEL, Op.SCAN, Op.SCATTER})
_ALWAYS = HEADS | {Op.INPUT, Op.DENSE, Op.CHECK, Op.RESULT}
_INLINE = ELEMENTWISE | MOVEMENT
_MANY = 8  # users, past which the choice no longer changes
_UNROLLED = 16  # a reduction of at most this many elements is elementwise code
_BYTE = 8  # instructions that take as long as moving one byte
_FEW, _FEW_FOR_SCALARS = 1, 12  # instructions worth repeating under a broadcast
_FEW_FOR_TWICE = 16  # and those worth computing twice
_APPROXIMATE_INSTRUCTIONS = {Op.EXP: 4, Op.DIV: 3, Op.ERF: 14}
_MAX_INSTRUCTIONS, _MAX_DEPTH, _MAX_LOADS = 600, 150, 64


class _Cost(NamedTuple):
    """For one element."""

    instructions: float
    bytes: float
    loads: float


def is_unrolled(node: Node) -> bool:
    return node.op is Op.REDUCE and node.sources[0].numel <= _UNROLLED * node.numel


def _large_parts(formulas: Sequence[Node]) -> list[Node]:
    """A routine takes a formula so that no matrix of it is stored, nor of what it is made from."""
    least = min((math.prod(node.shape[-2:]) for node in formulas), default=0) // 4
    return ancestors(
        formulas,
        lambda node: [
            source for source in node.sources if source.numel > least and node.op in _INLINE
        ],
    )


def _is_transparent(node: Node) -> bool:
    """Whether to store its source is always as good as to store the node."""
    if node.op is Op.CAST:
        return node.dtype is widened(node.sources[0].dtype)
    if node.op is Op.WHERE:  # a mask as numbers, as in dropout
        return all(source.op is Op.CONST for source in node.sources[1:])
    return node.op in MOVEMENT


def _repeats(node: Node, source: Node) -> bool:
    """Whether the node computes each element of its source several times."""
    return node.numel >= 1.5 * source.numel and (node.op in MOVEMENT or node.op is Op.GATHER)


def _is_half_of_a_pair(node: Node, source: Node) -> bool:
    """Whether the node pads its source to at most twice the size, as in joining two."""
    return node.op is Op.SLICE and node.numel <= 2 * source.numel


def _instructions(node: Node) -> int:
    if node.arg == APPROXIMATE:
        return _APPROXIMATE_INSTRUCTIONS[node.op]
    if node.op in TRANSCENDENTAL or (node.op is Op.REM and node.dtype.is_floating_point):
        return 20
    if node.op in (Op.DIV, Op.REM, Op.SQRT):
        return 5
    return 0 if _is_transparent(node) or node.op in (Op.CONST, Op.IOTA, Op.BITCAST) else 1


def _total(parts: dict[Node, _Cost]) -> _Cost:
    return _Cost(*map(sum, zip(*parts.values(), strict=True)))


def choose_storage(graph: Graph, options: Options) -> Graph:
    nodes, stored = graph.nodes, set(graph.outputs)
    # Users between the same two kernels of their own mostly end up in one kernel, so count those.
    uses: Counter[Node] = Counter()
    stretches: defaultdict[Node, set[int]] = defaultdict(set)
    stretch = 0
    repeated, doubled, formulas = set[Node](), set[Node](), set[Node]()
    for node in reversed(nodes):
        if node.op in _ALWAYS or (node.op is Op.REDUCE and not is_unrolled(node)):
            stored.add(node)
            stretch += node.op in HEADS or node.op is Op.REDUCE
        stored.update(operands_of(node))
        if node.op is Op.KERNEL:
            formulas.update(_large_parts(node.sources[node.arg.operands :]))
        passes_on = _is_transparent(node) and node not in stored
        for source in set(node.sources):
            uses[source] += uses[node] if passes_on else 1
            if len(stretches[source]) < _MANY:
                stretches[source] |= stretches[node] if passes_on else {stretch}
            inherits = passes_on and node in doubled
            if passes_on and node in repeated:
                repeated.add(source)
            elif _repeats(node, source):
                once = _is_half_of_a_pair(node, source) and not inherits
                (doubled if once else repeated).add(source)
            elif inherits:
                doubled.add(source)

    # What each node would inline, by the part that it comes from, so that a diamond counts once.
    inlined: dict[Node, dict[Node, _Cost]] = {}
    depth: dict[Node, int] = {}
    for node in nodes:
        if node not in stored:
            inlined[node] = parts = _parts(node, inlined)
            depth[node] = 1 + max((depth[source] for source in node.sources), default=0)
            cost = _total(parts)
            too_large = cost.instructions > _MAX_INSTRUCTIONS or cost.loads > _MAX_LOADS
            too_large |= depth[node] > _MAX_DEPTH
            kernels = min(uses[node], max(len(stretches[node]), 2))
            repeats = node in repeated or (node in doubled and cost.instructions > _FEW_FOR_TWICE)
            worth = node not in formulas and _worth_storing(node, cost, kernels, repeats)
            if too_large or worth:
                stored.add(node)
        if node in stored:
            inlined[node], depth[node] = {node: _Cost(0, node.dtype.itemsize, 1)}, 0
    return replace(graph, stored=frozenset(stored))


def _parts(node: Node, inlined: dict[Node, dict[Node, _Cost]]) -> dict[Node, _Cost]:
    parts = {node: _Cost(_instructions(node), 0, 0)}
    for source in node.sources:
        parts.update(inlined[source])
    if node.op in MOVEMENT or node.op in (Op.GATHER, Op.REDUCE):  # another index: nothing is shared
        instructions, traffic, loads = _total(parts)
        ratio = node.sources[0].numel / max(node.numel, 1)
        if node.op is Op.REDUCE:
            return {node: _Cost(instructions * ratio, traffic * ratio, loads * ratio)}
        return {node: _Cost(instructions, traffic * min(ratio, 1), loads)}
    return parts


def _worth_storing(node: Node, cost: _Cost, uses: int, repeated: bool) -> bool:
    if not node.sources or _is_transparent(node):
        return False
    few = _FEW if node.numel > 1 and cost.loads else _FEW_FOR_SCALARS
    if repeated and cost.instructions > few:
        return True
    again = cost.instructions + _BYTE * cost.bytes
    # Of two users, the first often shares the kernel that stores it, and then loads nothing.
    accesses = 2.5 if uses == 2 else uses + 1
    return (uses - 1) * again > accesses * _BYTE * node.dtype.itemsize

"""Fitting a plan into a budget of memory, by computing early values again when they are next used.

What is alive at the peak is mostly what a forward pass keeps for its gradient. The work before the
peak is cut where little crosses, as between a network's blocks. The first few segments keep only
what crosses, and each runs a second time just before the rest of it is needed.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.base.opcodes import MOVEMENT, Op
from engine.graph.arguments import Copy
from engine.graph.node import Node, ancestors
from engine.passes.graph import Graph
from engine.passes.memory import lifetimes

Bytes = NDArray[np.int64]  # by line of the flat graph
_SEVERAL_RESULTS = {Op.ATTENTION, Op.CUSTOM, Op.COLLECTIVE}
_UNCUT = 1 << 48  # bytes, as the cost of a cut between such a node and its results
_COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)  # of segments, to choose from
_MARGIN = 1.2  # on the bytes to save, as the estimate knows nothing of fusion and packing


class _Peak(NamedTuple):
    line: int
    kept: Bytes  # of the temporaries that are alive then, by the line that made them


def attempts(graph: Graph, compiled: Graph, excess: int) -> Iterator[Graph]:
    """`graph` as it was read, with enough recomputed to save `excess` bytes; and then with all."""
    peak = _peak(compiled)
    crossing, before = _crossing(graph.nodes, peak.line), np.cumsum([0, *peak.kept])

    def cost(cuts: list[int]) -> int:
        return int(crossing[cuts].sum() + np.diff(before[[0, *cuts, peak.line]]).max())

    cuts = min((_cuts(crossing, before, count) for count in _COUNTS), key=cost)
    savings = before[cuts] - crossing[cuts].cumsum()
    enough = next((n for n, x in enumerate(savings, 1) if x >= _MARGIN * excess), len(cuts))
    for count in dict.fromkeys((enough, len(cuts))) if cuts else ():
        yield _Recomputation(graph, cuts[:count], peak.line).graph()


def _line(node: Node) -> int:
    return node.origin if isinstance(node.origin, int) else 0


def _peak(compiled: Graph) -> _Peak:
    lives, changes = lifetimes(compiled), np.zeros(len(compiled.nests) + 1, np.int64)
    for node, (first, last) in lives.items():
        changes[first] += node.nbytes
        changes[last + 1] -= node.nbytes
    turn = int(changes.cumsum().argmax())
    alive = [node for node, (first, last) in lives.items() if first <= turn <= last]
    kept = np.zeros(max(map(_line, alive), default=0) + 1, np.int64)
    np.add.at(kept, list(map(_line, alive)), [node.nbytes for node in alive])
    return _Peak(len(kept), kept)


def _crossing(nodes: Sequence[Node], end: int) -> Bytes:
    """For a cut before each line, what later lines up to `end` need from before it."""
    bases: dict[Node, Node] = {}
    last_use: dict[Node, int] = {}
    for node in nodes:
        bases[node] = bases[node.sources[0]] if node.op in MOVEMENT else node
        if _line(node) < end:
            last_use.update((bases[source], _line(node)) for source in node.sources)
    changes = np.zeros(end + 1, np.int64)
    for node, last in last_use.items():
        if node.sources:
            nbytes = _UNCUT if node.op in _SEVERAL_RESULTS else node.nbytes
            changes[_line(node) + 1] += nbytes
            changes[last + 1] -= nbytes
    return changes.cumsum()


def _cuts(crossing: Bytes, before: Bytes, count: int) -> list[int]:
    """The narrowest place near each of the lines that share the kept bytes equally."""
    shares = before[-1] * (np.arange(count) + 0.5) / count
    edges = np.searchsorted(before, shares).tolist()
    windows = ((low, high) for low, high in pairwise(edges) if low < high)
    cuts = (low + int(crossing[low:high].argmin()) for low, high in windows)
    return [cut for cut in cuts if crossing[cut] < _UNCUT]


class _Recomputation:
    """Makes every node anew, in the order of work. Lines from `turn` on read the second copies."""

    def __init__(self, graph: Graph, cuts: Sequence[int], turn: int) -> None:
        self._old, self._turn = graph, turn
        self._made: dict[Node, Node] = {node: node for node in graph.inputs}
        self._again: dict[Node, Node] = {}
        self._free: set[Node] = set(graph.inputs)  # views of inputs, and formulas of constants
        segments = {node: bisect.bisect_right(cuts, _line(node)) for node in graph.nodes}
        kept = {*graph.outputs, *graph.effects}
        for node in graph.nodes:
            is_view = node.op in MOVEMENT and node.sources[0] in self._free
            if is_view or not node.sources:
                self._free.add(node)
            elif node.sources[0].op is Op.COLLECTIVE:  # its devices would all have to repeat it
                kept.add(node)
            if _line(node) < turn:
                crossing = (x for x in node.sources if segments[x] != segments[node])
                kept.update(_base(x) for x in crossing)
        self._segments = {
            node: segment
            for node, segment in segments.items()
            if segment < len(cuts) and node not in self._free and _base(node) not in kept
        }
        self._wanted: dict[int, list[Node]] = {}
        for node in graph.nodes:
            for source in node.sources if _line(node) >= turn else ():
                if source in self._segments:
                    self._wanted.setdefault(self._segments[source], []).append(source)

    def graph(self) -> Graph:
        old, made = self._old, self._made
        for node in old.nodes:
            if node not in made:
                find = self._late if _line(node) >= self._turn else made.__getitem__
                made[node] = node.over(list(map(find, node.sources)))
        outputs, effects = (tuple(made[x] for x in some) for some in (old.outputs, old.effects))
        return replace(old, outputs=outputs, effects=effects)

    def _late(self, node: Node) -> Node:
        if node in self._segments and node not in self._again:
            self._repeat(self._segments[node])
        return self._again[node] if node in self._segments else self._made[node]

    def _repeat(self, segment: int) -> None:
        """Each copy leads back to a fence, or the compiler would merge it with its original."""
        fences: dict[Node, Node] = {}

        def inside(node: Node) -> bool:
            return self._segments.get(node) == segment

        def fenced(node: Node) -> Node:
            if node not in fences and node.op in MOVEMENT:
                fences[node] = node.over([fenced(node.sources[0])])
            elif node not in fences:
                fences[node] = self._made[node].copy(Copy("fence", segment))
            return fences[node]

        for node in ancestors(self._wanted[segment], lambda node: filter(inside, node.sources)):
            apart = {x for x in node.sources if not inside(x) and x not in self._free}
            if all(x in self._free for x in node.sources):
                inputs = [x for x in node.sources if _base(x).op is Op.INPUT]
                apart.update(sorted(inputs, key=lambda x: _base(x).nbytes)[:1])
            sources = (
                self._again[x] if inside(x) else fenced(x) if x in apart else self._made[x]
                for x in node.sources
            )
            self._again[node] = node.over(list(sources))


def _base(node: Node) -> Node:
    while node.op in MOVEMENT:
        node = node.sources[0]
    return node

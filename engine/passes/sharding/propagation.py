"""Giving every node a placement, with a SHARD wherever a user needs another. Shapes stay whole.

Each node follows a source that is split, whichever leaves the fewest bytes to exchange. A mesh's
axes are settled one after the other. To the later, an exchange along the earlier is just a copy.
"""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Sequence

from engine.base.opcodes import ELEMENTWISE, IDENTITIES, MOVEMENT, Op
from engine.base.placement import (
    REPLICATED,
    SUMMED,
    Partial,
    Placement,
    Sharding,
    Split,
    alike,
    independent,
    replicated,
)
from engine.graph.flat import uncomputed
from engine.graph.node import Node, ancestors, is_at_hand
from engine.graph.placing import placement_of
from engine.passes.sharding.rules import RESULT, Strategy, following, is_additive

LARGE = 64 << 10  # bytes
# A weak split is kept through what an optimizer does, and gathered for all else.
_KEEP_WEAK = (ELEMENTWISE | MOVEMENT | {Op.REDUCE, Op.DENSE, Op.SHARD}) - {Op.EXPAND}
_CHEAP = ELEMENTWISE | MOVEMENT | {Op.GATHER}
_DEEPEST = 200  # cheap nodes that are made again for one part; random numbers take about 120


class Propagation:
    """`inputs` are the original graph's nodes at hand. An INPUT's arg is its position there.

    A SHARD's arg is the one axis along which it lies otherwise than its source.
    """

    def __init__(self, outputs: Sequence[Node]) -> None:
        self.shardings: dict[Node, Sharding] = {}
        self.whole = replicated(outputs[0].device)
        self.outputs, nodes = list(outputs), uncomputed(outputs)
        self.inputs = list(filter(is_at_hand, nodes))
        promised = [placement_of(node) or self.whole for node in outputs]
        for axis in reversed(range(len(self.whole))):
            along = _Axis(self, axis, nodes)
            pairs = zip(self.outputs, promised, strict=True)
            self.outputs = [along.result(node, sharding[axis]) for node, sharding in pairs]
            self.order = nodes = sorted(ancestors(self.outputs), key=self._turn)

    def change(self, node: Node) -> tuple[Placement, Placement]:
        """What a SHARD has, and what it makes of that."""
        return self.shardings[node.sources[0]][node.arg], self.shardings[node][node.arg]

    def stamp(self) -> int:
        """Equal on all ranks that are about to make the same exchanges. 0 if there are none."""
        moves = ((x, *self.change(x)) for x in self.order if x.op is Op.SHARD and x.numel)
        exchanges = [
            (x.arg, x.shape, x.dtype.name, have, wanted)
            for x, have, wanted in moves
            if have != REPLICATED and not alike(have, wanted)
        ]
        return zlib.crc32(repr(exchanges).encode()) + 1 if exchanges else 0

    def _turn(self, node: Node) -> tuple[int, int]:
        """A partial value is combined as soon as it exists."""
        combines = _is_move(node) and isinstance(self.change(node)[0], Partial)
        return (node.sources[0] if combines else node).serial, node.serial


def _is_move(node: Node) -> bool:
    """Whether it is one of the SHARDs that are made here, and not the program's own."""
    return node.op is Op.SHARD and isinstance(node.arg, int)


class _Axis:
    """Makes the nodes anew, placed along one axis. The axes after it are settled."""

    def __init__(self, whole: Propagation, axis: int, nodes: Sequence[Node]) -> None:
        self._shardings, self._axis, self._whole = whole.shardings, axis, whole.whole
        self._converted: dict[tuple[Node, Placement], Node] = {}
        self._origins: dict[Node, Node] = {}  # the same value, as it lay before
        self._totals: set[Node] = set()  # stored sums of a term on each device, and what is added
        self._same = same = dict[Node, Node]()
        for node in nodes:
            is_alias = node.op in IDENTITIES and node.buffer is None
            same[node] = same[node.sources[0]] if is_alias else node
        originals = [node for node, first in same.items() if node is first]
        used = (x for node in originals if not is_at_hand(node) for x in node.sources)
        uses = Counter(same[x] for x in (*whole.outputs, *used))
        positions = {node: n for n, node in enumerate(whole.inputs)}
        self._made = made = dict[Node, Node]()
        for node in originals:
            if is_at_hand(node):
                made[node] = self._input(node, positions.get(node, node.arg))
            else:
                sources = [same[source] for source in node.sources]
                alone = all(uses[source] == 1 for source in sources)
                made[node] = self._place(node, [made[source] for source in sources], alone)

    def result(self, output: Node, promised: Placement) -> Node:
        """It stays partial only if it was asked for so."""
        node = self._made[self._same[output]]
        if promised == SUMMED:
            return self._convert(node, SUMMED)
        return self._convert(node, REPLICATED) if isinstance(self._of(node), Partial) else node

    def _of(self, node: Node) -> Placement:
        return self._shardings[node][self._axis]

    def _input(self, like: Node, position: int) -> Node:
        node = Node(Op.INPUT, (), position, like.shape, like.dtype, like.device)
        self._shardings[node] = self._shardings.get(like) or placement_of(like) or self._whole
        if self._of(node) == SUMMED:
            self._totals.add(node)
        return node

    def _note(self, node: Node, like: Node, placement: Placement) -> Node:
        others, axis = self._shardings.get(like, self._whole), self._axis
        self._shardings[node] = (*others[:axis], placement, *others[axis + 1 :])
        return node

    def _make(self, like: Node, sources: Sequence[Node], placement: Placement) -> Node:
        return self._note(like.over(sources), like, placement)

    def _following(
        self, node: Node, sources: Sequence[Node], position: int, split: Split
    ) -> Strategy | None:
        """Unless it would cut across a split along a settled axis."""
        strategy = following(node, position, split)
        wanted = zip((*sources, node), (*strategy[0], strategy[1]), strict=True) if strategy else ()
        for each, placement in wanted:
            settled = self._shardings.get(each, ())[self._axis + 1 :]
            if not all(independent(placement, other) for other in settled):
                return None
        return strategy

    def _is_additive(self, node: Node) -> bool:
        if _is_move(node):
            have = self._shardings[node.sources[0]][node.arg]
            return have == SUMMED or not isinstance(have, Partial)
        return is_additive(node)

    def _place(self, node: Node, sources: Sequence[Node], alone: bool) -> Node:
        """`alone` says that nothing else uses the sources, and so would combine them anyway."""
        if node.op is Op.SHARD and not _is_move(node):
            wanted = node.arg[self._axis]
            moved = self._shard(self._convert(sources[0], wanted), wanted)
            return self._make(node, [moved], wanted) if self._axis else moved
        if node.op is Op.ADD and not self._totals.isdisjoint(sources):
            self._totals.add(total := self._make(node, list(map(self._term, sources)), SUMMED))
            return total
        have = list(map(self._of, sources))
        if alone and set(have) == {SUMMED} and self._is_additive(node):
            return self._make(node, sources, SUMMED)
        splits = [(n, x) for n, x in enumerate(have) if isinstance(x, Split)]
        strong = [(n, x) for n, x in splits if not x.weak]
        leaders = strong or (splits if node.op in _KEEP_WEAK else [])
        needed, result = min(
            filter(None, (self._following(node, sources, *leader) for leader in leaders)),
            key=lambda strategy: _cost(node, have, strategy),
            default=Strategy([REPLICATED] * len(sources), REPLICATED),
        )
        return self._make(node, list(map(self._convert, sources, needed)), result)

    def _unconverted(self, node: Node) -> Node:
        while node in self._origins:
            node = self._origins[node]
        return node

    def _term(self, node: Node) -> Node:
        """The value as a sum. If it was one before it was combined, nothing is exchanged."""
        if (node := self._unconverted(node)).op is Op.DIV:  # as by a loss scale
            dividend, divisor = map(self._unconverted, node.sources)
            if self._of(dividend) == SUMMED:
                return self._make(node, [dividend, self._convert(divisor, REPLICATED)], SUMMED)
        return self._convert(node, SUMMED)

    def _shard(self, node: Node, placement: Placement) -> Node:
        if self._of(node) == placement:
            return node
        self._origins[moved := node.derive(Op.SHARD, self._axis, node.shape)] = node
        return self._note(moved, node, placement)

    def _convert(self, node: Node, wanted: Placement, depth: int = 0) -> Node:
        have = self._of(node)
        if alike(have, wanted):
            return node
        if isinstance(have, Split) and wanted != REPLICATED:
            return self._shard(self._convert(node, REPLICATED), wanted)
        if isinstance(have, Partial) and isinstance(wanted, Partial):
            return self._shard(self._convert(node, REPLICATED), wanted)
        if isinstance(have, Split) and have.weak and node.nbytes >= LARGE:
            return self._shard(node, wanted)  # anew for each user, so that none keeps it for long
        if (node, wanted) not in self._converted:
            self._converted[node, wanted] = self._remade(node, wanted, depth) or self._shard(
                node, wanted
            )
        return self._converted[node, wanted]

    def _remade(self, node: Node, wanted: Placement, depth: int) -> Node | None:
        """A part of a cheap replicated value, from parts of its sources and never whole."""
        if self._of(node) != REPLICATED or node.op not in _CHEAP or depth > _DEEPEST:
            return None
        if not isinstance(wanted, Split):
            return None
        if not (strategy := self._following(node, node.sources, RESULT, wanted)):
            return None
        sources = []
        for source, placement in zip(node.sources, strategy.sources, strict=True):
            sources.append(self._convert(source, placement, depth + 1))
        self._origins[part := self._make(node, sources, wanted)] = node
        return part


def _cost(node: Node, have: Sequence[Placement], strategy: Strategy) -> int:
    """About the bytes that each device sends."""
    total = 2 * node.nbytes if isinstance(strategy.result, Partial) else 0
    for source, old, new in zip(node.sources, have, strategy.sources, strict=True):
        if old != REPLICATED and not alike(old, new):
            total += source.nbytes * (2 if isinstance(old, Partial) and new == REPLICATED else 1)
    return total


def natural_placement(node: Node) -> Sharding:
    """How the node would lie if it were computed now."""
    propagation = Propagation([node])
    return propagation.shardings[propagation.outputs[0]]

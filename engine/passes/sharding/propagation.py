"""Giving every node a placement, with a SHARD wherever a user needs another. Shapes stay whole.

Each node follows a source that is split, whichever leaves the fewest bytes to exchange.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from engine.base.opcodes import ELEMENTWISE, IDENTITIES, MOVEMENT, Op
from engine.base.placement import REPLICATED, Partial, Placement, Split, alike
from engine.graph.flat import uncomputed
from engine.graph.node import Node, ancestors, is_at_hand
from engine.graph.placing import placement_of
from engine.passes.sharding.rules import RESULT, Strategy, following, is_additive

LARGE = 64 << 10  # bytes
# A weak split is kept through what an optimizer does, and gathered for all else.
_KEEP_WEAK = (ELEMENTWISE | MOVEMENT | {Op.REDUCE, Op.DENSE}) - {Op.EXPAND}
_CHEAP = ELEMENTWISE | MOVEMENT | {Op.GATHER}
_DEEPEST = 200  # cheap nodes that are made again for one part; random numbers take about 120


class Propagation:
    """`inputs` are the original graph's nodes at hand. An INPUT's arg is its position there."""

    def __init__(self, outputs: Sequence[Node]) -> None:
        self.inputs: list[Node] = []
        self.placements: dict[Node, Placement] = {}
        self._converted: dict[tuple[Node, Placement], Node] = {}
        same: dict[Node, Node] = {}
        for node in uncomputed(outputs):
            is_alias = node.op in IDENTITIES and node.buffer is None
            same[node] = same[node.sources[0]] if is_alias else node
        originals = [node for node, first in same.items() if node is first]
        computed = [node for node in originals if not is_at_hand(node)]
        uses = Counter(same[x] for x in (*outputs, *(x for n in computed for x in n.sources)))
        made: dict[Node, Node] = {}
        for node in originals:
            if is_at_hand(node):
                draft = Node(Op.INPUT, (), len(self.inputs), node.shape, node.dtype, node.device)
                made[node] = self._make(draft, (), placement_of(node) or REPLICATED)
                self.inputs.append(node)
            else:
                sources = [same[source] for source in node.sources]
                alone = all(uses[source] == 1 for source in sources)
                made[node] = self._place(node, [made[source] for source in sources], alone)
        self.outputs = [self._settled(made[same[node]]) for node in outputs]

    def order(self) -> list[Node]:
        """The nodes that are needed. A partial value is combined as soon as it exists."""

        def turn(node: Node) -> tuple[int, int]:
            combines = node.op is Op.SHARD and isinstance(self.placements[node.sources[0]], Partial)
            return (node.sources[0] if combines else node).serial, node.serial

        return sorted(ancestors(self.outputs), key=turn)

    def _make(self, like: Node, sources: Sequence[Node], placement: Placement) -> Node:
        self.placements[node := like.over(sources)] = placement
        return node

    def _settled(self, node: Node) -> Node:
        is_partial = isinstance(self.placements[node], Partial)
        return self._convert(node, REPLICATED) if is_partial else node

    def _place(self, node: Node, sources: Sequence[Node], alone: bool) -> Node:
        """`alone` says that nothing else uses the sources, and so would combine them anyway."""
        if node.op is Op.SHARD:
            return self._shard(self._convert(sources[0], node.arg), node.arg)
        have = [self.placements[source] for source in sources]
        if alone and is_additive(node) and set(have) == {Partial(Op.ADD)}:
            return self._make(node, sources, have[0])
        splits = [(n, x) for n, x in enumerate(have) if isinstance(x, Split)]
        strong = [(n, x) for n, x in splits if not x.weak]
        leaders = strong or (splits if node.op in _KEEP_WEAK else [])
        strategies = filter(None, (following(node, *leader) for leader in leaders))
        wanted, result = min(
            strategies,
            key=lambda strategy: _cost(node, have, strategy),
            default=Strategy([REPLICATED] * len(sources), REPLICATED),
        )
        return self._make(node, list(map(self._convert, sources, wanted)), result)

    def _shard(self, node: Node, placement: Placement) -> Node:
        if self.placements[node] == placement:
            return node
        return self._make(node.derive(Op.SHARD, None, node.shape), [node], placement)

    def _convert(self, node: Node, wanted: Placement, depth: int = 0) -> Node:
        have = self.placements[node]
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
        if self.placements[node] != REPLICATED or node.op not in _CHEAP or depth > _DEEPEST:
            return None
        if not (isinstance(wanted, Split) and (strategy := following(node, RESULT, wanted))):
            return None
        sources = []
        for source, placement in zip(node.sources, strategy.sources, strict=True):
            sources.append(self._convert(source, placement, depth + 1))
        return self._make(node, sources, wanted)


def _cost(node: Node, have: Sequence[Placement], strategy: Strategy) -> int:
    """About the bytes that each device sends."""
    total = 2 * node.nbytes if isinstance(strategy.result, Partial) else 0
    for source, old, new in zip(node.sources, have, strategy.sources, strict=True):
        if old != REPLICATED and not alike(old, new):
            total += source.nbytes * (2 if isinstance(old, Partial) and new == REPLICATED else 1)
    return total


def natural_placement(node: Node) -> Placement:
    """How the node would lie if it were computed now."""
    propagation = Propagation([node])
    return propagation.placements[propagation.outputs[0]]

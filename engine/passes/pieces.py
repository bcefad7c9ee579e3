"""Computing a huge temporary a few rows at a time, where all that is made of it is small.

A language model's logits are one: each piece goes through the loss and its gradient before the next
is computed. The gradient of an attention's bias, before its sum over the batch, is another. Pieces
follow the same rules as the parts of a group's devices, so no formula of a loss is known here.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from engine.base.dtypes import widened
from engine.base.expr import ceil_div
from engine.base.opcodes import ELEMENTWISE, MOVEMENT, Op
from engine.base.placement import Partial, Placement, Split, local_shape
from engine.graph.arguments import Copy
from engine.graph.movement import concatenate, reshape
from engine.graph.node import Node, ancestors, apply
from engine.passes.graph import DEVICE, Graph, Rewriter
from engine.passes.options import Options
from engine.passes.sharding.collectives import part_of
from engine.passes.sharding.rules import RESULT, Strategy, following
from engine.passes.storage import is_unrolled


class Limits(NamedTuple):
    nbytes: int  # that a piece may have
    rows: int  # the fewest that keep a product efficient
    summed_rows: int  # and that repay adding to a weight's gradient once for each piece


LIMITS = {False: Limits(32 << 20, 256, 512), True: Limits(256 << 20, 1024, 8192)}  # by `simt`
_MOST_PIECES = 16
_Part = tuple[Node, Placement]
_REMADE = ELEMENTWISE | MOVEMENT | {Op.GATHER, Op.SCATTER, Op.REDUCE}


def compute_in_pieces(graph: Graph, options: Options) -> Graph:
    limits = LIMITS[options.target.simt]
    seeds = [node for node in graph.nodes if _is_seed(node) and _huge(node)[1] > limits.nbytes]
    if seeds:  # logits are what a softmax is taken of
        peaks = (x for x in graph.nodes if x.op is Op.REDUCE and x.arg.combine is Op.MAX)
        softened = _leading_to(peaks) & _leading_to(x for x in graph.nodes if x.op is Op.EXP)
        seeds = [node for node in seeds if node.op is Op.ATTENTION or node in softened]
    while seeds:
        late = {graph.inputs[number] for number in options.late}
        regions = filter(None, (_region(graph, seeds, x, limits, late) for x in _dims(seeds[0])))
        if not (region := max(regions, key=_merit, default=None)):
            seeds.pop(0)
            continue
        graph = (pieces := _Pieces(region)).graph(graph)
        seeds = [pieces.new.made[seed] for seed in seeds if seed not in region.seeds]
        seeds = list(filter(_is_seed, seeds))
    return graph


def _merit(region: _Region) -> tuple[int, bool]:
    """Attention's heads can each finish their part of a bias's gradient, and its batch cannot."""
    return region.count, not region.sums


def _is_seed(node: Node) -> bool:
    """A backward pass that gives a bias's gradient, or a linear layer that widens its input."""
    if node.op is Op.ATTENTION:
        operands, _ = node.arg.parts(node.sources)
        width = max(operands.key.shape[3], operands.value.shape[3])
        return node.arg.to_bias and min(operands.pairs[2:]) >= 4 * width  # or else all are as large
    if node.op is not Op.CONTRACT or node.arg.windows or node.ndim < 2 or not node.numel:
        return False
    shared = set(node.arg.left) & set(node.arg.right)
    sizes = dict(zip(node.arg.right, node.sources[1].shape, strict=True))
    depth = math.prod(sizes[label] for label in shared)
    return not shared & set(node.arg.result) and node.shape[-1] >= 2 * depth


def _leading_to(ends: Iterable[Node]) -> set[Node]:
    return set(ancestors(ends, lambda node: node.sources if node.op in _REMADE else ()))


def _is_widened(node: Node) -> bool:
    """A piece is better cut from its source, which has fewer bytes."""
    while node.op is Op.RESHAPE:
        node = node.sources[0]
    return node.op is Op.CAST and node.nbytes > node.sources[0].nbytes


def _huge(seed: Node) -> tuple[int, int]:
    """The elements and the bytes of its temporary."""
    if seed.op is not Op.ATTENTION:
        return seed.numel, seed.nbytes
    operands, _ = seed.arg.parts(seed.sources)
    return (count := math.prod(operands.pairs)), count * operands.query.dtype.itemsize


def _dims(seed: Node) -> range:
    return range(2 if seed.op is Op.ATTENTION else seed.ndim - 1)


def _region(
    graph: Graph, seeds: list[Node], dim: int, limits: Limits, late: set[Node]
) -> _Region | None:
    """For the first seed, in as many pieces along `dim` as pay."""
    seed, (numel, nbytes) = seeds[0], _huge(seeds[0])
    is_product = seed.op is Op.CONTRACT
    size = (seed if is_product else seed.sources[0]).shape[dim]
    rows = numel // seed.shape[-1] if is_product else 0

    def tried(least_rows: int) -> _Region | None:
        count = min(size, _MOST_PIECES, ceil_div(nbytes, limits.nbytes))
        if (count := min(count, rows // least_rows) if is_product else count) < 2:
            return None
        unit = math.gcd(size, 128) if size >= 128 * count else 1
        region = _Region(graph, [seed], split := Split.even(dim, size, count, unit), numel, late)
        if others := [x for x in seeds[1:] if x.shape == seed.shape and region.reads(x)]:
            region = _Region(graph, [seed, *others], split, numel, late)  # teacher and student
        return region if region.is_closed else None

    region = tried(limits.rows)
    if region and any(x.op is Op.CONTRACT for x in region.sums):
        region = tried(limits.summed_rows)
    if not region:
        return None
    kept = nbytes // region.count + sum(x.numel * widened(x.dtype).itemsize for x in region.sums)
    saves = kept - sum(x.nbytes for x in region.sums) <= 0.75 * nbytes
    return region if saves else None


class _Region:
    """The huge nodes that follow from some seeds, and the small ones at which they end.

    A node's round counts how often, on the way to it, all the pieces of something were needed at
    once. That is so where a row's gradient depends on the other rows' losses. What follows
    the first use of a `late` input has rounds of its own, as nothing earlier may wait for that.
    """

    def __init__(
        self, graph: Graph, seeds: list[Node], split: Split, numel: int, late: set[Node]
    ) -> None:
        self.seeds, self.count, self._least = seeds, len(split.lengths), numel // 2
        self.huge: set[Node] = set()
        self.exits: list[Node] = []
        self.strategies: dict[Node, Strategy] = {}  # of the nodes that can be computed in pieces
        self.rounds: dict[Node, int] = {}  # in which each is computed
        self._ready: dict[Node, int] = {}  # and from which it can be used
        self.is_closed, exchanged = True, 0
        self._first = 0  # round, of the nodes from here on
        for node in graph.nodes:
            if not late.isdisjoint(node.sources):
                self._first, late = max(self.rounds.values(), default=-1) + 1, set()
            if node in seeds:
                self._enter(node, following(node, RESULT, split), self._first, is_huge=True)
                self.is_closed &= node in self.strategies and not self._earlier(node)
            elif self._earlier(node):
                self._follow(node)
            if node.op is Op.COLLECTIVE:  # they keep their order
                exchanged = self._ready[node] = max(exchanged, self._ready.get(node, 0))
        self.is_closed &= self.huge.isdisjoint((*graph.outputs, *graph.effects))

    @property
    def sums(self) -> list[Node]:
        return [x for x in self.exits if isinstance(self.strategies[x].result, Partial)]

    def is_large(self, node: Node) -> bool:
        return node.numel > self._least

    def is_remade(self, node: Node) -> bool:
        """Whether it is cheap work on large values, or a widening, which each piece does itself."""
        is_cheap = node.op in _REMADE and node not in self.exits
        return is_cheap and (_is_widened(node) or any(map(self.is_large, (node, *node.sources))))

    def split_of(self, node: Node) -> Split | None:
        result = self.strategies[node].result if node in self.strategies else None
        return result if isinstance(result, Split) else None

    def reads(self, seed: Node) -> bool:
        def large(node: Node) -> Iterator[Node]:
            return filter(self.is_large, () if node.op is Op.CONTRACT else node.sources)

        return seed in ancestors(self.huge, large)

    def _earlier(self, node: Node) -> list[Node]:
        return [source for source in node.sources if source in self._ready]

    def _follow(self, node: Node) -> None:
        turn = max(self._first, *(self._ready[source] for source in self._earlier(node)))
        pieces = [
            (position, split)
            for position, x in enumerate(node.sources)
            if (split := self.split_of(x)) and (x in self.huge or self._ready[x] == turn)
        ]
        if not pieces:
            self._ready[node] = turn
            return
        strategy = following(node, *pieces[0])
        if strategy and any(strategy.sources[position] != split for position, split in pieces):
            strategy = None
        if strategy and isinstance(strategy.result, Partial):
            strategy = strategy if node.op in (Op.REDUCE, Op.CONTRACT) else None
        uses_huge = not self.huge.isdisjoint(node.sources)
        self._enter(node, strategy, turn, is_huge=uses_huge and self.is_large(node))
        if uses_huge and node not in self.huge:
            self.exits.append(node)
            self.is_closed &= strategy is not None

    def _enter(self, node: Node, strategy: Strategy | None, turn: int, is_huge: bool) -> None:
        if strategy:
            self.strategies[node] = strategy
        self.rounds[node], self._ready[node] = turn, turn + (not self.split_of(node))
        if is_huge and self.split_of(node):
            self.huge.add(node)


class _Pieces:
    """Each round computes its exits piece by piece, and again the huge nodes that those need."""

    def __init__(self, region: _Region) -> None:
        self._region, self.new = region, Rewriter()

    def graph(self, old: Graph) -> Graph:
        region, new, turn = self._region, self.new, 0
        inputs = tuple(map(new.add, old.inputs))
        exchanges = [node for node in old.nodes if node.op is Op.COLLECTIVE]
        for node in old.nodes:
            new.origin = node.origin
            while node in region.exits and turn <= region.rounds[node]:
                self._round(turn, exchanges)
                turn += 1
            new.add(node)
        outputs, effects = (tuple(map(new.add, nodes)) for nodes in (old.outputs, old.effects))
        return Graph(inputs, outputs, effects, old.scalars)

    def _round(self, turn: int, exchanges: list[Node]) -> None:
        region, new = self._region, self.new
        found: dict[Node, list[Node]] = {x: [] for x in region.exits if region.rounds[x] == turn}
        needed = set(ancestors(found)) if exchanges else set()
        last = max((x.serial for x in exchanges if x in needed), default=-1)
        for exchange in exchanges:
            if exchange.serial <= last:
                new.add(exchange)
        for number in range(region.count):
            results = [region.strategies[node].result for node in found]
            own = self._piece(list(zip(found, results, strict=True)), turn, number)
            for (node, pieces), result, piece in zip(found.items(), results, own, strict=True):
                if isinstance(result, Partial):
                    piece = piece.cast(widened(piece.dtype))
                    piece = apply(result.combine, pieces.pop(), piece) if number else piece
                    # It is added now, by a product's epilogue or a kernel of its own.
                    piece = piece.copy(Copy("layout" if node.op is Op.CONTRACT else "fence"))
                elif is_unrolled(piece):  # or it would wait for its user, and keep what it sums
                    piece = piece.copy(Copy("fence"))
                pieces.append(new.add(piece))
        for node, pieces in found.items():
            split = region.split_of(node)
            new.made[node] = new.add(
                _joined(pieces, split, node) if split else pieces[0].cast(node.dtype)
            )

    def _strategy(self, node: Node, wanted: Placement, turn: int) -> Strategy | None:
        """How to compute its piece in this round, or None to cut that out of the whole."""
        region, strategy = self._region, None
        if node in region.huge or region.rounds.get(node) == turn:
            strategy = region.strategies.get(node)
        if not strategy and isinstance(wanted, Split) and region.is_remade(node):
            strategy = following(node, RESULT, wanted)
        return strategy if strategy and strategy.result == wanted else None

    def _piece(self, roots: list[_Part], turn: int, number: int) -> list[Node]:
        """All that they read is added now, so that a loss and its gradient can share a kernel."""
        needs: dict[_Part, list[_Part] | None] = {}
        pending = list(roots)
        while pending:
            if (part := pending.pop()) not in needs:
                strategy = self._strategy(*part, turn)
                sources = strategy and list(zip(part[0].sources, strategy.sources, strict=True))
                needs[part] = sources
                pending += sources or ()
        made: dict[_Part, Node] = {}
        for part in sorted(needs, key=lambda part: part[0].serial):
            piece, wanted = part
            if (sources := needs[part]) is not None:
                shape = piece.shape and local_shape(piece.shape, wanted, number)
                own = tuple(made[source] for source in sources)
                piece = Node(piece.op, own, piece.arg, shape, piece.dtype, DEVICE)
            elif isinstance(wanted, Split):
                is_small = piece.op is not Op.CONST and not self._region.is_large(piece)
                piece = part_of(piece, wanted, number)
                if is_small:  # so all pieces share their kernels, and no two rounds their products
                    piece = self.new.add(piece.copy(Copy("layout", turn)))
            made[part] = piece
        return [made[root] for root in roots]


def _joined(pieces: list[Node], split: Split, whole: Node) -> Node:
    pairs = zip(pieces, split.lengths, strict=True)
    runs = [reshape(piece, split.runs(whole.shape, length)) for piece, length in pairs]
    return reshape(concatenate(runs, split.dim + 1), whole.shape)

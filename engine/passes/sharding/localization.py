"""One device's graph, from the placed one. Every device gets the same collectives in one order.

An exchange waits in a bucket until that is full or something costly needs it, and so does the cheap
work that follows from it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from engine.base.opcodes import ELEMENTWISE, MOVEMENT, Op
from engine.base.placement import REPLICATED, Partial, Split, alike, local_shape
from engine.graph.node import Node, ancestors, apply, const, where
from engine.graph.primitives import gather, join_indices
from engine.passes.sharding.collectives import Collectives, Member, part_of
from engine.passes.sharding.propagation import LARGE, Propagation

BUCKET_BYTES = 32 << 20
_CAN_WAIT = ELEMENTWISE | MOVEMENT | {Op.SHARD}


class Localization:
    def __init__(self, whole: Propagation, member: Member) -> None:
        self._placements, self._rank = whole.placements, member.rank
        self._collectives = Collectives(member)
        self._local: dict[Node, Node] = {}
        self._buckets: dict[object, list[Node]] = {}
        self._waiting: dict[Node, object] = {}  # in which bucket
        for node in whole.order():
            if node.op not in _CAN_WAIT:
                self._force(node.sources)
            if all(source in self._local for source in node.sources):
                self._build(node)
        self._force(whole.outputs)
        locals_ = (self._local[node] for node in whole.outputs)
        self.outputs = [x.derive(Op.RESHAPE, None, x.shape) for x in locals_]  # no two are one
        self.collectives = self._collectives.nodes

    def _force(self, nodes: Sequence[Node]) -> None:
        def missing(among: Sequence[Node]) -> list[Node]:
            return [node for node in among if node not in self._local]

        left = ancestors(missing(nodes), lambda node: missing(node.sources))
        while left:
            for node in left:
                if not (node in self._local or node in self._waiting or missing(node.sources)):
                    self._build(node)
            for key in dict.fromkeys(self._waiting[node] for node in left if node in self._waiting):
                self._flush(key)
            left = missing(left)

    def _build(self, node: Node) -> None:
        placement, sources = self._placements[node], [self._local[x] for x in node.sources]
        shape = node.shape
        if node.op is not Op.ATTENTION:
            shape = local_shape(shape, placement, self._rank)
        if node.op is Op.SHARD and node.numel:
            self._move(node, sources[0])
        elif 0 in shape:
            self._local[node] = const(0, shape, node.dtype, "")
        elif node.op is Op.GATHER and isinstance(placement, Partial):
            split = cast(Split, self._placements[node.sources[0]])
            self._local[node] = _own_elements(node, sources, split, self._rank)
        else:
            self._local[node] = Node(
                node.op, (*sources,), node.arg, shape, node.dtype, "", node.origin
            )

    def _move(self, node: Node, x: Node) -> None:
        have, wanted = self._placements[node.sources[0]], self._placements[node]
        if alike(have, wanted):
            self._local[node] = x
        elif have == REPLICATED and isinstance(wanted, Split):
            self._local[node] = part_of(x, wanted, self._rank)
        elif have == REPLICATED:  # as a sum
            self._local[node] = x.full_like(0) if self._rank else x
        else:
            # Small ones are often needed at once, and must not take the large ones along.
            combine = have.combine if isinstance(have, Partial) else None
            key = self._waiting[node] = combine, type(wanted), node.dtype, node.nbytes >= LARGE
            self._buckets.setdefault(key, []).append(node)
            if sum(each.nbytes for each in self._buckets[key]) >= BUCKET_BYTES:
                self._flush(key)

    def _flush(self, key: object) -> None:
        nodes = self._buckets.pop(key)
        values = [self._local[node.sources[0]] for node in nodes]
        have = [self._placements[node.sources[0]] for node in nodes]
        wanted = [self._placements[node] for node in nodes]
        if not isinstance(first := have[0], Partial):
            shapes = [node.shape for node in nodes]
            results = self._collectives.all_gather(values, cast(list[Split], have), shapes)
        elif wanted[0] == REPLICATED:
            results = self._collectives.all_reduce(values, first.combine)
        else:
            splits = cast(list[Split], wanted)
            results = self._collectives.reduce_scatter(values, splits, first.combine)
        for node, result in zip(nodes, results, strict=True):
            self._local[node] = result
            del self._waiting[node]


def _own_elements(node: Node, sources: Sequence[Node], split: Split, rank: int) -> Node:
    """A gather along the split dimension: zeros for the indices that are another device's."""
    (base, *nodes), length = sources, split.lengths[rank]
    if not length:
        return const(0, node.shape, node.dtype, "")
    indices = join_indices(node.arg, nodes)
    index = cast(Node, indices[split.dim]) - split.bounds[rank]
    indices[split.dim] = apply(Op.MIN, apply(Op.MAX, index, 0), length - 1)
    return where((index >= 0) & (index < length), gather(base, indices), 0)

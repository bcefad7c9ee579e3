"""One device's graph, from the placed one. Every device gets the same collectives in one order.

An exchange waits in a bucket until that is full or something costly needs it, and so does the cheap
work that follows from it. Weights that are stored apart are gathered ahead of their use.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import cast

from engine.base.opcodes import ELEMENTWISE, MOVEMENT, Op
from engine.base.placement import REPLICATED, Partial, Placement, Split, alike, part_shape
from engine.graph.arguments import Copy
from engine.graph.node import Node, Shape, ancestors, apply, const, where
from engine.graph.primitives import gather, join_indices
from engine.passes.sharding.collectives import Collectives, Member, part_of, unstacked
from engine.passes.sharding.propagation import LARGE, Propagation

BUCKET_BYTES = 32 << 20
_CAN_WAIT = ELEMENTWISE | MOVEMENT | {Op.SHARD}


class Localization:
    def __init__(self, whole: Propagation, members: Sequence[Member]) -> None:
        """`members` has the device as each axis of the mesh sees it."""
        self._whole, self._shardings = whole, whole.shardings
        self._place = [member.rank for member in members]
        self.collectives: list[Node] = []
        self._axes = [Collectives(x, axis, self.collectives) for axis, x in enumerate(members)]
        self._local: dict[Node, Node] = {}
        self._buckets: dict[object, list[Node]] = {}
        self._waiting: dict[Node, object] = {}  # in which bucket
        self._gathered: dict[Node, Node] = {}  # ahead of their turn, and still stacked
        self._tables: set[Node] = set()  # all that have been gathered
        due = self._schedule(list(self._fetches()))
        for node in whole.order:
            for bucket in due.get(node, ()):
                self._force([weight.sources[0] for weight in bucket])
                self._gather(bucket)
            if node.op not in _CAN_WAIT:
                self._force(node.sources)
            if node not in self._local and all(source in self._local for source in node.sources):
                self._build(node)
        self._force(whole.outputs)
        locals_ = (self._local[node] for node in whole.outputs)
        self.outputs = [x.derive(Op.RESHAPE, None, x.shape) for x in locals_]  # no two are one

    def _fetches(self) -> Iterator[list[Node]]:
        """The gathers of weights, in buckets that are no fuller than the largest of them needs."""
        at_hand, gathers = set[Node](), []
        for node in self._whole.order:
            have, wanted = self._whole.change(node) if node.op is Op.SHARD else (REPLICATED,) * 2
            if not all(source in at_hand for source in node.sources):
                continue
            if isinstance(have, Split) and have.weak and wanted == REPLICATED:
                gathers += [node] * bool(node.numel)
            elif have == REPLICATED and (node.op in _CAN_WAIT | {Op.DENSE} or not node.sources):
                at_hand.add(node)
        room = min(BUCKET_BYTES, max(map(self._nominal_bytes, gathers), default=0))
        bucket, nbytes = list[Node](), 0
        for node in gathers:
            if bucket and (nbytes + self._nominal_bytes(node) > room or node.arg != bucket[0].arg):
                yield bucket
                bucket, nbytes = [], 0
            bucket.append(node)
            nbytes += self._nominal_bytes(node)
        if bucket:
            yield bucket

    def _schedule(self, buckets: Sequence[list[Node]]) -> dict[Node, list[list[Node]]]:
        """By the node before which they start. Weights of half its size are used beside each."""
        before = [0, *itertools.accumulate(sum(map(self._nominal_bytes, x)) for x in buckets)]
        due, start = dict[Node, list[list[Node]]](), len(buckets)
        for n in reversed(range(len(buckets))):
            enough = bisect.bisect_right(before, before[n] - (before[n + 1] - before[n]) // 2) - 1
            start = max(min(start, enough, n - 1), 0)
            due.setdefault(buckets[start][0], []).insert(0, buckets[n])
        return due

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
        sharding, sources = self._shardings[node], [self._local[x] for x in node.sources]
        shape = node.shape
        if node.op is not Op.ATTENTION:
            shape = part_shape(shape, sharding, self._place)
        if node.op is Op.SHARD and node.numel:
            self._move(node, sources[0])
        elif 0 in shape:
            self._local[node] = const(0, shape, node.dtype, "")
        elif node.op is Op.GATHER and any(isinstance(x, Partial) for x in sharding):
            along = zip(sharding, self._shardings[node.sources[0]], self._place, strict=True)
            splits = [(cast(Split, x), rank) for own, x, rank in along if isinstance(own, Partial)]
            self._local[node] = _own_elements(node, shape, sources, splits)
        else:
            self._local[node] = Node(
                node.op, (*sources,), node.arg, shape, node.dtype, "", node.origin
            )
        if node.op is Op.GATHER and node.sources[0] in self._tables and 0 not in shape:
            self._local[node] = self._local[node].copy(Copy("layout"))  # so that the table can go

    def _line_shape(self, node: Node, place: Sequence[int]) -> Shape:
        """What the devices along a SHARD's axis have of it between them."""
        others = [REPLICATED if n == node.arg else x for n, x in enumerate(self._shardings[node])]
        return part_shape(node.shape, tuple(others), place)

    def _nominal_bytes(self, node: Node) -> int:
        """Those of the first device's line, as all devices must fill their buckets alike."""
        return math.prod(self._line_shape(node, [0] * len(self._place))) * node.dtype.itemsize

    def _line_split(self, node: Node, placement: Placement) -> Split:
        """The split, of a SHARD's `_line_shape`."""
        split = cast(Split, placement)
        for axis, other in enumerate(self._shardings[node]):
            if axis != node.arg and isinstance(other, Split):
                split = split.within(other, self._place[axis])
        return split

    def _move(self, node: Node, x: Node) -> None:
        (have, wanted), rank = self._whole.change(node), self._place[node.arg]
        if node in self._gathered:
            self._take_gathered(node)
        elif alike(have, wanted):
            self._local[node] = x
        elif have == REPLICATED and isinstance(wanted, Split):
            part = part_of(x, self._line_split(node, wanted), rank) if x.numel else None
            self._local[node] = part or self._empty(node)
        elif have == REPLICATED:  # as a sum
            self._local[node] = x.full_like(0) if rank else x
        else:
            # Small ones are often needed at once, and must not take the large ones along.
            combine = have.combine if isinstance(have, Partial) else None
            is_large = self._nominal_bytes(node) >= LARGE
            key = self._waiting[node] = node.arg, combine, type(wanted), node.dtype, is_large
            self._buckets.setdefault(key, []).append(node)
            if sum(map(self._nominal_bytes, self._buckets[key])) >= BUCKET_BYTES:
                self._flush(key)

    def _empty(self, node: Node) -> Node:
        return const(0, part_shape(node.shape, self._shardings[node], self._place), node.dtype, "")

    def _held(self, nodes: Sequence[Node]) -> list[Node]:
        """Those of which this device's line has anything to exchange. The rest are done."""
        held = []
        for node in nodes:
            if 0 in self._line_shape(node, self._place):
                self._local[node] = self._empty(node)
            else:
                held.append(node)
        return held

    def _gather(self, bucket: Sequence[Node]) -> None:
        if nodes := self._held(bucket):
            parts = [self._local[node.sources[0]] for node in nodes]
            splits = [self._line_split(node, self._whole.change(node)[0]) for node in nodes]
            stacks = self._axes[nodes[0].arg].all_gather(parts, splits)
            self._gathered.update(zip(nodes, stacks, strict=True))

    def _take_gathered(self, node: Node) -> None:
        split = self._line_split(node, self._whole.change(node)[0])
        shape = self._line_shape(node, self._place)
        self._tables.add(node)
        self._local[node] = unstacked(self._gathered.pop(node), split, shape)

    def _flush(self, key: object) -> None:
        bucket = self._buckets.pop(key)
        for node in bucket:
            del self._waiting[node]
        if not (nodes := self._held(bucket)):
            return
        (have, wanted), axis = self._whole.change(nodes[0]), self._axes[nodes[0].arg]
        if not isinstance(have, Partial):
            self._gather(nodes)
            for node in nodes:
                self._take_gathered(node)
            return
        values = [self._local[node.sources[0]] for node in nodes]
        if wanted == REPLICATED:
            results = axis.all_reduce(values, have.combine)
        else:
            splits = [self._line_split(node, self._whole.change(node)[1]) for node in nodes]
            results = axis.reduce_scatter(values, splits, have.combine)
        self._local.update(zip(nodes, results, strict=True))


def _own_elements(
    node: Node, shape: Shape, sources: Sequence[Node], splits: Sequence[tuple[Split, int]]
) -> Node:
    """A gather along split dimensions: zeros for the indices that are another device's."""
    base, *nodes = sources
    if not base.numel:
        return const(0, shape, node.dtype, "")
    indices, tests = join_indices(node.arg, nodes), []
    for split, rank in splits:
        index, length = cast(Node, indices[split.dim]) - split.bounds[rank], split.lengths[rank]
        indices[split.dim] = apply(Op.MIN, apply(Op.MAX, index, 0), length - 1)
        tests.append((index >= 0) & (index < length))
    return where(functools.reduce(Node.__and__, tests), gather(base, indices), 0)

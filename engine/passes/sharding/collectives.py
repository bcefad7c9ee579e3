"""Moving values between placements, as one device's graph. Each function takes a whole bucket.

Reductions go round a ring: a device adds what it receives to its own chunk, in an ordinary kernel,
and sends the sum on. Where the link reduces by itself, as NCCL does, it is left to that.
"""

from __future__ import annotations

from collections.abc import Sequence, Set
from typing import NamedTuple

from engine.base.dtypes import DType, int32
from engine.base.expr import ceil_div
from engine.base.opcodes import Op
from engine.base.placement import Sharding, Split, local_shape
from engine.graph.arguments import Copy
from engine.graph.movement import concatenate, move_dim, reshape, take
from engine.graph.node import Node, Shape, apply
from engine.kernels.routine import Collective


class Member(NamedTuple):
    """A device, among those with which it exchanges along one axis of the mesh."""

    rank: int
    devices: int
    sums: Set[DType]  # the dtypes that its link adds up


def part_of(x: Node, split: Split, rank: int) -> Node:
    runs = reshape(x, split.runs(x.shape, split.bounds[-1]))
    part = take(runs, split.dim + 1, split.bounds[rank], split.lengths[rank])
    return reshape(part, local_shape(x.shape, split, rank))


def own_part(x: Node, sharding: Sharding, place: Sequence[int]) -> Node:
    """What the device at that place in the mesh has of a whole value."""
    taken: list[tuple[Split, int]] = []
    for split, rank in zip(sharding, place, strict=True):
        if isinstance(split, Split):
            for earlier in taken:
                split = split.within(*earlier)
            x = part_of(x, split, rank)
            taken.append((split, rank))
    return x


def _stacked(x: Node, split: Split) -> Node:
    """Every device's part along a new first dimension, padded to the longest."""
    lengths, dim = split.lengths, split.dim + 1
    runs = reshape(x, split.runs(x.shape, split.bounds[-1]))
    if len(set(lengths)) > 1:
        parts = (take(runs, dim, *pair) for pair in zip(split.bounds, lengths, strict=False))
        runs = concatenate([take(part, dim, 0, max(lengths)) for part in parts], dim)
    return move_dim(reshape(runs, split.runs(x.shape, len(lengths), max(lengths))), dim, 0)


def unstacked(stack: Node, split: Split, shape: Shape) -> Node:
    lengths, dim = split.lengths, split.dim + 1
    runs = reshape(move_dim(stack, 0, dim), split.runs(shape, len(lengths) * max(lengths)))
    if len(set(lengths)) > 1:
        parts = [take(runs, dim, r * max(lengths), n) for r, n in enumerate(lengths) if n]
        runs = concatenate(parts, dim)
    return reshape(runs, shape)


def _chunk(stack: Node, number: int) -> Node:
    return reshape(take(stack, 0, number % stack.shape[0], 1), stack.shape[1:])


class Collectives:
    def __init__(self, member: Member, axis: int, nodes: list[Node]) -> None:
        """Each joins `nodes`. All must run, as the others may need what this device does not."""
        self.member, self._axis, self._nodes = member, axis, nodes

    def _exchange(self, kind: str, operands: Sequence[Node], shapes: Sequence[Shape]) -> list[Node]:
        results = tuple((shape, x.dtype) for shape, x in zip(shapes, operands, strict=True))
        spec = Collective(kind, results, len(self._nodes), self._axis, self.member.devices)
        self._nodes.append(node := Node(Op.COLLECTIVE, tuple(operands), spec, (), int32, ""))
        return [Node(Op.RESULT, (node,), n, *result, "") for n, result in enumerate(results)]

    def _is_native(self, values: Sequence[Node], combine: Op) -> bool:
        return combine is Op.ADD and values[0].dtype in self.member.sums

    def _gathered(self, chunks: Sequence[Node]) -> list[Node]:
        return self._exchange(
            "all_gather", chunks, [(self.member.devices, *x.shape) for x in chunks]
        )

    def _scattered(self, stacks: Sequence[Node], combine: Op) -> list[Node]:
        """This device's chunk of each stack, combined over all the devices."""
        shapes, (rank, count, _) = [x.shape[1:] for x in stacks], self.member
        if self._is_native(stacks, combine):
            return self._exchange("reduce_scatter", stacks, shapes)
        totals = [_chunk(stack, rank - 1) for stack in stacks]
        for step in range(2, count + 1):
            pairs = zip(self._exchange("shift", totals, shapes), stacks, strict=True)
            totals = [apply(combine, got, _chunk(stack, rank - step)) for got, stack in pairs]
        return [x.copy(Copy("fence")) for x in totals]  # added now, so that the stacks can go

    def all_reduce(self, values: Sequence[Node], combine: Op) -> list[Node]:
        if self._is_native(values, combine):
            return self._exchange("all_reduce", values, [x.shape for x in values])
        count, stacks = self.member.devices, []
        for x in values:
            length = ceil_div(x.numel, count)
            padded = take(reshape(x, (x.numel,)), 0, 0, count * length)
            stacks.append(reshape(padded, (count, length)))
        pairs = zip(self._gathered(self._scattered(stacks, combine)), values, strict=True)
        return [reshape(take(reshape(y, (y.numel,)), 0, 0, x.numel), x.shape) for y, x in pairs]

    def reduce_scatter(
        self, values: Sequence[Node], splits: Sequence[Split], combine: Op
    ) -> list[Node]:
        chunks, rank = self._scattered(list(map(_stacked, values, splits)), combine), self.member[0]
        return [
            reshape(
                take(y, split.dim + 1, 0, split.lengths[rank]), local_shape(x.shape, split, rank)
            )
            for y, x, split in zip(chunks, values, splits, strict=True)
        ]

    def all_gather(self, parts: Sequence[Node], splits: Sequence[Split]) -> list[Node]:
        """Each result has yet to be `unstacked`."""
        chunks = []
        for x, split in zip(parts, splits, strict=True):
            runs = reshape(x, split.runs(x.shape, split.lengths[self.member.rank]))
            chunks.append(take(runs, split.dim + 1, 0, max(split.lengths)))
        return self._gathered(chunks)

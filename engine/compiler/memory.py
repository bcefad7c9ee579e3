"""The memory plan: which outputs overwrite their inputs, and where each temporary lies."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from engine.compiler.listing import storage_of
from engine.compiler.nest import Nest
from engine.graph.node import Node
from engine.opcodes import Op
from engine.plan import ALIGNMENT


def safe_overwrites(nests: Sequence[Nest], wishes: Mapping[Node, Node]) -> dict[Node, Node]:
    """Those of the outputs that can take their input's memory, as its value is dead by then."""
    last_read = {node: turn for turn, nest in enumerate(nests) for node in nest.reads()}
    granted = {}
    for turn, nest in enumerate(nests):
        if nest.head and nest.head.op is Op.SCATTER and (old := wishes.get(nest.head)):
            base = nest.head.sources[0].sources[0]
            if storage_of(base) is old and last_read[old] < turn:
                granted[nest.head] = old
        if nest.head and nest.head.op is not Op.TEMPLATE:
            continue
        for member in nest.members:
            old = wishes.get(member.node)
            if old is None or last_read.get(old, -1) > turn:
                continue
            # Within the nest, each element may be read only by the step that then writes it.
            offsets = {load.offset for load in nest.loads() if load.node is old}
            is_operand = nest.head is not None and old in nest.head.sources
            last = member.stage == nest.last_stage
            in_step = not offsets or (offsets == {member.offset} and last)
            if in_step and not is_operand and old.dtype is member.node.dtype:
                granted[member.node] = old
    return granted


def share_memory(
    nests: Sequence[Nest], overwrites: Mapping[Node, Node]
) -> tuple[list[Nest], dict[Node, Node]]:
    """The nests that are still needed, and the nodes that lie in another's memory.

    A scatter works in the copy of its base, or with no copy in the input that it overwrites.
    """
    scatters = [nest.head for nest in nests if nest.head and nest.head.op is Op.SCATTER]
    needless = {node.sources[0] for node in scatters if node in overwrites}
    needed = [nest for nest in nests if not any(m.node in needless for m in nest.members)]
    return needed, {**{x.sources[0]: overwrites.get(x, x) for x in scatters}, **overwrites}


def place_temporaries(
    sizes: Sequence[int], lifetimes: Sequence[tuple[int, int]]
) -> tuple[list[int], int]:
    """Offsets, and the bytes in all. The largest go first, each into the lowest gap that fits."""
    padded = np.array([-(-size // ALIGNMENT) * ALIGNMENT for size in sizes], np.int64)
    first, last = np.array(lifetimes, np.int64).reshape(-1, 2).T
    offsets = np.full(len(sizes), -1, np.int64)
    for item in np.argsort(-padded, kind="stable"):
        (rivals,) = np.nonzero((offsets >= 0) & (first <= last[item]) & (last >= first[item]))
        offset = 0
        for start, size in sorted(zip(offsets[rivals], padded[rivals], strict=True)):
            if start - offset >= padded[item]:
                break
            offset = max(offset, start + size)
        offsets[item] = offset
    return offsets.tolist(), int((offsets + padded).max(initial=0))


def keep_small_apart(
    sizes: Sequence[int], lifetimes: Sequence[tuple[int, int]]
) -> list[tuple[int, int]]:
    """Lifetimes under which the smallest temporaries share no memory, at up to 1/8 more bytes.

    Shared memory would put kernels in order that could otherwise run side by side.
    """
    room, result = place_temporaries(sizes, lifetimes)[1] // 8, list(lifetimes)
    end = max((last for _, last in lifetimes), default=0)
    for item in sorted(range(len(sizes)), key=sizes.__getitem__):
        if (room := room - sizes[item]) >= 0:
            result[item] = 0, end
    return result

"""The memory plan: which results overwrite their inputs, and where each temporary lies."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set

import numpy as np

from engine.compiler.listing import storage_of
from engine.compiler.nest import Member, Nest
from engine.expr import round_up
from engine.graph.node import Node
from engine.opcodes import Op
from engine.plan import ALIGNMENT

_MOST_APART = 32 << 20  # bytes


def share_memory(
    nests: Sequence[Nest], wishes: Mapping[Node, Node], outputs: Set[Node]
) -> tuple[list[Nest], dict[Node, Node]]:
    """The nests that are still needed, and for some nodes the node whose memory they use.

    An output takes the input that `wishes` names, and a temporary takes one that it is made from,
    where the old value is dead by then. A scatter works in the copy of its base, or with no copy
    in the input that it overwrites, or in the dead result of the scatter before it.
    """
    last_read = {node: turn for turn, nest in enumerate(nests) for node in nest.reads()}
    scatters = {n.head: turn for turn, n in enumerate(nests) if n.head and n.head.op is Op.SCATTER}
    aliases, needless = {}, set()
    for node, turn in reversed(scatters.items()):
        copy = node.sources[0]
        base = storage_of(copy.sources[0])
        if base is wishes.get(node) and last_read[base] < turn:
            aliases[node] = base
            needless.add(copy)
        elif base in scatters and last_read[base] < turn and base not in outputs:
            aliases[base], last_read[base] = aliases.get(node, node), len(nests)
            needless.add(copy)
        aliases[copy] = aliases.get(node, node)

    for turn, nest in enumerate(nests):
        if nest.head and nest.head.op is not Op.TEMPLATE:
            continue
        dying = [x for x in nest.reads() if last_read[x] == turn and x.op is not Op.INPUT]
        dying = [x for x in dying if x not in outputs]
        for member in nest.members:
            if old := wishes.get(member.node):
                if last_read.get(old, -1) <= turn and _can_overwrite(nest, member, old):
                    aliases[member.node] = old
            elif member.stored and member.node not in outputs and member.node not in aliases:
                fitting = (
                    x for x in dying if member.role == "full" and _can_overwrite(nest, member, x)
                )
                if old := next(fitting, None):
                    aliases[member.node] = aliases.get(old, old)
                    dying.remove(old)
    return [n for n in nests if not any(m.node in needless for m in n.members)], aliases


def _can_overwrite(nest: Nest, member: Member, old: Node) -> bool:
    """Within the nest, each element may be read only by the step that then writes it."""
    if (old.dtype, old.numel) != (member.node.dtype, member.node.numel):
        return False
    if nest.head and old in nest.head.sources:
        return False
    offsets = {load.offset for load in nest.loads() if load.node is old}
    return not offsets or (offsets == {member.offset} and member.stage == nest.last_stage)


def place_temporaries(
    sizes: Sequence[int], lifetimes: Sequence[tuple[int, int]]
) -> tuple[list[int], int]:
    """Offsets, and the bytes in all. The largest go first, each into the lowest gap that fits."""
    padded = np.array([round_up(size, ALIGNMENT) for size in sizes], np.int64)
    first, last = np.array(lifetimes, np.int64).reshape(-1, 2).T
    offsets = np.full(len(sizes), -1, np.int64)
    for item in np.argsort(-padded, kind="stable"):
        (rivals,) = np.nonzero((offsets >= 0) & (first <= last[item]) & (last >= first[item]))
        rivals = rivals[np.argsort(offsets[rivals])]
        free = np.maximum.accumulate(np.concatenate([[0], offsets[rivals] + padded[rivals]]))
        offsets[item] = free[
            np.argmax(np.append(offsets[rivals] - free[:-1] >= padded[item], True))
        ]
    return offsets.tolist(), int((offsets + padded).max(initial=0))


def keep_small_apart(
    sizes: Sequence[int], lifetimes: Sequence[tuple[int, int]]
) -> list[tuple[int, int]]:
    """Lifetimes under which the smallest temporaries share no memory, at up to 1/8 more bytes.

    Shared memory would put kernels in order that could otherwise run side by side.
    """
    end = max((last for _, last in lifetimes), default=0)
    changes = np.zeros(end + 2, np.int64)
    for size, (first, last) in zip(sizes, lifetimes, strict=True):
        changes[first] += size
        changes[last + 1] -= size
    room, result = min(int(changes.cumsum().max()) // 8, _MOST_APART), list(lifetimes)
    for item in sorted(range(len(sizes)), key=sizes.__getitem__):
        if (room := room - sizes[item]) >= 0:
            result[item] = 0, end
    return result

"""The memory plan: which results overwrite their inputs, and where each temporary lies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from engine.base.expr import round_up
from engine.base.opcodes import Op
from engine.graph.flat import storage_of
from engine.graph.node import Node
from engine.ir.target import Target
from engine.kernels.loops.nest import Member, Nest
from engine.passes.graph import Graph
from engine.passes.options import Options
from engine.runtime.plan import ALIGNMENT, Launch, Output, Plan

_MOST_APART = 32 << 20  # bytes
_MOST_IN_FLIGHT = 8  # exchanges


def share_memory(graph: Graph, options: Options) -> Graph:
    """Gives some nodes the memory of others, and drops the copies that are then needless.

    An output takes the input that was donated for it, and a temporary one that it is made from,
    where the old value is dead by then. A scatter works in the copy of its base, or with no copy
    in the input that it overwrites, or in the dead result of the scatter before it.
    """
    nests, wishes, outputs = graph.nests, graph.donations(options), set(graph.outputs)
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
        if nest.head and not nest.template:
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
    needed = (nest for nest in nests if not any(m.node in needless for m in nest.members))
    return replace(graph, nests=tuple(needed), aliases=aliases)


def _can_overwrite(nest: Nest, member: Member, old: Node) -> bool:
    """Within the nest, each element may be read only by the step that then writes it."""
    if (old.dtype, old.numel) != (member.node.dtype, member.node.numel):
        return False
    if nest.head and old in nest.head.sources:
        return False
    if nest.lead and old in nest.lead.reads():
        return False
    offsets = {load.offset for load in nest.loads() if load.node is old}
    return not offsets or (offsets == {member.offset} and member.stage == nest.last_stage)


def buffers_of(nest: Nest) -> list[Node]:
    """What its kernel will read and write."""
    written = [member.node for member in nest.members if member.stored]
    written += [nest.head] if nest.head and nest.head.op is Op.MERGE else []
    return [*nest.reads(), *written, *nest.results.values()]


def lifetimes(graph: Graph) -> dict[Node, tuple[int, int]]:
    """The first and the last nest that use each temporary, as known before any kernel is."""
    given, found = {*graph.inputs, *graph.outputs}, dict[Node, tuple[int, int]]()
    for turn, nest in enumerate(graph.nests):
        for used in buffers_of(nest):
            if (node := graph.aliases.get(used, used)) not in given:
                found[node] = found.get(node, (turn,))[0], turn
    return found


def workspace(graph: Graph) -> int:
    lives = lifetimes(graph)
    return place_temporaries([node.nbytes for node in lives], list(lives.values()))[1]


def assign_slots(
    graph: Graph, launches: Sequence[tuple[Launch, list[Node | None]]], target: Target
) -> Plan:
    """The plan, but for its binaries. Each launch comes with the nodes behind its buffers."""
    given = [*graph.inputs, *graph.outputs, None]
    slots: dict[Node | None, int] = {node: slot for slot, node in enumerate(given)}
    turns: dict[Node, tuple[int, int]] = {}
    placed, in_flight = [], _InFlight()
    for turn, (launch, used) in enumerate(launches):
        for node in [*used, *in_flight.advance(launch, used)]:
            if node is not None and (node in turns or node not in slots):
                slots.setdefault(node, len(slots))
                turns[node] = turns.get(node, (turn,))[0], turn
        written = tuple(slots[used[place]] for place in launch.written)
        placed.append(replace(launch, slots=tuple(slots[x] for x in used), written=written))

    sizes, lives = [node.nbytes for node in turns], list(turns.values())
    offsets, total = place_temporaries(
        sizes,
        _keep_small_apart(sizes, lives) if target.overlapping_launches else lives,
        target.max_allocation,
    )
    reused = {node: old.arg for node, old in graph.aliases.items()}
    outputs = tuple(Output(node.nbytes, reused.get(node)) for node in graph.outputs)
    return Plan((), tuple(placed), len(graph.inputs), outputs, tuple(offsets), total, tuple(sizes))


class _InFlight:
    """The exchanges that may be under way, whose operands must stay. They end in order.

    To reuse an operand sooner is safe too, but makes the kernels wait for the link.
    """

    def __init__(self) -> None:
        self._buffers: list[list[Node | None]] = []  # of each: its operands, then its results

    def advance(self, launch: Launch, used: list[Node | None]) -> list[Node | None]:
        """The operands that this launch frees. It waits for the exchanges that it reads."""
        queue = self._buffers
        read = (n for n, x in enumerate(queue, 1) if not {*x[len(x) // 2 :]}.isdisjoint(used))
        ended = max(read, default=0)
        if launch.exchange:
            queue.append(used)
        ended = max(ended, len(queue) - _MOST_IN_FLIGHT)
        self._buffers = queue[ended:]
        return [node for x in queue[:ended] for node in x[: len(x) // 2]]


def place_temporaries(
    sizes: Sequence[int], lifetimes: Sequence[tuple[int, int]], piece: int = 1 << 62
) -> tuple[list[int], int]:
    """Offsets, and the bytes in all. The largest go first, each into the lowest gap that fits.

    None lies across a multiple of `piece` bytes, unless it is larger than that.
    """
    padded = np.array([round_up(size, ALIGNMENT) for size in sizes], np.int64)
    first, last = np.array(lifetimes, np.int64).reshape(-1, 2).T
    offsets = np.full(len(sizes), -1, np.int64)
    for item in np.argsort(-padded, kind="stable"):
        (rivals,) = np.nonzero((offsets >= 0) & (first <= last[item]) & (last >= first[item]))
        rivals = rivals[np.argsort(offsets[rivals])]
        free = np.maximum.accumulate(np.concatenate([[0], offsets[rivals] + padded[rivals]]))
        free += np.where(free % piece + padded[item] > piece, -free % piece, 0)
        offsets[item] = free[
            np.argmax(np.append(offsets[rivals] - free[:-1] >= padded[item], True))
        ]
    return offsets.tolist(), int((offsets + padded).max(initial=0))


def _keep_small_apart(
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

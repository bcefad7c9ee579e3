"""Graphs that a loop repeats: each is written out and differentiated once, and then looked up.

One plan computes the wanted nodes, the tensors that the program holds, and any gradients.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from engine.base.dtypes import int64
from engine.base.opcodes import Op
from engine.base.placement import is_group
from engine.frontend import backlog, faults, saved
from engine.frontend.graph_key import KeyedGraph, followed, keyed
from engine.frontend.jobs import job_for
from engine.frontend.modes import modes
from engine.frontend.tracing import Slot
from engine.graph.flat import storage_of
from engine.graph.movement import expand
from engine.graph.node import Node, buffer_node, is_at_hand, tracking
from engine.graph.placing import placement_of
from engine.graph.primitives import moving_slice
from engine.passes import plans
from engine.passes.extents import families
from engine.runtime.device import Buffer
from engine.runtime.group.group import Spread
from engine.targets import registry

_MAX_SIZE, _LEAST_SIZE = 1 << 19, 900  # in nodes and lines, of all that are kept and of each


class Derivation(NamedTuple):
    gradients: dict[Node, Node]  # by leaf
    users: list[Node]  # those that PyTorch would have saved values for
    ends: Sequence[Node] = ()  # computed nodes whose gradients flow through some of those


Derive = Callable[[Sequence[Node], Sequence[Node]], Derivation]  # from roots and their seeds


def shares_buffer(node: Node) -> bool:
    if node.buffer is None and (buffer := storage_of(node).buffer) is not None:
        node.settle(buffer)
    return node.buffer is not None


class _Repeat:
    """A plan, with the places in a keyed graph of all that it reads and gives.

    The numbers that have varied are run-time scalars, and the rest are compiled in.
    """

    def __init__(
        self,
        graph: KeyedGraph,
        varied: Collection[int],
        wanted: Sequence[Node],
        seeds: Sequence[Node],
        derive: Derive | None,
    ) -> None:
        nodes = graph.nodes
        self.slots = {n: Slot(0) for n in graph.numbers if n in varied or nodes[n].op is Op.SCALAR}
        self.fixed = {n: repr(x) for n, x in graph.numbers.items() if n not in self.slots}
        copies = self._copies(nodes, history=derive is not None)
        places = {copies[node]: n for n, node in enumerate(nodes)}
        kept = [copies[node] for node in (*wanted, *(nodes[n] for n in graph.held))]
        gradients, users, ends = Derivation({}, [])
        if derive:
            gradients, users, _ = derive(kept[: len(seeds)], [copies[seed] for seed in seeds])
            ends = saved.following(users, kept[: len(seeds)])
        stored = {leaf: _stored(gradient) for leaf, gradient in gradients.items()}
        own = [node for node in map(storage_of, kept) if node.buffer is None]
        outputs = {node: n for n, node in enumerate(dict.fromkeys([*own, *stored.values()]))}
        self._job = job = job_for(list(outputs), {}, dynamic=True) if outputs else None
        self._inputs = [places[node] for node in job.inputs] if job else []
        self._gradients = [(places[leaf], outputs[node]) for leaf, node in stored.items()]
        self._settled = [(places[node], n) for node, n in outputs.items() if node in places]
        # A detached value lets go of its history, or a state carried along would keep it all.
        self._sharing = [places[x] for x in (*kept, *(x for x in places if x.op is Op.DETACH))]
        self._users = [places[node] for node in users]
        self._ends = [places[x] for x in ends if x in places and (x.buffer or x in outputs)]
        self._nbytes = sum(node.nbytes for node in outputs)
        self.size = _LEAST_SIZE + len(nodes) + (job.lines if job else 0)
        for node in job.inputs if job else ():
            node.sources = ()

    def _copies(self, nodes: Sequence[Node], history: bool) -> dict[Node, Node]:
        """The same graph, but that it keeps no value alive and reads its numbers from the slots."""
        copies: dict[Node, Node] = {}
        for place, node in sorted(enumerate(nodes), key=lambda pair: pair[1].serial):
            sources = [copies[source] for source in followed(node, history)]
            if (slot := self.slots.get(place)) is None or (node.buffer and not sources):
                copy = node.over(sources)
            elif node.op is Op.SLICE:
                start = expand(Node(Op.SCALAR, (), slot, (), int64, node.device), node.shape)
                with tracking(True):
                    copy = moving_slice(sources[0], start, node.arg.dim, node.arg.step)
            else:
                copy = Node(Op.SCALAR, (), slot, node.shape, node.dtype, node.device)
            copy.requires_grad = node.requires_grad
            if node.buffer is not None:
                placement = placement_of(node)
                copy.buffer = Buffer(placement and Spread(node.buffer.memory.device, [], placement))
            copies[node] = copy
        return copies

    def run(self, graph: KeyedGraph) -> Derivation:
        nodes, buffers = graph.nodes, []
        if job := self._job:
            for place, slot in self.slots.items():
                slot.value = graph.numbers[place]
            prepared = job.prepare()
            results = [job.allocate(number) for number in range(len(job.reuses))]
            job.run([nodes[place].buffer.memory for place in self._inputs], results, prepared)
            faults.raise_at_once(nodes[0].device, nodes)
            backlog.note_bytes(self._nbytes)
            buffers = list(map(Buffer, results))
        for place, output in self._settled:
            nodes[place].settle(buffers[output])
        for place in self._sharing:
            shares_buffer(nodes[place])
        leaves = ((nodes[place], buffers[output]) for place, output in self._gradients)
        gradients = {x: buffer_node(buffer, x.shape, x.dtype, x.device) for x, buffer in leaves}
        users, ends = ([nodes[place] for place in some] for some in (self._users, self._ends))
        return Derivation(gradients, users, ends)


def _stored(gradient: Node) -> Node:
    return gradient.copy() if is_at_hand(stored := storage_of(gradient)) else stored


class _Known(threading.local):
    def __init__(self) -> None:
        self.repeats: OrderedDict[object, _Repeat] = OrderedDict()  # latest use last
        self.size = 0


_own = _Known()


def compute(
    wanted: Sequence[Node], seeds: Sequence[Node] = (), derive: Derive | None = None
) -> Derivation | None:
    """Nodes of one device, to which all transfers are done. The seeds are those of the first few.

    Returns None, with nothing computed, if their gradients cannot be looked up.
    """
    name = wanted[0].device
    if (graph := keyed([*wanted, *seeds], derive is not None, is_group(name))) is None:
        return None
    settings = len(seeds), modes.variant, modes.dynamic, modes.tuning
    key, known = (registry.holder(name), settings, graph.key), _own.repeats
    repeat, varied = known.pop(key, None), set[int]()
    if repeat:
        _own.size -= repeat.size
        varied = {n for n, text in repeat.fixed.items() if repr(graph.numbers[n]) != text}
    if not repeat or varied:
        varied.update(repeat.slots if repeat else ())
        with plans.uncollected():
            repeat = _Repeat(graph, varied, wanted, seeds, derive)
    known[key] = repeat
    _own.size += repeat.size
    while _own.size > _MAX_SIZE and len(known) > 1:
        _own.size -= known.popitem(last=False)[1].size
    return repeat.run(graph)


def forget_plans() -> None:
    """Drop the plans in memory, and with them what is known about numbers and sizes that vary."""
    _own.repeats, _own.size = OrderedDict(), 0
    families.forget()
    plans.forget()

"""Backward passes that a loop repeats: each is built once, and then only looked up and run.

One plan computes the loss, the gradients, the tensors that the program holds and the writes so far.
"""

from __future__ import annotations

import dataclasses
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from engine.base.opcodes import Op
from engine.base.placement import is_group
from engine.frontend import faults, pending
from engine.frontend.device_job import DeviceJob
from engine.frontend.modes import modes
from engine.frontend.outline import Outline, outline
from engine.frontend.realize import allocating, buffer_node, realize, shares_buffer
from engine.frontend.tracing import Slot
from engine.graph.flat import FlatGraph, storage_of, uncomputed
from engine.graph.node import Node, is_at_hand
from engine.runtime.device import Buffer
from engine.targets import registry

_MAX_KINDS, _MAX_VARIANTS = 128, 4  # of graphs by their shapes, and of each by all the rest


class Derivation(NamedTuple):
    gradients: dict[Node, Node]  # by leaf
    users: list[Node]  # those that PyTorch would have saved values for


Derive = Callable[[Sequence[Node], Sequence[Node]], Derivation]  # from roots and their seeds


class _Repeat:
    """A plan, with the positions in an outline of all that it reads and gives."""

    def __init__(self, graph: Outline, wanted: Sequence[Node], derivation: Derivation) -> None:
        self.key, position = graph.key, graph.position
        stored = {leaf: _stored(gradient) for leaf, gradient in derivation.gradients.items()}
        kept = [*wanted, *graph.held]
        own = [node for node in map(storage_of, kept) if node.buffer is None]
        outputs = {node: n for n, node in enumerate(dict.fromkeys([*own, *stored.values()]))}
        flat, needed = FlatGraph.of(list(outputs)), uncomputed(outputs)
        self._inputs = [position.get(node, node) for node in flat.inputs]
        self._gradients = [(position[leaf], outputs[node]) for leaf, node in stored.items()]
        self._settled = [(position[node], n) for node, n in outputs.items() if node in position]
        detached = (node for node in graph.nodes if node.op is Op.DETACH)
        self._sharing = [position[node] for node in (*kept, *detached)]
        self._users = [position[node] for node in derivation.users]
        scalars = {id(x.arg): position[x] for x in graph.nodes if x.op is Op.SCALAR}
        self._scalars = [(Slot(0), scalars[id(slot)]) for slot in flat.scalars.values()]
        slices = [x for x in needed if x.op is Op.SLICE and x.buffer is None]
        lines = [n for n in flat.literals if flat.lines[n].op is Op.SLICE]
        self._slices = {n: position[x] for n, x in zip(lines, slices, strict=True) if x in position}
        slots = dict(zip(flat.scalars, (slot for slot, _ in self._scalars), strict=True))
        blanks = [Node(Op.INPUT, (), None, x.shape, x.dtype, x.device) for x in flat.inputs]
        flat = dataclasses.replace(flat, inputs=blanks, scalars=slots)  # it keeps no value alive
        self._job = DeviceJob(registry.get(wanted[0].device), flat, list(outputs), {}, True)
        self._nbytes = sum(node.nbytes for node in outputs)

    def run(self, nodes: Sequence[Node]) -> Derivation:
        job = self._job
        for slot, at in self._scalars:
            slot.value = nodes[at].arg.value
        job.set_literals({line: nodes[at].arg.start for line, at in self._slices.items()})
        inputs = [(nodes[x] if isinstance(x, int) else x).buffer.memory for x in self._inputs]
        results = [job.allocate(number) for number in range(len(job.reuses))]
        job.run(inputs, results, job.prepare())
        faults.raise_at_once(nodes[0].device, nodes)
        buffers, gradients = list(map(Buffer, results)), {}
        for at, output in self._settled:
            nodes[at].settle(buffers[output])
        for at in self._sharing:
            shares_buffer(nodes[at])
        for at, output in self._gradients:
            leaf = nodes[at]
            gradients[leaf] = buffer_node(buffers[output], leaf.shape, leaf.dtype, leaf.device)
        allocating(self._nbytes)
        return Derivation(gradients, [nodes[at] for at in self._users])


def _stored(gradient: Node) -> Node:
    return gradient.copy() if is_at_hand(stored := storage_of(gradient)) else stored


class _Known(threading.local):
    def __init__(self) -> None:
        self.kinds: OrderedDict[int, list[_Repeat]] = OrderedDict()  # latest use last


_own = _Known()


def computed(roots: Sequence[Node], seeds: Sequence[Node], derive: Derive) -> Derivation | None:
    """The leaves' gradients with their values, or None if the graph is not one to repeat."""
    device = roots[0].device
    if is_group(device) or any(node.device != device for node in (*roots, *seeds)):
        return None
    wanted = [*roots, *pending.waiting(device)]
    if (graph := outline([*wanted, *seeds])) is None:
        return None
    kind = hash((device, len(roots), modes.variant, *graph.key[-1]))
    variants = _own.kinds[kind] = _own.kinds.pop(kind, [])
    if len(_own.kinds) > _MAX_KINDS:
        _own.kinds.popitem(last=False)
    graph.key.append((device, len(roots), modes.variant))
    repeat = next((known for known in variants if known.key == graph.key), None)
    repeat = repeat or _Repeat(graph, wanted, derive(roots, seeds))
    variants[:] = [repeat, *(x for x in variants if x is not repeat)][:_MAX_VARIANTS]
    try:
        derivation = repeat.run(graph.nodes)
    except faults.ERRORS:
        return None  # nothing was kept, and the slow way finds which check failed
    realize(pending.drain({device}))
    pending.note_halfway()
    return derivation

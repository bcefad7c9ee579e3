"""A recorded function as a plan, and one call of it: run it, and bind the results."""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any

from engine.base.errors import JitError
from engine.base.opcodes import Op
from engine.frontend import faults, saved, tree
from engine.frontend.cell import Cell
from engine.frontend.device_job import Estimate
from engine.frontend.inputs import Inputs
from engine.frontend.jobs import Job, job_for
from engine.frontend.links import TensorLink
from engine.frontend.modes import modes
from engine.frontend.realize import allocating
from engine.frontend.tracer import Alias, Recording
from engine.frontend.tuning import tune_job
from engine.frontend.views import Step
from engine.graph.flat import storage_of
from engine.graph.node import Node, buffer_node, is_at_hand, tracking
from engine.runtime.device import Borrowed, Buffer, Memory

_MEMORY = attrgetter("memory")


class Replay:
    def __init__(self, recording: Recording, dynamic: bool) -> None:
        self._recording = recording
        wanted = [
            *(node for _, node in recording.writes),
            *(node for _, node in recording.new_gradients if node is not None),
            *(node for node, _ in recording.fresh),
            *(cell._value for cell in recording.escaped),
        ]
        self._storage = {node: storage_of(node) for node in wanted}
        stored = list(dict.fromkeys(self._storage.values()))
        self._passed_on = [node for node in stored if is_at_hand(node)]
        self._outputs = [node for node in stored if not is_at_hand(node)]
        devices = sorted({node.device for node in self._outputs})
        if len(devices) > 1:
            raise JitError(
                f"a jitted function computes on one device, or on one group, but this one uses "
                f"{devices}; move the tensors before the call"
            )
        old = {_identity(read.place): read.placeholder for read in recording.reads}
        overwrites = {self._storage[new]: old[_identity(place)] for place, new in recording.writes}
        self._job = job = job_for(self._outputs, overwrites, dynamic) if devices else None
        self._is_untuned = modes.tuning  # until the first call brings data
        self._inputs = Inputs(recording, [*(job.inputs if job else ()), *self._passed_on])
        self.fits = self._inputs.fit
        self._result_bytes = sum(node.nbytes for node, _ in recording.fresh)

    @property
    def recomputes(self) -> bool:
        return bool(self._job and self._job.recomputes)

    def estimate(self) -> Estimate:
        return self._job.estimate() if self._job else Estimate(0, 0, 0, 0, 0, False)

    def refresh_scalars(self) -> None:
        for read, node in self._recording.scalars:
            node.arg.value = read()

    def __call__(self, arguments: Sequence[Cell]) -> Any:
        allocating(self._result_bytes)
        recording, job = self._recording, self._job
        written = [place.find(arguments) for place, _ in recording.writes]
        kept = [(stand_in, place.find(arguments)) for stand_in, place in recording.kept]
        given = {n: place.find(arguments) for n, place in recording.given_gradients.items()}
        inputs = self._inputs.buffers(arguments, written)
        values = {node: _own(inputs.pop()) for node in reversed(self._passed_on)}
        if job and self._is_untuned:
            tune_job(job, list(map(_MEMORY, inputs)))
            self._is_untuned = False
        prepared = job.prepare() if job else None
        reused = self._allocate_outputs(job, inputs, values) if job else {}

        def computed(node: Node) -> Node:
            buffer = values[self._storage[node]]
            return buffer_node(buffer, node.shape, node.dtype, node.device)

        changes = recording.writes or recording.new_gradients or recording.escaped
        with _uninterrupted() if changes else contextlib.nullcontext():
            # Rebind first: an old value that outlives this is someone else's, and must be kept.
            linked = []  # their aliases need the values themselves, so they come last
            for cell, (_, node) in zip(written, recording.writes, strict=True):
                if cell._whole._link:
                    linked.append((cell, node))
                elif not _renewed(cell, node, values[self._storage[node]]):
                    _assign(cell, computed(node))
            owners = [place.find(arguments) for place, _ in recording.new_gradients]
            earlier = [owner._gradient for owner in owners]
            for owner, (_, new) in zip(owners, recording.new_gradients, strict=True):
                owner._gradient = None if new is None else Cell._tensor_type._of(computed(new))
            for n, gradient in given.items():
                owners[n]._gradient = gradient
            for cell in recording.escaped:
                _assign(cell, computed(cell._value))
            if job:
                outputs = [values[node] for node in self._outputs]
                _release(inputs, reused, outputs)
                job.run(list(map(_MEMORY, inputs)), list(map(_MEMORY, outputs)), prepared)
                try:
                    faults.raise_at_once(self._outputs[0].device)
                except faults.ERRORS:  # the plan itself has left the other state as it was
                    for owner, gradient in zip(owners, earlier, strict=True):
                        owner._gradient = gradient
                    raise
            for cell, node in linked:
                _write(cell, computed(node))

        for stand_in, real in kept:
            stand_in._link = TensorLink(real)
        return self._results([*arguments, *earlier], computed)

    def _results(self, given: Sequence[Any], computed: Callable[[Node], Node]) -> Any:
        """New tensors, and aliases of them and of the `given` arguments and gradients."""
        recording, tensors = self._recording, list(given)
        for node, strides in recording.fresh:
            value = computed(node)
            value.requires_grad = node.requires_grad  # so that `backward` can say why it fails
            tensors.append(Cell._tensor_type._of(value))
            tensors[-1]._strides = strides
        fresh = tensors[len(given) :]
        indices = {node: fresh[n]._node for node, n in recording.indices.items()}
        for place, alias in recording.links:
            place.find(tensors)._link = TensorLink(_found(alias, tensors, indices))
        while recording.views:  # they are the first call's
            view = recording.views.pop()
            view._path = _at(view._path, indices)
        leaves = (
            _found(x, tensors, indices) if isinstance(x, Alias) else x for x in recording.results
        )
        return tree.unflatten(recording.structure, leaves)

    def _allocate_outputs(
        self, job: Job, inputs: list[Buffer], values: dict[Node, Buffer]
    ) -> dict[int, int]:
        """Add the outputs to `values`. Returns, by input, the output that overwrites it."""
        reused: dict[int, int] = {}
        taken = set()
        for position, source in enumerate(job.reuses):
            if source is None:
                memory = job.allocate(position)
            else:
                reused[source] = position
                memory = inputs[source].memory
                if id(memory) in taken or isinstance(memory, Borrowed):  # another has it too
                    memory = memory.copy()
                taken.add(id(memory))
            values[self._outputs[position]] = Buffer(memory)
        return reused


def _own(buffer: Buffer) -> Buffer:
    return Buffer(buffer.memory.copy()) if isinstance(buffer.memory, Borrowed) else buffer


def _found(alias: Alias, tensors: Sequence[Any], indices: dict[Node, Node]) -> Any:
    tensor = alias.place.find(tensors)
    if alias.path is None:
        return tensor
    tensor._view_into(view := object.__new__(Cell._tensor_type), *_at(alias.path, indices))
    return view


def _at(path: Sequence[Step], indices: dict[Node, Node]) -> tuple[Step, ...]:
    return tuple(step.with_index(indices.__getitem__) for step in path)


def _release(inputs: list[Buffer], reused: dict[int, int], outputs: Sequence[Buffer]) -> None:
    """Let go of the inputs that are overwritten. One that someone still holds gets a copy."""
    old = [weakref.ref(inputs[source]) for source in reused]
    for source, output in reused.items():
        inputs[source] = outputs[output]
    for buffer in {id(b): b for reference in old if (b := reference())}.values():
        buffer.memory = buffer.memory.copy()


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold back Ctrl-C, which would leave tensors pointing at results that were never computed."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    pressed = []
    signal.signal(signal.SIGINT, lambda *_: pressed.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if pressed:
        raise KeyboardInterrupt


def _identity(place: Any) -> tuple[object, int]:
    """Tensors compare elementwise, so they cannot be parts of keys."""
    return (place.base,) if isinstance(place.base, int) else id(place.base), place.gradients


def _renewed(cell: Cell, like: Node, buffer: Buffer) -> bool:
    """Give the tensor's node the new value, if nothing else can see that node.

    Most of an optimizer's tensors are such, and new nodes for them would take most of its time.
    """
    old = cell._value
    if sys.getrefcount(old) > _UNSHARED or weakref.getweakrefcount(old) or cell._root is not None:
        return False
    if old.buffer is None or old.sources or old.requires_grad is not (old.op is Op.LEAF):
        return False
    is_alike = old.shape == like.shape and old.dtype is like.dtype and old.device == like.device
    if is_alike := is_alike and type(buffer.memory) is Memory:
        old.buffer = buffer
    return is_alike


def _references_to_an_unshared_value() -> int:
    owner = [object()]
    value = owner[0]
    return sys.getrefcount(value)


_UNSHARED = _references_to_an_unshared_value()


def _assign(cell: Cell, node: Node) -> None:
    if cell._root is not None:
        _write(cell, node)
    elif cell._value.op is not Op.LEAF:
        cell._bind(node)
    else:
        reference = weakref.ref(cell._value)
        cell._bind(cell._leaf(node))
        if old := reference():  # a graph still has it
            saved.note_write(old, cell._value)


def _write(cell: Cell, node: Node) -> None:
    with tracking(False):
        cell._write(node)

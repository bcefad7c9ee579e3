"""A recorded function as a plan, and one call of it: find the inputs, run, bind the results."""

from __future__ import annotations

import contextlib
import signal
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from engine.compiler.listing import Listing, storage_of
from engine.compiler.options import Options
from engine.compiler.plans import plan_for
from engine.core import tree
from engine.core.cell import Cell
from engine.core.modes import modes
from engine.core.realize import buffer_node, moved, realize
from engine.core.tracer import Recording, signature
from engine.core.tuning import tuned
from engine.errors import JitError
from engine.graph.node import Node, grad_mode
from engine.opcodes import Op
from engine.runtime import registry
from engine.runtime.device import Buffer, Memory


class Replay:
    def __init__(self, recording: Recording, tensor_type: type[Cell]) -> None:
        self._recording, self._tensor_type = recording, tensor_type
        self._position = {read.placeholder: n for n, read in enumerate(recording.reads)}
        wanted = [
            *(node for _, node in recording.writes),
            *(node for _, node in recording.new_gradients if node is not None),
            *(node for node in recording.results if isinstance(node, Node)),
            *(cell._value for cell in recording.escaped),
        ]
        self._storage = {node: storage_of(node) for node in wanted}
        stored = list(dict.fromkeys(self._storage.values()))
        self._passed_on = [node for node in stored if _is_input(node)]
        self._outputs = [node for node in stored if not _is_input(node)]
        devices = sorted({node.device for node in self._outputs})
        if len(devices) > 1:
            raise JitError(
                f"a jitted function computes on one device, but this one uses {devices}; "
                "move the tensors before the call"
            )
        self._device = registry.get(devices[0]) if devices else None
        listing = Listing.of(self._outputs)
        self._untuned: tuple[Listing, Options] | None = None  # until the first call brings data
        self._inputs = listing.inputs
        for node in (*self._inputs, *self._passed_on):
            if node.op is Op.TRANSFER and not _is_input(storage_of(node.sources[0])):
                raise JitError(
                    f"a jitted function cannot move a value that it computes to {node.device}; "
                    "move its inputs instead, or its results after the call"
                )
        if self._device:
            options = Options(self._device.target, self._donations(), variant=modes.variant)
            self._plan, self._scalars = plan_for(listing, options)
            if modes.tuning:
                self._untuned = listing, options

    def _donations(self) -> tuple[tuple[int, int], ...]:
        """(output, input) for each tensor whose new value may overwrite its old one."""
        inputs = {node: position for position, node in enumerate(self._inputs)}
        outputs = {node: position for position, node in enumerate(self._outputs)}
        old = {_identity(read.place): read.placeholder for read in self._recording.reads}
        pairs = {}
        for place, node in self._recording.writes:
            before, after = old[_identity(place)], self._storage[node]
            if before in inputs and after in outputs and before.nbytes == after.nbytes:
                pairs[outputs[after]] = inputs[before]
        return tuple(pairs.items())

    def fits(self, arguments: Sequence[Cell]) -> bool:
        """Whether everything that the trace assumed still holds."""
        recording = self._recording
        if any(read() != value for read, value in recording.guards):
            return False
        for place, expected, _ in recording.reads:
            cell = place.find(arguments)
            if cell is None or signature(cell._node) != expected:
                return False
        return all(place.find(arguments)._gradient is None for place in recording.without_gradient)

    def refresh_scalars(self) -> None:
        for read, slot in self._recording.scalars:
            slot.value = read()

    def __call__(self, arguments: Sequence[Cell]) -> Any:
        recording = self._recording
        cells = [read.place.find(arguments) for read in recording.reads]
        written = [place.find(arguments) for place, _ in recording.writes]
        _refuse_aliases(cells, written)
        realize([cell._node for cell in cells])
        inputs = [self._buffer(node, cells) for node in self._inputs]
        values = {node: self._buffer(node, cells) for node in self._passed_on}
        if self._device and self._untuned:
            listing, options = self._untuned
            options = tuned(listing, options, self._device, [buffer.memory for buffer in inputs])
            (self._plan, self._scalars), self._untuned = plan_for(listing, options), None
        reused = self._allocate_outputs(inputs, values)

        def computed(node: Node) -> Node:
            buffer = values[self._storage[node]]
            return buffer_node(buffer, node.shape, node.dtype, node.device)

        scalars = (
            [self._device.upload(self._scalars.packed())] if self._device and self._scalars else []
        )
        changes = recording.writes or recording.new_gradients or recording.escaped
        with _uninterrupted() if changes else contextlib.nullcontext():
            # Rebind first: an old value that outlives this is someone else's, and must be kept.
            for cell, (_, node) in zip(written, recording.writes, strict=True):
                _assign(cell, computed(node))
            owners = [place.find(arguments) for place, _ in recording.new_gradients]
            for owner, (_, new) in zip(owners, recording.new_gradients, strict=True):
                owner._gradient = None if new is None else self._tensor_type._of(computed(new))
            for cell in recording.escaped:
                _assign(cell, computed(cell._value))
            if self._device:
                self._run(inputs, reused, scalars, [values[node].memory for node in self._outputs])

        def result(node: Node) -> Cell:
            value = computed(node)
            value.requires_grad = node.requires_grad  # so that `backward` can say why it fails
            return self._tensor_type._of(value)

        leaves = (result(leaf) if isinstance(leaf, Node) else leaf for leaf in recording.results)
        return tree.unflatten(recording.structure, leaves)

    def _buffer(self, node: Node, cells: Sequence[Cell]) -> Any:
        if node.op is Op.TRANSFER:
            return moved(self._buffer(storage_of(node.sources[0]), cells), node)
        return cells[self._position[node]]._node.buffer if node.buffer is None else node.buffer

    def _allocate_outputs(self, inputs: list[Buffer], values: dict[Node, Buffer]) -> dict[int, int]:
        """Add the outputs to `values`. Returns, by input, the output that overwrites it."""
        if not self._device:
            return {}
        self._device.reserve(self._plan)
        reused: dict[int, int] = {}
        taken = set()
        for position, (nbytes, source) in enumerate(self._plan.outputs):
            if source is None:
                memory = self._device.allocate(nbytes)
            else:
                reused[source] = position
                memory = inputs[source].memory
                if id(memory) in taken:  # two tensors with one value
                    memory = memory.copy()
                taken.add(id(memory))
            values[self._outputs[position]] = Buffer(memory)
        return reused

    def _run(
        self,
        inputs: list[Any],
        reused: dict[int, int],
        scalars: list[Memory],
        outputs: list[Memory],
    ) -> None:
        assert self._device
        old = [weakref.ref(inputs[source]) for source in reused]
        for source in reused:
            inputs[source] = None
        for buffer in {id(b): b for reference in old if (b := reference())}.values():
            buffer.memory = buffer.memory.copy()
        memories = [b.memory if b else outputs[reused[n]] for n, b in enumerate(inputs)]
        self._device.run(self._plan, memories + scalars + outputs)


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


def _is_input(node: Node) -> bool:
    return node.buffer is not None or node.op in (Op.INPUT, Op.TRANSFER)


def _identity(place: Any) -> tuple[object, int]:
    """Tensors compare elementwise, so they cannot be parts of keys."""
    return (place.base,) if isinstance(place.base, int) else id(place.base), place.gradients


def _assign(cell: Cell, node: Node) -> None:
    if cell._root is None:
        cell._bind(cell._leaf(node) if cell._value.op is Op.LEAF else node)
        return
    recording, grad_mode.enabled = grad_mode.enabled, False
    try:
        cell._write(node)
    finally:
        grad_mode.enabled = recording


def _refuse_aliases(cells: Sequence[Cell], written: Sequence[Cell]) -> None:
    """The trace took its tensors for separate ones, which is wrong if one of a pair is written."""
    roots = [id(cell if cell._root is None else cell._root) for cell in cells]
    if len(set(roots)) == len(roots):
        return
    for cell in written:
        if roots.count(id(cell if cell._root is None else cell._root)) > 1:
            raise JitError(
                "a jitted function writes to a tensor that it also reaches in a second way (as a "
                "view, or as both an argument and captured state); pass it once, or pass a clone"
            )

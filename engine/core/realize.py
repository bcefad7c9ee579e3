"""Computing nodes, and moving values between the host and the devices."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from numpy.typing import NDArray

from engine.compiler.listing import Listing, storage_of, uncomputed
from engine.compiler.options import Options
from engine.compiler.plans import plan_for
from engine.core import pending
from engine.core.modes import modes
from engine.core.tracing import forbid
from engine.dtypes import DType, decode, encode
from engine.graph.node import Node, Shape, grad_mode
from engine.opcodes import MOVEMENT, Op
from engine.runtime import registry
from engine.runtime.device import Buffer


def buffer_node(buffer: Buffer, shape: Shape, dtype: DType, device: str) -> Node:
    node = Node(Op.BUFFER, (), None, shape, dtype, device)
    node.buffer = buffer
    return node


def from_storage(array: NDArray[Any], dtype: DType, device: str) -> Node:
    """A copy of an array of `dtype.storage`."""
    buffer = Buffer(registry.get(device).upload(array))
    return buffer_node(buffer, array.shape, dtype, device)


def from_values(values: Any, dtype: DType, device: str) -> Node:
    """A copy of an array or of nested lists, converted to `dtype`."""
    return from_storage(encode(values, dtype), dtype, device)


def to_storage(node: Node) -> NDArray[Any]:
    """A new array of `dtype.storage` with the node's bytes."""
    forbid("reading a tensor's values", "return the tensor and read it outside")
    realize([node])
    memory = node.buffer.memory
    array: NDArray[Any] = memory.device.download(memory, node.shape, node.dtype.storage)
    return array


def to_values(node: Node) -> NDArray[Any]:
    """A new array with the node's values; bfloat16 comes as float32."""
    return decode(to_storage(node), node.dtype)


def moved(buffer: Buffer, like: Node) -> Buffer:
    """A copy of the buffer on the device of `like`, whose shape and dtype it has."""
    array = buffer.memory.device.download(buffer.memory, like.shape, like.dtype.storage)
    return Buffer(registry.get(like.device).upload(array))


def realize(nodes: Iterable[Node]) -> None:
    """Compute the nodes, with one plan for each device. All writes so far are computed too."""
    wanted = list(nodes)
    if all(_shares_buffer(node) for node in wanted):
        return
    recording, grad_mode.enabled = grad_mode.enabled, False
    try:
        _compute([*wanted, *pending.drain()])
    finally:
        grad_mode.enabled = recording


def _shares_buffer(node: Node) -> bool:
    if node.buffer is None and (buffer := storage_of(node).buffer) is not None:
        _settle(node, buffer)
    return node.buffer is not None


def _settle(node: Node, buffer: Buffer) -> None:
    """Record the value. The sources stay only where a gradient may still flow through them."""
    node.buffer, node.depth = buffer, 0
    if node.op is Op.LEAF or (node.op is Op.DETACH and node.requires_grad):
        node.sources = ()
    elif not node.requires_grad:
        node.op, node.sources, node.arg = Op.BUFFER, (), None


def _is_held(node: Node) -> bool:
    """Whether a live tensor points at the node, so that it may be read again."""
    holder = node.holder() if node.holder else None
    if holder is None or holder._value is not node or not node.sources:
        return False
    return node.op not in MOVEMENT


def _compute(wanted: Sequence[Node]) -> None:
    for node in uncomputed(wanted, across_devices=True):
        if node.op is Op.TRANSFER and node.buffer is None:
            _compute_on_device([node.sources[0]])
            _settle(node, moved(node.sources[0].buffer, node))
    for device in dict.fromkeys(node.device for node in wanted):
        _compute_on_device([node for node in wanted if node.device == device])


def _compute_on_device(wanted: Sequence[Node]) -> None:
    kept = [*wanted, *filter(_is_held, uncomputed(wanted))]
    outputs = dict.fromkeys(storage_of(node) for node in kept if not _shares_buffer(node))
    if outputs:
        device = registry.get(wanted[0].device)
        listing = Listing.of(list(outputs))
        plan, scalars = plan_for(listing, Options(device.target, variant=modes.variant))
        memories = [node.buffer.memory for node in listing.inputs]
        if scalars:
            memories.append(device.upload(scalars.packed()))
        results = [device.allocate(output.nbytes) for output in plan.outputs]
        device.run(plan, memories + results)
        for node, memory in zip(outputs, results, strict=True):
            _settle(node, Buffer(memory))
    for node in kept:
        _shares_buffer(node)

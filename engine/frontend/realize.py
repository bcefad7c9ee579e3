"""Computing nodes, and moving values between the host and the devices."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from numpy.typing import NDArray

from engine.base.dtypes import DType, decode, encode
from engine.base.opcodes import Op
from engine.base.placement import (
    META,
    Split,
    is_dry,
    is_group,
    no_values,
    part_shape,
    spans_processes,
)
from engine.frontend import backlog, faults, pending, repeats
from engine.frontend.repeats import shares_buffer
from engine.frontend.tracing import forbid, state
from engine.graph.flat import uncomputed
from engine.graph.node import Node, buffer_node, const, tracking
from engine.graph.placing import within_reach
from engine.graph.primitives import transfer
from engine.runtime.device import Buffer
from engine.runtime.group.group import Spread
from engine.targets import registry

_PART_WORTH_A_PLAN = 1 << 20  # bytes


def from_storage(array: NDArray[Any], dtype: DType, device: str) -> Node:
    """A copy of an array of `dtype.storage`."""
    if device == META:
        return const(0, array.shape, dtype, META)
    allocating(array.nbytes)
    buffer = Buffer(registry.holder(device).upload(array))
    return buffer_node(buffer, array.shape, dtype, device)


def from_values(values: Any, dtype: DType, device: str) -> Node:
    """A copy of an array or of nested lists, converted to `dtype`."""
    return from_storage(encode(values, dtype), dtype, device)


def to_storage(node: Node) -> NDArray[Any]:
    """A new array of `dtype.storage` with the node's bytes."""
    forbid("reading a tensor's values", "return the tensor and read it outside")
    if node.device == META:
        raise no_values()
    realize([node := within_reach(node)])
    memory = node.buffer.memory
    array: NDArray[Any] = memory.device.download(memory, node.shape, node.dtype.storage)
    return array


def to_values(node: Node) -> NDArray[Any]:
    """A new array with the node's values; bfloat16 comes as float32."""
    return decode(to_storage(node), node.dtype)


def moved(buffer: Buffer, like: Node) -> Buffer:
    """A copy of the buffer where the TRANSFER `like` wants it."""
    source, layout = buffer.memory.device, (buffer.memory, like.shape, like.dtype.storage)
    if source.is_host:
        source.raise_faults()
    array = source.view(*layout) if source.is_host and like.numel else source.download(*layout)
    if is_group(like.device):
        return Buffer(registry.holder(like.device).upload(array, like.arg))
    return Buffer(registry.get(like.device).upload(array))


def realize(nodes: Iterable[Node]) -> None:
    """Compute the nodes, with one plan for each device. All writes so far are computed too."""
    wanted = list(nodes)
    if all(shares_buffer(node) for node in wanted) and not pending.is_halfway():
        return
    wanted += pending.drain({node.device for node in wanted})
    try:
        compute_alone(wanted)
    except faults.ERRORS:
        faults.recover(wanted, compute_alone)
        raise
    finally:
        faults.forget_writes()
    allocating(0)


def allocating(nbytes: int) -> None:
    """Called where memory is taken, at which point the backlog may be flushed."""
    if backlog.note_bytes(nbytes) and not state.tracer:
        flush_backlog()


def flush_backlog() -> None:
    """It leaves out the pending writes, which may be those of half a step."""
    backlog.flush(_compute_unasked)


def compute_alone(nodes: Sequence[Node]) -> None:
    """Without the pending writes."""
    finish_transfers(nodes)
    for device in dict.fromkeys(node.device for node in nodes if node.device != META):
        if left := [node for node in nodes if node.device == device and not shares_buffer(node)]:
            repeats.compute(left)


def _compute_unasked(wanted: Sequence[Node]) -> None:
    """On the host, what fails a check stays uncomputed, and raises when it is asked for."""
    try:
        compute_alone(wanted)
    except faults.ERRORS:
        if not all(registry.holder(node.device).is_host for node in uncomputed(wanted, True)):
            raise


def finish_transfers(wanted: Sequence[Node]) -> None:
    """Those that the nodes need."""
    # Only the transfers are listed, so that each source is freed once it has moved.
    for node in [x for x in uncomputed(wanted, across_devices=True) if x.op is Op.TRANSFER]:
        if node.buffer is None:
            node.settle(_uninitialized(node) if is_dry(node.device) else _arrived(node))


def _arrived(node: Node) -> Buffer:
    """A process computes only its own part of a large value, such as a new model's matrix."""
    (source,) = node.sources
    is_shared_out = spans_processes(node.device) and any(isinstance(x, Split) for x in node.arg)
    if not shares_buffer(source):
        if is_shared_out and node.nbytes >= _PART_WORTH_A_PLAN and not is_group(source.device):
            return _own_part(node)
        repeats.compute([source])
    return moved(source.buffer, node)


def _own_part(node: Node) -> Buffer:
    from engine.passes.sharding.collectives import own_part  # few programs need those passes

    group = registry.group(node.device)
    with tracking(False):
        part = own_part(node.sources[0], node.arg, group.places[0]).copy()
    repeats.compute([part])
    memory = moved(part.buffer, transfer(part, group.devices[0].name)).memory
    return Buffer(Spread(group, [memory], node.arg))


def _uninitialized(node: Node) -> Buffer:
    """Its source is not computed."""
    if not is_group(node.device):
        return Buffer(registry.get(node.device).allocate(node.nbytes))
    group = registry.group(node.device)
    nbytes = math.prod(part_shape(node.shape, node.arg, group.places[0])) * node.dtype.itemsize
    return Buffer(Spread(group, [group.devices[0].allocate(nbytes)], node.arg))

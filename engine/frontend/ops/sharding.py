"""Spreading a tensor over devices, and looking at its parts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from engine.base.errors import DeviceError
from engine.base.placement import (
    REPLICATED,
    Sharding,
    Split,
    is_group,
    mesh_of,
    part_shape,
)
from engine.frontend.attributes import DeviceLike, device_name
from engine.frontend.ops.operands import axis, unwrap, wrap
from engine.frontend.realize import realize
from engine.frontend.tracing import forbid
from engine.graph.node import Node, Shape, buffer_node
from engine.graph.placing import placed
from engine.graph.primitives import transfer
from engine.runtime.device import Buffer

if TYPE_CHECKING:
    from engine.frontend.tensor import Tensor

Devices = Sequence[DeviceLike] | DeviceLike  # a list, or a sharded tensor's `device`


def group_name(devices: Devices) -> str:
    """A list of one device is that device."""
    if not isinstance(devices, list | tuple):
        if not is_group(str(devices)):
            raise DeviceError(
                f"expected a list of devices, such as ['cpu', 'cpu:1'], not {devices!r}"
            )
        return device_name(str(devices))
    if not devices:
        raise DeviceError("cannot shard over no devices; list at least one")
    names = [str(name) if "@" in str(name) else device_name(name) for name in devices]
    return device_name(",".join(names))


def distributed(x: Node, group: str, placement: Sharding) -> Node:
    return placed(transfer(x, group), placement if is_group(group) else None)


def splitting(shape: Shape, group: str, dim: int | Sequence[int | None] | None) -> Sharding:
    """See `shard`."""
    mesh, dims = mesh_of(group), [*dim] if isinstance(dim, Sequence) else [dim]
    if not shape and any(each is not None for each in dims):
        raise DeviceError("a 0-d tensor has nothing to split; replicate it, with dim=None")
    split = {axis(each, len(shape)): n for n, each in enumerate(dims) if each is not None}
    if len(dims) > len(mesh) or len(split) < len(dims) - dims.count(None):
        raise DeviceError(
            f"cannot split along {dims} on a mesh of {list(mesh)}; give each of its axes a "
            "dimension of its own, or None"
        )
    found = {n: Split.even(each, shape[each], mesh[n]) for each, n in split.items()}
    return tuple(found.get(n, REPLICATED) for n in range(len(mesh)))


def shard(input: Tensor, devices: Devices, dim: int | Sequence[int | None] | None = None) -> Tensor:
    """The same value, replicated on the devices or split over them along `dim`.

    On a mesh that is over its first axis, unless `dim` has an entry for each. The first devices
    get any rows that are left over. Gradients flow back through it.
    """
    x, group = unwrap(input), group_name(devices)
    return wrap(distributed(x, group, splitting(x.shape, group, dim)))


def first_part(x: Node) -> Node:
    """Of a computed node. It shares the memory, so it is only to be read, and at once."""
    if not is_group(x.device):
        return x
    spread = x.buffer.memory
    shape, part = part_shape(x.shape, spread.sharding, spread.device.places[0]), spread.parts[0]
    return buffer_node(Buffer(part), shape, x.dtype, part.device.name)


def shards(input: Tensor) -> list[Tensor]:
    """What each of this process's devices holds, as a tensor there, with no history."""
    forbid("looking at a tensor's shards", "return the tensor and look outside")
    realize([x := unwrap(input)])
    if not is_group(x.device):
        return [input.detach()]
    spread, found = x.buffer.memory, []
    for place, part in zip(spread.device.places, spread.parts, strict=True):
        shape = part_shape(x.shape, spread.sharding, place)
        found.append(wrap(buffer_node(Buffer(part.copy()), shape, x.dtype, part.device.name)))
    return found

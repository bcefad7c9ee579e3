"""Spreading a tensor over devices, and looking at its parts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from engine.base.errors import DeviceError
from engine.base.placement import REPLICATED, Placement, Split, is_group, local_shape, members
from engine.frontend.attributes import DeviceLike, device_name
from engine.frontend.ops.operands import axis, unwrap, wrap
from engine.frontend.realize import realize
from engine.frontend.tracing import forbid
from engine.graph.node import Node, buffer_node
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


def distributed(x: Node, group: str, placement: Placement) -> Node:
    return placed(transfer(x, group), placement if is_group(group) else None)


def shard(input: Tensor, devices: Devices, dim: int | None = None) -> Tensor:
    """The same value, replicated on the devices or split over them along `dim`.

    The first devices get any rows that are left over. Gradients flow back through it.
    """
    x, group = unwrap(input), group_name(devices)
    placement: Placement = REPLICATED
    if dim is not None:
        if not x.ndim:
            raise DeviceError("a 0-d tensor has nothing to split; replicate it, with dim=None")
        dim = axis(dim, x.ndim)
        placement = Split.even(dim, x.shape[dim], len(members(group)))
    return wrap(distributed(x, group, placement))


def shards(input: Tensor) -> list[Tensor]:
    """What each of this process's devices holds, as a tensor there, with no history."""
    forbid("looking at a tensor's shards", "return the tensor and look outside")
    realize([x := unwrap(input)])
    if not is_group(x.device):
        return [input.detach()]
    spread, found = x.buffer.memory, []
    for rank, part in zip(spread.device.ranks, spread.parts, strict=True):
        shape = local_shape(x.shape, spread.placement, rank)
        found.append(wrap(buffer_node(Buffer(part.copy()), shape, x.dtype, part.device.name)))
    return found

"""The processes of an MPI job. Without a launcher such as mpirun, the job is this one process."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn, TypeVar

from engine.base.errors import ShapeError
from engine.base.placement import Split, is_group
from engine.frontend.attributes import DeviceLike, device_name
from engine.frontend.ops.operands import axis, unwrap
from engine.frontend.ops.sharding import Devices, group_name
from engine.frontend.realize import buffer_node, realize
from engine.frontend.tensor import Tensor
from engine.frontend.tracing import forbid
from engine.graph.primitives import transfer
from engine.runtime.device import Buffer
from engine.runtime.group import mpi
from engine.runtime.group.group import Spread
from engine.targets import registry

__all__ = [
    "abort",
    "all_gather_object",
    "barrier",
    "from_shards",
    "get_local_rank",
    "get_local_size",
    "get_rank",
    "get_world_size",
    "own_rows",
    "world_devices",
]

T = TypeVar("T")


def get_rank() -> int:
    return int(world.rank) if (world := mpi.world()) else 0


def get_world_size() -> int:
    return int(world.size) if (world := mpi.world()) else 1


def get_local_rank() -> int:
    """Among the job's processes on this host."""
    return mpi.place_on_host()[0]


def get_local_size() -> int:
    return mpi.place_on_host()[1]


def all_gather_object(value: T) -> list[T]:
    """Every rank's value, by rank. All must call it."""
    return list(world.allgather(value)) if (world := mpi.world()) else [value]


def barrier() -> None:
    all_gather_object(None)


def abort(status: int = 1) -> NoReturn:
    """End every process of the job."""
    if world := mpi.world():
        world.Abort(status)
    raise SystemExit(status)


def world_devices(device: DeviceLike = None) -> list[str]:
    """Each rank's device, as `shard` takes them. All must call it, each with its own device."""
    names = all_gather_object(device_name(device))
    return names if len(names) == 1 else [f"{name}@{rank}" for rank, name in enumerate(names)]


def own_rows(size: int, devices: Devices) -> list[range]:
    """For each of this process's devices, the indices that `shard` gives it of `size`."""
    if not is_group(name := group_name(devices)):
        return [range(size)]
    bounds = Split.even(0, size, registry.group(name).count).bounds
    return [range(*bounds[rank : rank + 2]) for rank in registry.group(name).ranks]


def from_shards(parts: Sequence[Tensor], devices: Devices, size: int, dim: int = 0) -> Tensor:
    """A tensor with `size` along `dim`, from just the `own_rows`. So no rank needs all of it."""
    forbid("joining shards", "join them outside and pass the tensor in")
    name, nodes = group_name(devices), [unwrap(part).detach() for part in parts]
    rows = own_rows(size, devices)
    if len(nodes) != len(rows):
        raise ShapeError(f"expected a part for each of {len(rows)} devices, but got {len(nodes)}")
    first, dim = nodes[0], axis(dim, nodes[0].ndim)
    shape = (*first.shape[:dim], size, *first.shape[dim + 1 :])
    wanted = [(first.dtype, [*shape[:dim], len(own), *shape[dim + 1 :]]) for own in rows]
    if (found := [(node.dtype, list(node.shape)) for node in nodes]) != wanted:
        raise ShapeError(f"expected the parts {wanted}, but got {found}; see own_rows")
    if not is_group(name):
        return Tensor._of(transfer(first, name))
    members = registry.group(name)
    realize(moved := [transfer(x, to.name) for x, to in zip(nodes, members.devices, strict=True)])
    memories = [node.buffer.memory.copy() for node in moved]
    spread = Spread(members, memories, Split.even(dim, size, members.count))
    return Tensor._of(buffer_node(Buffer(spread), shape, first.dtype, name))

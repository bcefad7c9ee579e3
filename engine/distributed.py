"""The processes of an MPI job. Without a launcher such as mpirun, the job is this one process."""

from __future__ import annotations

import enum
import os
from collections.abc import Sequence
from typing import Any, NoReturn, TypeVar

from engine.base.errors import DeviceError, ShapeError
from engine.base.placement import Split, is_group
from engine.frontend.attributes import DeviceLike, device_name
from engine.frontend.ops.operands import axis, unwrap
from engine.frontend.ops.sharding import Devices, group_name
from engine.frontend.realize import realize
from engine.frontend.tensor import Tensor
from engine.frontend.tracing import forbid
from engine.graph.node import buffer_node
from engine.graph.primitives import transfer
from engine.runtime.device import Buffer
from engine.runtime.group import mpi
from engine.runtime.group.group import Spread
from engine.targets import registry

__all__ = [
    "ReduceOp",
    "abort",
    "all_gather",
    "all_gather_object",
    "all_reduce",
    "barrier",
    "broadcast",
    "destroy_process_group",
    "from_shards",
    "get_local_rank",
    "get_local_size",
    "get_rank",
    "get_world_size",
    "init_process_group",
    "is_available",
    "is_initialized",
    "own_rows",
    "reduce",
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


def barrier(*, device_ids: Sequence[int] | None = None) -> None:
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


# PyTorch's process group, for scripts that run as one process


class ReduceOp(enum.Enum):
    SUM, AVG, PRODUCT, MIN, MAX = range(5)


class _ProcessGroup:
    exists = False


def _require_alone(name: str, size: int = 1, rank: int = 0) -> None:
    if (size := max(size, rank + 1, get_world_size())) > 1:
        raise DeviceError(
            f"{name} serves a job of one process, not {size}; for several devices, use "
            "Module.shard, as in docs/devices.md"
        )


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return _ProcessGroup.exists


def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: object = None,
    world_size: int = -1,
    rank: int = -1,
    **connection_options: Any,
) -> None:
    """It connects to nothing, as there is no other process."""
    size = int(os.environ.get("WORLD_SIZE") or 1) if world_size < 0 else world_size
    _require_alone("init_process_group", size, rank)
    _ProcessGroup.exists = True


def destroy_process_group() -> None:
    _ProcessGroup.exists = False


def all_reduce(tensor: Tensor, op: ReduceOp = ReduceOp.SUM) -> None:
    _require_alone("all_reduce")


def reduce(tensor: Tensor, dst: int = 0, op: ReduceOp = ReduceOp.SUM) -> None:
    _require_alone("reduce", rank=dst)


def broadcast(tensor: Tensor, src: int = 0) -> None:
    _require_alone("broadcast", rank=src)


def all_gather(tensor_list: Sequence[Tensor], tensor: Tensor) -> None:
    _require_alone("all_gather", len(tensor_list))
    tensor_list[0].detach().copy_(tensor.detach())

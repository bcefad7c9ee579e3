"""The processes of a job, and tensors in parts. Without a launcher, the job is this one process."""

from __future__ import annotations

import enum
import os
import platform
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, TypeVar

from engine.base.dtypes import DType
from engine.base.errors import DeviceError, ShapeError
from engine.base.placement import (
    DRY,
    SUMMED,
    Region,
    Sharding,
    is_group,
    members,
    part_shape,
    region,
)
from engine.frontend.attributes import DeviceLike, device_name
from engine.frontend.ops.operands import axis, unwrap
from engine.frontend.ops.sharding import Devices, group_name, splitting
from engine.frontend.realize import realize
from engine.frontend.tensor import Tensor
from engine.frontend.tracer import foreseen_placement
from engine.frontend.tracing import forbid
from engine.graph.node import Node, Shape, buffer_node, const
from engine.graph.placing import placed
from engine.graph.primitives import transfer
from engine.runtime.device import Buffer
from engine.runtime.group import job
from engine.runtime.group.group import Spread, index_of
from engine.targets import registry

__all__ = [
    "ReduceOp",
    "Region",
    "abort",
    "all_gather",
    "all_gather_object",
    "all_reduce",
    "barrier",
    "broadcast",
    "destroy_process_group",
    "dry_devices",
    "from_regions",
    "from_shards",
    "get_local_rank",
    "get_local_size",
    "get_rank",
    "get_world_size",
    "hardware_id",
    "init_process_group",
    "is_available",
    "is_initialized",
    "link_name",
    "mesh",
    "nccl_status",
    "own_regions",
    "own_rows",
    "reduce",
    "region_index",
    "stay_alone",
    "unreduced_zeros_like",
    "world_devices",
]

T = TypeVar("T")


def get_rank() -> int:
    return world.rank if (world := job.world()) else 0


def get_world_size() -> int:
    return world.size if (world := job.world()) else 1


def get_local_rank() -> int:
    """Among the job's processes on this host."""
    return world.neighbours().index(world.rank) if (world := job.world()) else 0


def get_local_size() -> int:
    return len(world.neighbours()) if (world := job.world()) else 1


def stay_alone() -> tuple[int, int]:
    """Never join the job that this process was launched into. Returns its rank, and the size."""
    return job.stay_out()[:2]


def all_gather_object(value: T) -> list[T]:
    """Every rank's value, by rank. All must call it."""
    return (
        world.gather("waits for the others' values", value) if (world := job.world()) else [value]
    )


def barrier(*, device_ids: Sequence[int] | None = None) -> None:
    all_gather_object(None)


def abort(status: int = 1) -> NoReturn:
    """End every process of the job."""
    if world := job.world():
        world.abort(status)
    raise SystemExit(status)


def world_devices(device: DeviceLike = None) -> list[str]:
    """Each rank's device, as `shard` takes them. All must call it, each with its own device."""
    names = all_gather_object(device_name(device))
    return names if len(names) == 1 else [f"{name}@{rank}" for rank, name in enumerate(names)]


def hardware_id(device: str) -> str:
    """Equal in all processes for one device, whichever cards each of them sees. It opens none."""
    kind, _, number = (name := registry.canonical(device)).partition(":")
    if kind != "cuda":
        return f"{name} on {platform.node()}"
    from engine.targets.nvidia import runtime  # most programs never load that back end

    index, dot, logical = number.partition(".")
    return runtime.uuid(int(index)).hex() + dot + logical


def dry_devices(first: str, count: int = 1) -> list[str]:
    """Devices like that one, which need not exist. They make plans for `estimate`, and run none."""
    kind, _, index = registry.canonical(first.rstrip(DRY)).partition(".")[0].partition(":")
    return [f"{kind}:{int(index or 0) + number}{DRY}" for number in range(count)]


def mesh(devices: Devices, width: int) -> str:
    """The devices in rows of `width`, as `shard` takes them. The first axis is across the rows."""
    names = members(name := group_name(devices))
    return device_name(f"{','.join(names)}/{width}") if is_group(name) else name


def link_name(devices: Devices) -> str:
    """What carries the exchanges between the devices. All ranks must call it."""
    return registry.group(group_name(devices)).links[0].axes[0].name


def nccl_status() -> str:
    """Its name and version; or why it cannot be used, and the remedy."""
    from engine.targets.nvidia.runtime import nccl  # most programs never load that back end

    try:
        return nccl.library().title
    except DeviceError as error:
        return str(error)


def own_rows(size: int, devices: Devices) -> list[range]:
    """For each of this process's devices, the indices that `shard` gives it of `size`."""
    if not is_group(name := group_name(devices)):
        return [range(size)]
    regions = registry.group(name).regions([size], splitting((size,), name, 0))
    return [runs[0] if runs else range(size, size) for (runs,) in regions]


def own_regions(tensor: Tensor) -> list[Region]:
    """What each of `tensor.shards()` holds: for each dimension, runs of the whole's indices."""
    node = unwrap(tensor)
    if not (sharding := foreseen_placement(node)):
        return [region(node.shape, (), ())]
    return registry.group(node.device).regions(node.shape, sharding)


def region_index(part: Region) -> tuple[Any, ...]:
    """The index that takes that part of a NumPy array."""
    return index_of(part)


def from_regions(like: Tensor, read: Callable[[Region], Tensor]) -> Tensor:
    """A tensor that lies as `like` does, from what `read` gives for each of its `own_regions`."""
    node = unwrap(like)
    return _joined(map(read, own_regions(like)), node.shape, node.device, foreseen_placement(node))


def from_shards(parts: Sequence[Tensor], devices: Devices, size: int, dim: int = 0) -> Tensor:
    """A tensor with `size` along `dim`, from just the `own_rows`. So no rank needs all of it."""
    name = group_name(devices)
    if len(parts) != (count := len(registry.own(name))):
        raise ShapeError(f"expected a part for each of {count} devices, but got {len(parts)}")
    given, dim = tuple(parts[0].shape), axis(dim, parts[0].ndim)
    shape = (*given[:dim], size, *given[dim + 1 :])
    return _joined(parts, shape, name, splitting(shape, name, dim) if is_group(name) else None)


def _joined(parts: Iterable[Tensor], shape: Shape, name: str, sharding: Sharding | None) -> Tensor:
    """Each part goes to its device before the next is taken."""
    forbid("joining shards", "join them outside and pass the tensor in")
    group = registry.group(name) if sharding else None
    moved: list[Node] = []
    for part, device, place in zip(
        parts, registry.own(name), group.places if group else [()], strict=True
    ):
        node = transfer(unwrap(part).detach(), device.name)
        wanted = (moved or [node])[0].dtype, list(part_shape(shape, sharding or (), place))
        if (found := (node.dtype, list(node.shape))) != wanted:
            raise ShapeError(f"expected the part {wanted}, but got {found}; see own_rows")
        realize([node])
        moved.append(node)
    if not (group and sharding):
        return Tensor._of(moved[0])
    spread = Spread(group, [node.buffer.memory.copy() for node in moved], sharding)
    return Tensor._of(buffer_node(Buffer(spread), shape, moved[0].dtype, name))


def unreduced_zeros_like(tensor: Tensor, dtype: DType | None = None) -> Tensor:
    """A total of which each device along the first axis keeps a term of its own.

    Adding a gradient to it exchanges nothing. The terms are summed when it is used otherwise.
    """
    node = unwrap(tensor)
    sharding = foreseen_placement(node)
    zeros = const(0, node.shape, dtype or node.dtype, node.device)
    return Tensor._of(placed(zeros, sharding and (SUMMED, *sharding[1:])))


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

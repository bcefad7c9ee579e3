"""A plan: compiled kernels, their launches and their memory. It is all that a runtime sees."""

from __future__ import annotations

import io
import json
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from engine.ir.program import TensorMap

ENTRY = "kernel_main"  # the function's name in every binary
ALIGNMENT = 256  # bytes, of every temporary's offset in the workspace


class Exchange(NamedTuple):
    """A collective in a kernel's place. Its slots are its operands, and then a result for each.

    shift            sends to the next device of the ring, and receives from the one before
    all_gather       lays all devices' operands end to end
    all_reduce       adds them; only for a link that says that it can
    reduce_scatter   likewise, and keeps this device's equal share of the sum
    """

    kind: str
    dtype: str
    sizes: tuple[int, ...]  # of the slots, in bytes
    axis: int  # of the mesh
    devices: int  # along it

    @property
    def sent_bytes(self) -> int:
        """By each device, on a ring. What NCCL sends cannot be seen."""
        half, count = len(self.sizes) // 2, self.devices
        whole = max(sum(self.sizes[:half]), sum(self.sizes[half:]))
        passes = 1 + (self.kind == "all_reduce")
        return whole if self.kind == "shift" else passes * whole * (count - 1) // count


@dataclass(frozen=True)
class Launch:
    """A kernel's parameters are its buffers, then its constants (int64), then its tensor maps."""

    name: str
    binary: int  # position in the plan's binaries
    blocks: int  # tasks, on a CPU
    threads: int  # in a block
    shared_bytes: int  # for each block
    slots: tuple[int, ...]  # the memory behind each of the kernel's buffers
    constants: tuple[int, ...]
    tensor_maps: tuple[TensorMap, ...]
    flops: int
    bytes: int  # the least that it must read and write
    lines: tuple[int, ...] = ()  # of the flat graph, that it computes
    written: tuple[int, ...] = ()  # of its slots; if none are given, launches keep their order
    exchange: Exchange | None = None
    is_early: bool = False  # whether it may start before those that it needs have ended


class Output(NamedTuple):
    nbytes: int
    reuses: int | None  # the input whose memory it overwrites


@dataclass(frozen=True, eq=False)
class Plan:
    """Slots are numbered through the inputs, the outputs, the fault record and the temporaries.

    Launches run as if in order. The caller supplies memory for the slots before the temporaries,
    which lie at fixed offsets in one workspace.
    """

    binaries: tuple[bytes, ...]
    launches: tuple[Launch, ...]
    inputs: int
    outputs: tuple[Output, ...]
    offsets: tuple[int, ...]
    workspace: int  # bytes
    sizes: tuple[int, ...] = ()  # of the temporaries, in bytes, if launches have `written`

    @property
    def fault_slot(self) -> int:
        """Two int64: the size of a dimension (0 while all is well) and an index that it lacks."""
        return self.inputs + len(self.outputs)

    @cached_property
    def checks(self) -> bool:
        """Whether a kernel may write the fault record."""
        return any(self.fault_slot in launch.slots for launch in self.launches)

    @cached_property
    def flops(self) -> int:
        return sum(launch.flops for launch in self.launches)

    @cached_property
    def sent_bytes(self) -> int:
        return sum(launch.exchange.sent_bytes for launch in self.launches if launch.exchange)

    def extent(self, slot: int) -> tuple[int, int]:
        """Its bytes in the workspace. Each of the caller's blocks stands for one byte below."""
        if (number := slot - self.fault_slot - 1) < 0:
            return number, number + 1
        return self.offsets[number], self.offsets[number] + self.sizes[number]


def serialize(plan: Plan) -> bytes:
    """One line of JSON, then the binaries."""
    sizes = [len(binary) for binary in plan.binaries]
    memory = [plan.offsets, plan.workspace, plan.sizes]
    header = [sizes, plan.launches, plan.inputs, plan.outputs, *memory]
    text = json.dumps(header, default=lambda record: list(vars(record).values()))
    return b"".join([text.encode(), b"\n", *plan.binaries])


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def deserialize(stored: bytes) -> Plan:
    stream = io.BytesIO(stored)
    sizes, rows, inputs, outputs, *memory = _tuples(json.loads(stream.readline()))
    launches: Any = (Launch(*row) for row in rows)
    return Plan(
        tuple(stream.read(size) for size in sizes),
        tuple(
            replace(
                launch,
                tensor_maps=tuple(TensorMap(*row) for row in launch.tensor_maps),
                exchange=launch.exchange and Exchange(*launch.exchange),
            )
            for launch in launches
        ),
        inputs,
        tuple(Output(*output) for output in outputs),
        *memory,
    )

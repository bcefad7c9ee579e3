"""Collectives through NVIDIA's NCCL, on a stream of their own beside the kernels."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.util
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from engine.base import dtypes
from engine.base.errors import DeviceError
from engine.runtime import profiling
from engine.runtime.device import Device, Span
from engine.runtime.group.link import Abandoned, Link
from engine.runtime.plan import Exchange
from engine.targets.nvidia.runtime.device import CudaDevice

_LIBRARY = "libnccl.so.2"
_SUM, _BYTE = 0, 1  # of ncclRedOp_t and ncclDataType_t
_DTYPES = {"int32": 2, "int64": 4, "float16": 6, "float32": 7, "float64": 8, "bfloat16": 9}
_NON_BLOCKING, _UNTIMED = 1, 2  # flags of a stream and of an event


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


_REDUCING = c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p
_POINT_TO_POINT = c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p
_SIGNATURES: dict[str, Sequence[Any]] = {
    "ncclGetUniqueId": [c_void_p],
    "ncclCommInitRank": [c_void_p, c_int, _UniqueId, c_int],
    "ncclCommAbort": [c_void_p],
    "ncclGroupStart": [],
    "ncclGroupEnd": [],
    "ncclAllReduce": _REDUCING,
    "ncclReduceScatter": _REDUCING,
    "ncclAllGather": [c_void_p, c_void_p, c_size_t, c_int, c_void_p, c_void_p],
    "ncclSend": _POINT_TO_POINT,
    "ncclRecv": _POINT_TO_POINT,
}


@functools.cache
def library() -> Any | None:
    """From NVIDIA's wheel, or else the system's. None if there is neither."""
    wheels = importlib.util.find_spec("nvidia")
    folders = wheels.submodule_search_locations or [] if wheels else []
    for path in [*(str(Path(folder, "nccl", "lib", _LIBRARY)) for folder in folders), _LIBRARY]:
        try:
            found = ctypes.CDLL(path)
        except OSError:
            continue
        for name, types in _SIGNATURES.items():
            getattr(found, name).argtypes = types
        found.ncclGetErrorString.restype = c_char_p
        return found
    return None


def _call(name: str, *args: Any) -> None:
    nccl = library()
    assert nccl
    if status := getattr(nccl, name)(*args):
        raise DeviceError(
            f"{name} failed: {nccl.ncclGetErrorString(status).decode()}; "
            "run again with NCCL_DEBUG=WARN to see why, and check that this NCCL was built for "
            "the driver's CUDA version or an older one"
        )


def connect(devices: Sequence[Device], world: Any | None) -> list[Link]:
    """For this process's devices. None if a process lacks NCCL, or two members are one card."""
    cards = [device for device in devices if isinstance(device, CudaDevice)]
    facts = [(card.uuid(), library() is not None) for card in cards]
    facts = world.allgather(facts[0]) if world else facts
    if len(set(facts)) < len(facts) or not all(has_library for _, has_library in facts):
        return []
    identity = _UniqueId()
    if not world or world.rank == 0:
        _call("ncclGetUniqueId", byref(identity))
    if world:
        identity = _UniqueId.from_buffer_copy(world.bcast(bytes(identity)))
        return [NcclLink(cards[0], world.rank, world.size, identity)]
    with ThreadPoolExecutor(len(cards)) as pool:  # each waits for all the others
        return list(
            pool.map(lambda n: NcclLink(cards[n], n, len(cards), identity), range(len(cards)))
        )


class NcclLink(Link):
    sums = frozenset(map(dtypes.named, _DTYPES))
    overlaps = True

    def __init__(self, device: CudaDevice, rank: int, count: int, identity: _UniqueId) -> None:
        super().__init__(device, rank, count)
        self._context, communicator = device.context, c_void_p()
        self._events: list[int] = []  # that are free
        with self._context as driver:
            self._stream = driver.create("cuStreamCreate", _NON_BLOCKING)
            _call("ncclCommInitRank", byref(communicator), count, identity, rank)
        self._communicators = [communicator]  # none once it is abandoned

    def _recorded(self, stream: int) -> int:
        driver = self._context.driver
        event = self._events.pop() if self._events else driver.create("cuEventCreate", _UNTIMED)
        driver.call("cuEventRecord", event, stream)
        return event

    def _follow(self, stream: int, event: int) -> None:
        """The wait is for the event's last recording, so the event is free again at once."""
        self._context.driver.call("cuStreamWaitEvent", stream, event, 0)
        self._events.append(event)

    def shift(self, sent: Sequence[Span], received: Sequence[Span]) -> None:
        for name, spans, step in (("ncclSend", sent, 1), ("ncclRecv", received, -1)):
            for span in spans:
                self._queue(
                    name, _address(span), span.nbytes, _BYTE, (self.rank + step) % self.count
                )

    def _queue(self, name: str, *args: Any) -> None:
        if not self._communicators:
            raise Abandoned
        _call(name, *args, *self._communicators, self._stream)

    def abandon(self) -> None:
        with contextlib.suppress(IndexError):  # another thread was first
            _call("ncclCommAbort", self._communicators.pop())

    def start(self, exchange: Exchange, operands: Sequence[Span], results: Sequence[Span]) -> int:
        """A bucket is one group of calls, which NCCL merges."""
        with self._context:
            self._follow(self._stream, self._recorded(self._context.stream))
            _call("ncclGroupStart")
            try:
                if exchange.kind == "shift":
                    self._counted_shift(operands, results)
                else:
                    for operand, result in zip(operands, results, strict=True):
                        self._collective(exchange, operand, result)
            finally:  # or this thread's later calls would never start
                _call("ncclGroupEnd")
            return self._recorded(self._stream)

    def _collective(self, exchange: Exchange, operand: Span, result: Span) -> None:
        """The bytes that NCCL sends cannot be seen, so a profile gets those of a ring."""
        places, passes = (_address(operand), _address(result)), 1 + (exchange.kind == "all_reduce")
        if exchange.kind == "all_gather":
            self._queue("ncclAllGather", *places, operand.nbytes, _BYTE)
        else:
            name = "ncclAllReduce" if exchange.kind == "all_reduce" else "ncclReduceScatter"
            count = result.nbytes // dtypes.named(exchange.dtype).itemsize
            self._queue(name, *places, count, _DTYPES[exchange.dtype], _SUM)
        whole = max(operand.nbytes, result.nbytes)
        profiling.note_sent(self.device.name, passes * whole * (self.count - 1) // self.count)

    def wait(self, ticket: int) -> None:
        with self._context:
            self._follow(self._context.stream, ticket)


def _address(span: Span) -> int:
    address: int = span.memory.handle + span.offset
    return address

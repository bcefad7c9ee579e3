"""A queue of a device, on which all work is in order, and copies to and from the host.

Each submission has a number, which a timeline semaphore reaches when it is done.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import threading
from collections import deque
from collections.abc import Callable, Sequence
from ctypes import byref, c_uint64
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.base.errors import DeviceError
from engine.base.expr import round_up
from engine.targets.vulkan.runtime import loader
from engine.targets.vulkan.runtime import structures as s
from engine.targets.vulkan.runtime.adapters import Adapter
from engine.targets.vulkan.runtime.memory import CACHED, COHERENT, VISIBLE, Allocation, Block, Heap

KERNELS, _COPIES, _HOST = 0x800, 0x1000, 0x4000  # stages
_WRITES = {KERNELS: 0x40, _COPIES: 0x1000}
_ACCESSES = {KERNELS: 0x8 | 0x20 | 0x40, _COPIES: 0x800 | 0x1000, _HOST: 0x2000}
ONCE, REPEATEDLY = 0x1, 0x4  # how commands are submitted
_RESETTABLE, _TIMELINE = 0x2, 1
_MOST_AHEAD = 64  # submissions that are not done
_PATIENCE = 10**8  # nanoseconds of a wait, after which Python can take a Ctrl-C


class Queue:
    """Hold its `lock` for any call, and to record any commands."""

    def __init__(
        self, vk: loader.Functions, device: int, adapter: Adapter, number: int, staging: int
    ) -> None:
        """Copies go through `staging` bytes: the host fills one half while the other is read."""
        self.vk, self.device, self.lock = vk, device, threading.RLock()
        self._queue = vk.make("GetDeviceQueue", device, adapter.family, number)
        pool = s.CommandPoolInfo(flags=_RESETTABLE, queueFamilyIndex=adapter.family)
        self._pool = vk.make("CreateCommandPool", device, pool, None)
        timeline = s.SemaphoreInfo(pNext=s.SemaphoreType(semaphoreType=_TIMELINE))
        self._semaphore = c_uint64(vk.make("CreateSemaphore", device, timeline, None))
        self.submitted = self._done = 0
        self._open = 0  # commands that go with the next submission
        self._idle: list[int] = []  # such commands, that are done
        self._retired: deque[tuple[int, Callable[[], object]]] = deque()

        self._staging = Allocation(Heap(vk, device, adapter, VISIBLE | COHERENT, CACHED), staging)
        start = vk.make("MapMemory", device, self._staging.memory, 0, staging, 0)
        self._staged = np.ctypeslib.as_array((ctypes.c_uint8 * staging).from_address(start))
        self._half_bytes, self._half, self._filled, self._last_uses = staging // 2, 0, 0, [0, 0]
        atexit.register(self._finish)

    def _finish(self) -> None:
        """A driver that is unloaded while it works may crash."""
        with contextlib.suppress(DeviceError), self.lock:
            self.wait(self.submitted)

    @property
    def latest(self) -> int:
        """The number of the submission with which all work so far is done."""
        return self.submitted + bool(self._open)

    # Commands

    def begin(self, usage: int) -> int:
        if usage == ONCE and self._idle:
            commands = self._idle.pop()
        else:
            info = s.CommandsInfo(commandPool=self._pool, commandBufferCount=1)
            commands = self.vk.make("AllocateCommandBuffers", self.device, info)
        self.vk.BeginCommandBuffer(commands, s.BeginInfo(flags=usage))
        return commands

    def discard(self, commands: int) -> None:
        self.vk.FreeCommandBuffers(self.device, self._pool, 1, byref(c_uint64(commands)))

    def barrier(self, commands: int, then: int, first: int = KERNELS | _COPIES) -> None:
        """Work of the stage `then` waits for all earlier work of the stages `first`."""
        self.vk.CmdPipelineBarrier(
            commands, first, then, 0, 1, _BARRIERS[first, then], 0, None, 0, None
        )

    def submit(self, recorded: Sequence[int] = ()) -> None:
        """The open commands, and then these."""
        opened, self._open = [self._open] * bool(self._open), 0
        if not (every := [*opened, *recorded]):
            return
        for commands in opened:
            self.vk.EndCommandBuffer(commands)
        number = c_uint64(self.submitted + 1)
        info = s.SubmitInfo(
            pNext=s.TimelineInfo(signalSemaphoreValueCount=1, pSignalSemaphoreValues=number),
            commandBufferCount=len(every),
            pCommandBuffers=(c_uint64 * len(every))(*every),
            signalSemaphoreCount=1,
            pSignalSemaphores=self._semaphore,
        )
        self.vk.QueueSubmit(self._queue, 1, info, 0)
        self.submitted += 1
        self._retired.append((self.submitted, partial(self._idle.extend, opened)))
        if self.submitted > self._done + _MOST_AHEAD:
            self.wait(self.submitted - _MOST_AHEAD // 2)

    def wait(self, number: int) -> None:
        if number > self._done:
            info = s.WaitInfo(
                semaphoreCount=1, pSemaphores=self._semaphore, pValues=c_uint64(number)
            )
            while self.vk.WaitSemaphores(self.device, info, _PATIENCE):
                pass
            self._done = number
        while self._retired and self._retired[0][0] <= self._done:
            self._retired.popleft()[1]()

    def synchronize(self) -> None:
        self.submit()
        self.wait(self.submitted)

    def retire(self, destroy: Callable[[], object]) -> None:
        """Call it once all work so far is done. This needs no lock, and so suits a finalizer."""
        self._retired.append((self.latest, destroy))

    # Copies

    def copy(self, destination: Block, to: int, source: Block, start: int, nbytes: int) -> None:
        commands = self._open = self._open or self.begin(ONCE)
        self.barrier(commands, _COPIES)
        region = s.BufferCopy(
            srcOffset=source.offset + start, dstOffset=destination.offset + to, size=nbytes
        )
        buffers = source.allocation.buffer, destination.allocation.buffer
        self.vk.CmdCopyBuffer(commands, *buffers, 1, region)

    def _stage(self, nbytes: int) -> tuple[Block, NDArray[np.uint8]]:
        """Host memory for a copy that is recorded next, and the same as an array."""
        if self._filled + nbytes > self._half_bytes:
            self.submit()
            self._last_uses[self._half] = self.submitted
            self._half, self._filled = 1 - self._half, 0
            self.wait(self._last_uses[self._half])
        start = self._half * self._half_bytes + self._filled
        self._filled += round_up(nbytes, 64)
        return Block(self._staging, start, nbytes), self._staged[start : start + nbytes]

    def write(self, block: Block, offset: int, array: NDArray[Any]) -> None:
        data = array.reshape(-1).view(np.uint8)
        for start in range(0, data.size, self._half_bytes):
            part = data[start : start + self._half_bytes]
            staged, memory = self._stage(part.size)
            memory[:] = part
            self.copy(block, offset + start, staged, 0, part.size)

    def read(self, block: Block, offset: int, array: NDArray[Any]) -> None:
        data = array.reshape(-1).view(np.uint8)
        for start in range(0, data.size, self._half_bytes):
            part = data[start : start + self._half_bytes]
            staged, memory = self._stage(part.size)
            self.copy(staged, 0, block, offset + start, part.size)
            self.barrier(self._open, _HOST)
            self.synchronize()
            part[:] = memory


_BARRIERS = {
    (first, then): s.MemoryBarrier(
        srcAccessMask=sum(mask for stage, mask in _WRITES.items() if stage & first),
        dstAccessMask=accesses,
    )
    for first in (KERNELS, KERNELS | _COPIES)
    for then, accesses in _ACCESSES.items()
}

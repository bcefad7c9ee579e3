"""A device's memory. Drivers allow few allocations, and make them slowly, so small ones share."""

from __future__ import annotations

import bisect
from typing import Any, NamedTuple

from engine.base.errors import OutOfMemoryError
from engine.base.expr import round_up
from engine.runtime.plan import ALIGNMENT
from engine.targets.vulkan.runtime import loader
from engine.targets.vulkan.runtime import structures as s
from engine.targets.vulkan.runtime.adapters import Adapter

# Of a type of memory. Any other flag marks one for a special purpose.
LOCAL, VISIBLE, COHERENT, CACHED = 0x1, 0x2, 0x4, 0x8
_USAGE = 0x1 | 0x2 | 0x10 | 0x20 | 0x20000  # copies, uniforms, storage and addresses
_WITH_ADDRESS = 0x2
_SLAB, _LARGE = 64 << 20, 16 << 20  # bytes; a large block has an allocation to itself


class Allocation:
    """With one buffer over all of it."""

    def __init__(self, heap: Heap, nbytes: int) -> None:
        vk, device, self.nbytes = heap.vk, heap.device, nbytes
        self.gaps = [(0, nbytes)]  # that are free, in order: (start, stop)
        self.buffer = vk.make("CreateBuffer", device, s.BufferInfo(size=nbytes, usage=_USAGE), None)
        vk.GetBufferMemoryRequirements(device, self.buffer, needs := s.MemoryRequirements())
        info = s.AllocateInfo(
            pNext=s.AllocateFlags(flags=_WITH_ADDRESS),
            allocationSize=needs.size,
            memoryTypeIndex=heap.type,
        )
        try:
            self.memory = vk.make("AllocateMemory", device, info, None)
        except OutOfMemoryError:
            vk.DestroyBuffer(device, self.buffer, None)
            raise
        vk.BindBufferMemory(device, self.buffer, self.memory, 0)
        self.address = vk.GetBufferDeviceAddress(device, s.AddressInfo(buffer=self.buffer))

    def take(self, nbytes: int) -> Block | None:
        for number, (start, stop) in enumerate(self.gaps):
            if start + nbytes <= stop:
                self.gaps[number : number + 1] = [(start + nbytes, stop)] * (start + nbytes < stop)
                return Block(self, start, nbytes)
        return None

    def give_back(self, start: int, stop: int) -> None:
        gaps = self.gaps
        number = bisect.bisect(gaps, (start, stop))
        if number < len(gaps) and gaps[number][0] == stop:
            stop = gaps.pop(number)[1]
        if number and gaps[number - 1][1] == start:
            start = gaps.pop(number := number - 1)[0]
        gaps.insert(number, (start, stop))


class Block(NamedTuple):
    allocation: Allocation
    offset: int
    nbytes: int

    @property
    def address(self) -> int:
        return self.allocation.address + self.offset


class Heap:
    """Memory of the first type that has the flags `needed`, and the fewest besides `wished`."""

    def __init__(
        self, vk: loader.Functions, device: int, adapter: Adapter, needed: int, wished: int = 0
    ) -> None:
        self.vk, self.device, self._adapter = vk, device, adapter
        sample = vk.make("CreateBuffer", device, s.BufferInfo(size=ALIGNMENT, usage=_USAGE), None)
        vk.GetBufferMemoryRequirements(device, sample, needs := s.MemoryRequirements())
        vk.DestroyBuffer(device, sample, None)
        memory = self._properties().memoryProperties
        flags = {
            number: kind.propertyFlags
            for number, kind in enumerate(memory.memoryTypes[: memory.memoryTypeCount])
            if needs.memoryTypeBits >> number & 1 and not needed & ~kind.propertyFlags
        }
        self.type = min(flags, key=lambda n: (wished & ~flags[n], flags[n] & ~(needed | wished)))
        self._number = memory.memoryTypes[self.type].heapIndex
        self.total = memory.memoryHeaps[self._number].size
        self._slabs: list[Allocation] = []
        self._held = 0  # bytes

    def _properties(self, *more: Any) -> Any:
        whole = s.chain(s.MemoryProperties2(), *more)
        loader.instance()[0].GetPhysicalDeviceMemoryProperties2(self._adapter.handle, whole)
        return whole

    def room(self) -> int:
        """The bytes that can still be allocated. Beyond them a driver may page, which is slow."""
        if not self._adapter.has_budget:
            return self.total - self._held
        self._properties(budget := s.MemoryBudget())
        return max(int(budget.heapBudget[self._number] - budget.heapUsage[self._number]), 0)

    def take(self, nbytes: int) -> Block | None:
        """None if there is no room."""
        nbytes = round_up(nbytes, ALIGNMENT)
        for slab in self._slabs if nbytes < _LARGE else ():
            if block := slab.take(nbytes):
                return block
        if (size := _SLAB if nbytes < _LARGE else nbytes) > self.room():
            return None
        try:
            allocation = Allocation(self, size)
        except OutOfMemoryError:
            return None
        self._held += size
        self._slabs += [allocation] * (nbytes < _LARGE)
        return allocation.take(nbytes)

    def give_back(self, block: Block) -> None:
        """No queued work may use it any more."""
        allocation, start, nbytes = block
        allocation.give_back(start, start + nbytes)
        if allocation.gaps == [(0, allocation.nbytes)]:
            self._slabs = [slab for slab in self._slabs if slab is not allocation]
            self.vk.DestroyBuffer(self.device, allocation.buffer, None)
            self.vk.FreeMemory(self.device, allocation.memory, None)
            self._held -= allocation.nbytes

"""One open Vulkan device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.base.errors import OutOfMemoryError
from engine.ir.target import Target
from engine.runtime.device import Device, Executable, Memory, Span
from engine.runtime.group.link import Links
from engine.runtime.plan import Plan
from engine.targets.vulkan.runtime import loader
from engine.targets.vulkan.runtime.adapters import Adapter, open_device
from engine.targets.vulkan.runtime.executable import VulkanExecutable
from engine.targets.vulkan.runtime.memory import LOCAL, Block, Heap
from engine.targets.vulkan.runtime.pipelines import Pipelines
from engine.targets.vulkan.runtime.queue import Queue

_STAGING, _ASIDE = 32 << 20, 1 << 20  # bytes


class VulkanDevice(Device):
    """A handle is a list of blocks. Only a workspace reaches beyond the first."""

    def __init__(self, name: str, adapter: Adapter, target: Target) -> None:
        super().__init__(name, target)
        self.adapter, handle = adapter, open_device(adapter)
        vk = loader.of_device(handle, f"{name} ({adapter.name})")
        self.queue = Queue(vk, handle, adapter, 0, _STAGING)
        self._aside = Queue(vk, handle, adapter, adapter.queues - 1, _ASIDE)  # under the same lock
        self.heap = Heap(vk, handle, adapter, LOCAL)
        self.pipelines = Pipelines(self.queue, adapter)

    def describe(self) -> dict[str, str]:
        adapter, target = self.adapter, self.target
        units = (
            f"{x.operand.name} {x.sums.rows.size}x{x.sums.columns.size}x{x.depth}"
            for x in target.instructions
        )
        return {
            "name": adapter.name,
            "type": adapter.kind.split()[-1],
            "discrete": "yes" if adapter.is_card else "no",
            "driver": adapter.driver,
            "memory": f"{self.heap.total / 2**30:.1f} GiB",
            "float64": "yes" if target.has("fp64") else "no",
            "subnormal numbers": "kept" if target.has("DenormPreserve32") else "may become zero",
            "matrix units": ", ".join(units) or "none",
        }

    def memory(self) -> tuple[int, int]:
        return self.heap.room(), self.heap.total

    def check_size(self, nbytes: int) -> None:
        """Of a tensor."""
        if nbytes > (largest := self.target.max_allocation):
            raise OutOfMemoryError(
                f"{self.name} cannot allocate {nbytes:,} bytes, as its driver allows {largest:,} "
                "in one piece; use a smaller batch or model"
            )

    def allocate(self, nbytes: int) -> Memory:
        self.check_size(nbytes)
        return self.allocate_workspace(nbytes)

    # Whoever has the queue's lock may collect garbage, and so take the pool's. These three take
    # the pool's and may then need the queue's, so they keep to that order.

    def allocate_workspace(self, nbytes: int) -> Memory:
        with self.queue.lock:
            return super().allocate(nbytes)

    def empty_cache(self) -> None:
        with self.queue.lock:
            super().empty_cache()

    def reserve(self, plan: Plan, link: Links | None = None) -> tuple[Executable, Memory]:
        with self._turn, self.queue.lock:
            return super().reserve(plan, link)

    def acquire(self, nbytes: int) -> list[Block] | None:
        blocks, piece = list[Block](), self.target.max_allocation
        with self.queue.lock:
            for start in range(0, nbytes, piece):
                if not (block := self.heap.take(min(nbytes - start, piece))):
                    self.free(blocks)
                    return None
                blocks.append(block)
        return blocks

    def own_block(self, nbytes: int) -> Block:
        """One for the runtime itself, which does not count as in use."""
        if not (blocks := self.acquire(nbytes)):
            self.empty_cache()
            if not (blocks := self.acquire(nbytes)):
                raise self._full(nbytes)
        return blocks[0]

    def free(self, handle: list[Block]) -> None:
        with self.queue.lock:
            self.queue.synchronize()
            for block in handle:
                self.heap.give_back(block)

    def write(self, memory: Memory, array: NDArray[Any], offset: int = 0) -> None:
        with self.queue.lock:
            self.queue.write(memory.handle[0], offset, array)
            memory.turn = 0

    def read(self, memory: Memory, array: NDArray[Any], offset: int = 0) -> None:
        with self.queue.lock:
            self.queue.read(memory.handle[0], offset, array)

    def note_results(self, results: Sequence[Memory]) -> None:
        for memory in results:
            memory.turn = self.queue.latest

    def download(self, memory: Memory, shape: Sequence[int], dtype: np.dtype[Any]) -> NDArray[Any]:
        """A small result does not wait for the plans that were queued after its own."""
        array, record = np.empty(shape, dtype), np.zeros(2, np.int64)
        with self.queue.lock:
            is_overtaken = 0 < memory.turn < self.queue.submitted
            if is_aside := is_overtaken and 0 < array.nbytes < _ASIDE:
                self.queue.wait(memory.turn)
                self._aside.read(memory.handle[0], 0, array)
                if self._faults and self._may_have_faulted:
                    self._aside.read(self._faults.handle[0], 0, record)
        return array if is_aside and not record[0] else super().download(memory, shape, dtype)

    def copy(self, destination: Span, source: Span) -> None:
        if not (nbytes := min(source.nbytes, self.target.max_allocation)):  # the pool rounds up
            return
        if (other := source.memory.device) is not self:
            other.read(source.memory, staged := np.empty(nbytes, np.uint8), source.offset)
            self.write(destination.memory, staged, destination.offset)
            return
        with self.queue.lock:
            places = destination.memory.handle[0], destination.offset, source.memory.handle[0]
            self.queue.copy(*places, source.offset, nbytes)
            destination.memory.turn = 0

    def synchronize(self) -> None:
        with self.queue.lock:
            self.queue.synchronize()

    def load(self, plan: Plan) -> Executable:
        # Before its dispatches are recorded, whose number grows with its tensors.
        self.check_size(max([0, *plan.sizes, *(output.nbytes for output in plan.outputs)]))
        return VulkanExecutable(self, plan)

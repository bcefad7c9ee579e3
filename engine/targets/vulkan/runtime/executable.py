"""A plan on a device: commands that are recorded once, and a table of its launches' addresses.

The commands know only the table, so a replay with other memory costs one small copy.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from ctypes import byref, c_uint32, c_uint64
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from engine.base.errors import DeviceError
from engine.base.expr import round_up
from engine.runtime.device import Executable, Memory
from engine.runtime.plan import Plan
from engine.targets.vulkan.runtime import structures as s
from engine.targets.vulkan.runtime.adapters import COMPUTE_STAGE
from engine.targets.vulkan.runtime.pipelines import MOVABLE_UNIFORMS
from engine.targets.vulkan.runtime.queue import KERNELS, REPEATEDLY
from engine.targets.vulkan.runtime.schedule import submissions

if TYPE_CHECKING:
    from engine.targets.vulkan.runtime.device import VulkanDevice

_COMPUTE, _TIMESTAMPS, _AT_THE_END, _IN_64_BITS = 1, 2, 0x2000, 0x1


class VulkanExecutable(Executable):
    def __init__(self, device: VulkanDevice, plan: Plan) -> None:
        self._device, self._queue, adapter = device, device.queue, device.adapter
        self._pipelines = device.pipelines.of(
            [(plan.binaries[launch.binary], launch.threads) for launch in plan.launches]
        )
        self._submissions = submissions(plan, adapter.is_card, adapter.max_blocks)
        pieces, self._offsets = np.divmod(
            np.array(plan.offsets, np.int64), device.target.max_allocation
        )
        self._pieces, self._bound = pieces + plan.fault_slot + 1, list[int]()

        # Each entry is a slot's address plus a constant. The slot after the last is at 0.
        slots, constants, self._rows = list[int](), list[int](), list[int]()
        unit = max(adapter.uniform_alignment // 8, 2)
        lengths = [round_up(len(x.slots) + len(x.constants), unit) for x in plan.launches]
        for launch, length in zip(plan.launches, lengths, strict=True):
            self._rows.append(8 * len(slots))
            slots += [*launch.slots, *[-1] * length][:length]
            constants += [*[0] * len(launch.slots), *launch.constants, *[0] * length][:length]
        self._slots, self._constants = np.array(slots, np.int64), np.array(constants, np.int64)
        longest = 8 * max([unit, *lengths])
        self._table = device.own_block(self._slots.nbytes + longest)

        self._endings: list[Callable[[], object]] = [partial(device.heap.give_back, self._table)]
        weakref.finalize(self, _retire, self._queue.retire, self._endings).atexit = False
        with self._queue.lock:
            self._set = self._describe_table(longest)
            self._recorded = self._record()
            self._endings += [partial(self._queue.discard, x) for x in self._recorded]

    def _describe_table(self, row_bytes: int) -> c_uint64:
        vk, device, table = self._queue.vk, self._queue.device, self._table
        size = s.PoolSize(type=MOVABLE_UNIFORMS, descriptorCount=1)
        info = s.DescriptorPoolInfo(maxSets=1, poolSizeCount=1, pPoolSizes=size)
        pool = vk.make("CreateDescriptorPool", device, info, None)
        self._endings.insert(0, partial(vk.DestroyDescriptorPool, device, pool, None))
        layout = self._device.pipelines.set_layout
        info = s.SetInfo(descriptorPool=pool, descriptorSetCount=1, pSetLayouts=layout)
        handle = vk.make("AllocateDescriptorSets", device, info)
        row = s.BufferRange(buffer=table.allocation.buffer, offset=table.offset, range=row_bytes)
        write = s.WriteSet(
            dstSet=handle, descriptorCount=1, descriptorType=MOVABLE_UNIFORMS, pBufferInfo=row
        )
        vk.UpdateDescriptorSets(device, 1, write, 0, None)
        return c_uint64(handle)

    def _record(self, clock: int = 0) -> list[int]:
        """Each submission's commands. With a `clock`, every dispatch runs alone, and is timed."""
        queue, vk, layout = self._queue, self._queue.vk, self._device.pipelines.layout
        recorded, query = [], 0
        for dispatches in self._submissions:
            recorded.append(commands := queue.begin(REPEATEDLY))
            if clock:
                vk.CmdResetQueryPool(commands, clock, query, len(dispatches) + 1)
            queue.barrier(commands, KERNELS)
            if clock:
                vk.CmdWriteTimestamp(commands, _AT_THE_END, clock, query)
            for number, (launch, first, blocks, waits) in enumerate(dispatches):
                if number and (waits or clock):
                    queue.barrier(commands, KERNELS, KERNELS)
                row = byref(c_uint32(self._rows[launch]))
                vk.CmdBindPipeline(commands, _COMPUTE, self._pipelines[launch].handle)
                vk.CmdBindDescriptorSets(commands, _COMPUTE, layout, 0, 1, byref(self._set), 1, row)
                vk.CmdPushConstants(commands, layout, COMPUTE_STAGE, 0, 4, byref(c_uint32(first)))
                vk.CmdDispatch(commands, blocks, 1, 1)
                if clock:
                    vk.CmdWriteTimestamp(commands, _AT_THE_END, clock, query + number + 1)
            vk.EndCommandBuffer(commands)
            query += len(dispatches) + 1
        return recorded

    def _start(self, slots: Sequence[Memory], workspace: Memory, recorded: Sequence[int]) -> None:
        blocks = [*(memory.handle[0] for memory in slots), *workspace.handle]
        if (bound := [block.address for block in blocks]) != self._bound:
            starts = np.array(bound, np.uint64).view(np.int64)
            temporaries = starts[self._pieces] + self._offsets
            addresses = np.concatenate([starts[: len(slots)], temporaries, [0]])
            self._queue.write(self._table, 0, addresses[self._slots] + self._constants)
            self._bound = bound
        for commands in recorded:
            self._queue.submit([commands])

    def run(self, slots: Sequence[Memory], workspace: Memory) -> None:
        with self._queue.lock:
            self._start(slots, workspace, self._recorded)

    def run_timed(self, slots: Sequence[Memory], workspace: Memory) -> list[float]:
        queue, vk, adapter = self._queue, self._queue.vk, self._device.adapter
        if not adapter.timestamp_bits:
            raise DeviceError(f"the driver of {adapter.name} cannot time kernels")
        times = [0.0] * len(self._rows)
        if not (count := sum(len(dispatches) + 1 for dispatches in self._submissions)):
            return times
        info, ticks = s.QueryPoolInfo(queryType=_TIMESTAMPS, queryCount=count), (c_uint64 * count)()
        with queue.lock:
            clock = vk.make("CreateQueryPool", queue.device, info, None)
            self._start(slots, workspace, recorded := self._record(clock))
            queue.synchronize()
            vk.GetQueryPoolResults(queue.device, clock, 0, count, 8 * count, ticks, 8, _IN_64_BITS)
            for commands in recorded:
                queue.discard(commands)
            vk.DestroyQueryPool(queue.device, clock, None)
        query = 0
        for dispatches in self._submissions:
            for number, dispatch in enumerate(dispatches, query):
                elapsed = (ticks[number + 1] - ticks[number]) % (1 << adapter.timestamp_bits)
                times[dispatch.launch] += elapsed * adapter.tick
            query += len(dispatches) + 1
        return times


def _retire(
    retire: Callable[[Callable[[], object]], None], endings: list[Callable[[], object]]
) -> None:
    for ending in endings:
        retire(ending)

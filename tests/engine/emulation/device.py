"""A device whose memory is NumPy's and whose binaries are the names of kernels to interpret."""

import time
import uuid
from dataclasses import dataclass

import numpy as np

from engine.runtime.device import Device, Executable
from engine.targets.nvidia.target import target_of
from tests.engine.emulation.interpreter import Program
from tests.engine.emulation.memory import POISON, Fault

# Few cores, so that blocks which stay take several tiles of a small problem.
TARGETS = (
    *(target_of(80, 3, 163 * 1024), target_of(90, 2, 227 * 1024)),
    *(target_of(75, 3, 64 * 1024), target_of(89, 3, 99 * 1024)),
)
_CAPACITY = 1 << 30  # bytes

kernels = {}


def register(kernel, target):
    kernels[key := uuid.uuid4().hex] = kernel
    return key


@dataclass
class _Allocation:
    data: np.ndarray
    asked: int = 0  # bytes. The pool rounds sizes up, but a kernel must not count on it


class EmulatedDevice(Device):
    def __init__(self, name, index):
        super().__init__(name, TARGETS[index])

    def describe(self):
        return {"name": "emulated card", "instructions": self.target.processor}

    def memory(self):
        return _CAPACITY - self.used_bytes, _CAPACITY

    def acquire(self, nbytes):
        return _Allocation(np.empty(nbytes, np.uint8)) if nbytes <= self.memory()[0] else None

    def allocate(self, nbytes):
        memory = super().allocate(nbytes)
        memory.handle.asked = nbytes
        memory.handle.data.fill(POISON)
        return memory

    def free(self, handle):
        pass

    def write(self, memory, array, offset=0):
        memory.handle.data[offset : offset + array.nbytes] = array.reshape(-1).view(np.uint8)

    def read(self, memory, array, offset=0):
        array.reshape(-1).view(np.uint8)[:] = memory.handle.data[offset : offset + array.nbytes]

    def copy(self, destination, source):
        data = source.memory.handle.data[source.offset : source.offset + source.nbytes]
        self.write(destination.memory, data, destination.offset)

    def load(self, plan):
        return _Launches(plan, self.target)

    def synchronize(self):
        pass


class _Launches(Executable):
    def __init__(self, plan, target):
        for launch in plan.launches:
            if launch.threads > target.max_threads or launch.shared_bytes > target.shared_bytes:
                raise Fault(
                    f"{launch.name} wants {launch.threads} threads and {launch.shared_bytes} "
                    f"shared bytes, but a block has {target.max_threads} and {target.shared_bytes}"
                )
        keys = [binary.decode() for binary in plan.binaries]
        if not all(key in kernels for key in keys):
            raise Fault("this plan comes from an old cache; call `install` with an empty folder")
        self.programs = [Program(kernels[key], target) for key in keys]
        self.launches = plan.launches
        self.temporaries = list(zip(plan.offsets, plan.sizes, strict=True))

    def run(self, slots, workspace):
        self.run_timed(slots, workspace)

    def run_timed(self, slots, workspace):
        workspace.handle.data.fill(POISON)
        buffers = [memory.handle.data[: memory.handle.asked] for memory in slots]
        buffers += [workspace.handle.data[at : at + size] for at, size in self.temporaries]
        seconds = []
        for launch in self.launches:
            start = time.perf_counter()
            self.programs[launch.binary].run(launch, [buffers[slot] for slot in launch.slots])
            seconds.append(time.perf_counter() - start)
        return seconds

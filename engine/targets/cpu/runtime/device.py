"""Buffers and plans on the CPU."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.base import settings
from engine.base.errors import CompileError
from engine.runtime.device import Borrowed, Device, Executable, Memory, Span
from engine.runtime.plan import ENTRY, Plan
from engine.targets.cpu.runtime import code, host
from engine.targets.cpu.runtime.memory import Allocation, host_memory
from engine.targets.cpu.runtime.pool import SCRATCH_BYTES, current_pool, use_own_pool

_WORTH_ASKING = 64 << 20  # bytes
_NOTABLE = ("avx2", "fma", "f16c", "avx512f", "avx512bf16", "neon", "bf16")


class CpuExecutable(Executable):
    """A table of (kernel, arguments, tasks) for the pool, and one array with all arguments."""

    def __init__(self, plan: Plan) -> None:
        self._libraries = [code.load(binary, ENTRY) for binary in plan.binaries]
        kernels = [library[ENTRY] for library in self._libraries]
        # Each argument is picked from: the slots' addresses, then all launches' constants.
        first_constant = plan.fault_slot + 1 + len(plan.offsets)
        constants: list[int] = []
        picks: list[int] = []
        rows = []
        for launch in plan.launches:
            if launch.shared_bytes > SCRATCH_BYTES:
                raise CompileError(
                    f"{launch.name} needs {launch.shared_bytes:,} bytes of scratch space, but a "
                    f"thread has {SCRATCH_BYTES:,}; use smaller tiles"
                )
            rows.append((kernels[launch.binary], 8 * len(picks), launch.blocks))
            picks += launch.slots
            for constant in launch.constants:
                picks.append(first_constant + len(constants))
                constants.append(constant)
        self._values = np.array([0] * first_constant + constants, np.int64)
        self._picks, self._offsets = np.array(picks, np.intp), np.array(plan.offsets, np.int64)
        self._arguments = np.zeros(len(picks), np.int64)
        self._table = np.array(rows, np.int64).reshape(-1, 3)
        self._table[:, 1] += self._arguments.ctypes.data
        self._address = self._table.ctypes.data
        self._tasks = max((launch.blocks for launch in plan.launches), default=1)

    def _bind(self, slots: Sequence[Memory], workspace: Memory) -> None:
        given = len(slots)
        self._values[:given] = [memory.handle.address for memory in slots]
        self._values[given : given + len(self._offsets)] = self._offsets + workspace.handle.address
        self._values.take(self._picks, out=self._arguments)

    def run(self, slots: Sequence[Memory], workspace: Memory) -> None:
        self._bind(slots, workspace)
        current_pool().run(self._address, len(self._table), self._tasks)

    def run_timed(self, slots: Sequence[Memory], workspace: Memory) -> list[float]:
        self._bind(slots, workspace)
        pool, times = current_pool(), []
        for row in range(len(self._table)):
            start = time.perf_counter()
            pool.run(self._address + row * self._table.strides[0], 1, self._tasks)
            times.append(time.perf_counter() - start)
        return times


class CpuDevice(Device):
    is_host = True

    def __init__(self, name: str) -> None:
        super().__init__(name, host.chosen_target())

    def describe(self) -> dict[str, str]:
        return {
            "processor": self.target.processor,
            "features": " ".join(filter(self.target.has, _NOTABLE)),
            "threads": str(settings.threads()),
        }

    def memory(self) -> tuple[int, int]:
        return host_memory()

    def acquire(self, nbytes: int) -> Allocation | None:
        if nbytes > _WORTH_ASKING and self.used_bytes + nbytes > self.memory()[1]:
            return None  # the system would agree, and kill the process later
        try:
            return Allocation(nbytes)
        except (MemoryError, OSError, OverflowError):
            return None

    def free(self, handle: Allocation) -> None:
        """A block is freed with its last reference."""

    def write(self, memory: Memory, array: NDArray[Any], offset: int = 0) -> None:
        ctypes.memmove(memory.handle.address + offset, array.ctypes.data, array.nbytes)

    def read(self, memory: Memory, array: NDArray[Any], offset: int = 0) -> None:
        ctypes.memmove(array.ctypes.data, memory.handle.address + offset, array.nbytes)

    def copy(self, destination: Span, source: Span) -> None:
        to, start = (span.memory.handle.address + span.offset for span in (destination, source))
        ctypes.memmove(to, start, source.nbytes)

    def view(self, memory: Memory, shape: Sequence[int], dtype: np.dtype[Any]) -> NDArray[Any]:
        block = (ctypes.c_byte * memory.nbytes).from_address(memory.handle.address)
        return np.ndarray(shape, dtype, memoryview(block))

    def borrow(self, address: int, nbytes: int, owner: Any) -> Borrowed:
        return Borrowed(self, SimpleNamespace(address=address), nbytes, owner)

    def address_of(self, memory: Memory) -> int:
        return int(memory.handle.address)

    def join_group(self, count: int) -> None:
        use_own_pool(max(settings.threads() // count, 1))

    def load(self, plan: Plan) -> Executable:
        return CpuExecutable(plan)

    def synchronize(self) -> None:
        """A plan has finished when `run` returns."""

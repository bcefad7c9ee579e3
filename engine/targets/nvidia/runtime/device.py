"""One NVIDIA card: its target, its memory, and copies to and from it."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from ctypes import byref, c_size_t
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from engine.base import settings
from engine.base.errors import DeviceError, OutOfMemoryError
from engine.ir.target import Target
from engine.runtime.device import Device, Memory, Span
from engine.runtime.plan import Plan
from engine.targets.nvidia.runtime.driver import Context, Driver, version_text
from engine.targets.nvidia.runtime.executable import CudaExecutable
from engine.targets.nvidia.runtime.modules import Modules
from engine.targets.nvidia.runtime.transfers import UNTIMED, RecentRuns, UploadRing
from engine.targets.nvidia.target import BASELINES, GENERATIONS, generation_of, target_of

_MULTIPROCESSORS, _MAJOR, _MINOR, _SHARED_BYTES = 16, 75, 76, 97  # CUdevice_attribute
_LEAST_DRIVERS = {89: 12040, 90: 12030}  # the first that read the PTX of these generations


def usable_capability(driver: Driver, index: int) -> int:
    """What to compile for, as in 90. It raises for a card that cannot be used, and opens none."""
    name, major, minor = _identify(driver, driver.integer("cuDeviceGet", index))
    if (capability := 10 * major + minor) < min(GENERATIONS):
        raise DeviceError(
            f"{name} has compute capability {major}.{minor}, but the engine needs 7.5 or later "
            "(T4, RTX 20 series and newer); use its OpenCL driver, or another device"
        )
    if (limit := settings.target_limit()) in BASELINES:
        capability = min(capability, int(limit.removeprefix("sm_")))
    generation = generation_of(capability)
    if generation == 89 and driver.version < _LEAST_DRIVERS[89]:
        return 80  # which lacks only the instructions for 8-bit floats
    if generation == 90:
        driver.require(_LEAST_DRIVERS[90], f"{name} (unless ENGINE_TARGET=sm_80)")
    return generation


def card_target(driver: Driver, index: int) -> Target:
    capability, card = usable_capability(driver, index), driver.integer("cuDeviceGet", index)
    cores, shared_bytes = (
        driver.integer("cuDeviceGetAttribute", attribute, card)
        for attribute in (_MULTIPROCESSORS, _SHARED_BYTES)
    )
    if capability == 75:  # so that a later card can stand in for one
        shared_bytes = min(shared_bytes, BASELINES["sm_75"].shared_bytes)
    return target_of(capability, cores, shared_bytes)


def card_uuid(driver: Driver, card: int) -> bytes:
    driver.call("cuDeviceGetUuid_v2", found := ctypes.create_string_buffer(16), card)
    return found.raw


def _identify(driver: Driver, card: int) -> tuple[str, int, int]:
    """The card's name, and the two numbers of its compute capability."""
    driver.call("cuDeviceGetName", text := ctypes.create_string_buffer(256), len(text), card)
    major, minor = (driver.integer("cuDeviceGetAttribute", each, card) for each in (_MAJOR, _MINOR))
    return text.value.decode(), major, minor


class CudaDevice(Device):
    """A handle is a device address. Everything is queued on one stream."""

    def __init__(self, name: str, index: int, driver: Driver) -> None:
        card = self._card = driver.integer("cuDeviceGet", index)
        self._card_name, major, minor = _identify(driver, card)
        self._capability = f"{major}.{minor}"
        super().__init__(name, card_target(driver, index))
        self.context = Context(driver, card)
        self.stream = self.context.stream
        self._peers: set[int] = set()  # the contexts that this one has asked to reach
        self._modules = Modules(self.context, self._card_name, self.target.shared_bytes)
        with self.context:
            self._uploads, self._recent = UploadRing(self.context), RecentRuns(self.context)
            self._handover = driver.create("cuEventCreate", UNTIMED)

    def memory(self) -> tuple[int, int]:
        free, total = c_size_t(), c_size_t()
        with self.context as driver:
            driver.call("cuMemGetInfo_v2", byref(free), byref(total))
        return free.value, total.value

    def describe(self) -> dict[str, str]:
        with self.context as driver:
            version = version_text(driver.version)
        return {
            "name": self._card_name,
            "compute capability": self._capability,
            "instructions": self.target.processor,
            "matrix units": ", ".join(
                dict.fromkeys(x.operand.name for x in self.target.instructions)
            ),
            "multiprocessors": str(self.target.cores),
            "memory": f"{self.memory()[1] / 2**30:.1f} GiB",
            "driver": f"CUDA {version}",
        }

    def acquire(self, nbytes: int) -> int | None:
        if nbytes >= 1 << 63:  # ctypes would wrap it
            return None
        with self.context as driver:
            try:
                return driver.create("cuMemAlloc_v2", nbytes)
            except OutOfMemoryError:
                return None

    def free(self, handle: int) -> None:
        self.synchronize()  # queued kernels may still use it
        with self.context as driver:
            driver.call("cuMemFree_v2", handle)

    def write(self, memory: Memory, array: NDArray[Any], offset: int = 0) -> None:
        with self._lock, self.context:
            self._uploads.send(memory.handle + offset, array.ctypes.data, array.nbytes)

    def read(self, memory: Memory, array: NDArray[Any], offset: int = 0) -> None:
        with self.context as driver:
            places = array.ctypes.data, memory.handle + offset
            driver.call("cuMemcpyDtoHAsync_v2", *places, array.nbytes, self.context.stream)
        self.synchronize()

    def download(self, memory: Memory, shape: Sequence[int], dtype: np.dtype[Any]) -> NDArray[Any]:
        """A recent result does not wait for the plans that were queued after its own."""
        if not (self._faults and math.prod(shape) and self._recent.is_overtaken(memory)):
            return super().download(memory, shape, dtype)
        array, record = np.empty(shape, dtype), np.zeros(2, np.int64)
        with self.context:
            self._recent.read(memory.turn, [(memory, array), (self._faults, record)])
        if record[0] or self.failure:
            self.raise_faults()
        return array

    def _read_faults(self, faults: Memory, record: NDArray[Any]) -> None:
        """It does not wait for later plans that check nothing."""
        if not self._recent.is_overtaken(faults):
            return self.read(faults, record)
        with self.context:
            self._recent.read(faults.turn, [(faults, record)])

    def copy(self, destination: Span, source: Span) -> None:
        to, start = (span.memory.handle + span.offset for span in (destination, source))
        own, other = self.context.handle, cast(CudaDevice, source.memory.device).context.handle
        with self.context as driver:
            if other == own:
                driver.call("cuMemcpyDtoDAsync_v2", to, start, source.nbytes, self.context.stream)
            else:
                if other not in self._peers:  # where it is refused, copies go through the host
                    self._peers.add(other)
                    driver.attempt("cuCtxEnablePeerAccess", other, 0)
                places = to, own, start, other
                driver.call("cuMemcpyPeerAsync", *places, source.nbytes, self.context.stream)

    def wait_for(self, stream: int) -> None:
        self._order(stream, self.context.stream)

    def hold_up(self, stream: int) -> None:
        self._order(self.context.stream, stream)

    def _order(self, first: int, second: int) -> None:
        with self._turn, self.context as driver:
            driver.call("cuEventRecord", self._handover, first)
            driver.call("cuStreamWaitEvent", second, self._handover, 0)

    def uuid(self) -> bytes:
        """Equal for logical devices on one card, in any process."""
        return card_uuid(self.context.driver, self._card)

    def load(self, plan: Plan) -> CudaExecutable:
        return CudaExecutable(self.context, plan, self._modules.functions(plan.binaries))

    def preload(self, binary: bytes) -> None:
        self._modules.start(binary)

    def note_results(self, results: Sequence[Memory]) -> None:
        with self.context:
            self._recent.note(results)

    def synchronize(self) -> None:
        with self.context as driver:
            driver.call("cuStreamSynchronize", self.context.stream)

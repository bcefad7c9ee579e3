"""One NVIDIA card: its target, its memory, and copies to and from it."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_size_t
from typing import Any, cast

from numpy.typing import NDArray

from engine import settings, target
from engine.errors import DeviceError, OutOfMemoryError
from engine.plan import Plan
from engine.runtime.cuda.driver import Context, Driver, version_text
from engine.runtime.cuda.executable import CudaExecutable
from engine.runtime.cuda.modules import Modules
from engine.runtime.device import Device, Memory, Span

_MULTIPROCESSORS, _MAJOR, _MINOR, _SHARED_BYTES = 16, 75, 76, 97  # CUdevice_attribute
_HOPPER_VERSION = 12030  # the first driver that reads PTX 8.3


class _UploadRing:
    """Pinned pages through which uploads go, so that the host need not wait for the card.

    It waits only on coming round to a page that the card has not yet read.
    """

    PAGES, PAGE_BYTES = 8, 1 << 20

    def __init__(self, context: Context) -> None:
        self._driver, self._stream = context.driver, context.stream
        self._start = self._driver.create("cuMemHostAlloc", self.PAGES * self.PAGE_BYTES, 0)
        untimed = 2
        self._read = [self._driver.create("cuEventCreate", untimed) for _ in range(self.PAGES)]
        self._page = self._used = 0

    def send(self, destination: int, source: int, nbytes: int) -> None:
        for done in range(0, nbytes, self.PAGE_BYTES):
            size = min(nbytes - done, self.PAGE_BYTES)
            place = self._reserve(size)
            ctypes.memmove(place, source + done, size)
            self._driver.call("cuMemcpyHtoDAsync_v2", destination + done, place, size, self._stream)

    def _reserve(self, nbytes: int) -> int:
        if self._used + nbytes > self.PAGE_BYTES:
            self._driver.call("cuEventRecord", self._read[self._page], self._stream)
            self._page, self._used = (self._page + 1) % self.PAGES, 0
            self._driver.call("cuEventSynchronize", self._read[self._page])
        place = self._start + self._page * self.PAGE_BYTES + self._used
        self._used += -(-nbytes // 64) * 64
        return place


class CudaDevice(Device):
    """A handle is a device address. Everything is queued on one stream."""

    def __init__(self, name: str, index: int, driver: Driver) -> None:
        card = self._card = driver.integer("cuDeviceGet", index)
        driver.call("cuDeviceGetName", text := ctypes.create_string_buffer(256), len(text), card)
        self._card_name = text.value.decode()
        major, minor, cores, shared_bytes = (
            driver.integer("cuDeviceGetAttribute", attribute, card)
            for attribute in (_MAJOR, _MINOR, _MULTIPROCESSORS, _SHARED_BYTES)
        )
        self._capability = f"{major}.{minor}"
        if major < 8:
            raise DeviceError(
                f"{name} ({self._card_name}) has compute capability {self._capability}, but the "
                "engine needs 8.0 or later (A100, RTX 30 series and newer); use another device"
            )
        capability = 80 if settings.target_limit() == "sm_80" else 10 * major + minor
        if capability == 90:
            driver.require(_HOPPER_VERSION, f"{self._card_name} (unless ENGINE_TARGET=sm_80)")
        super().__init__(name, target.nvidia(capability, cores, shared_bytes))
        self.context = Context(driver, card)
        self._peers: set[int] = set()  # the contexts that this one has asked to reach
        self._modules = Modules(self.context, self._card_name, shared_bytes)
        with self.context:
            self._uploads = _UploadRing(self.context)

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

    def uuid(self) -> bytes:
        """Equal for logical devices on one card, in any process."""
        found = ctypes.create_string_buffer(16)
        self.context.driver.call("cuDeviceGetUuid_v2", found, self._card)
        return found.raw

    def load(self, plan: Plan) -> CudaExecutable:
        return CudaExecutable(self.context, plan, self._modules.functions(plan.binaries))

    def synchronize(self) -> None:
        with self.context as driver:
            driver.call("cuStreamSynchronize", self.context.stream)

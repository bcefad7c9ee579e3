"""The CUDA driver's library: its functions' signatures, its errors, and a card's context."""

from __future__ import annotations

import ctypes
import functools
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from engine.base.errors import DeviceError, OutOfMemoryError

OLDEST_VERSION = 11040  # 1000 × major + 10 × minor, as the driver counts
_OUT_OF_MEMORY, _NO_DEVICE = 2, 100
_DOWNLOAD = "https://www.nvidia.com/drivers"

# A letter for each parameter: pointer or handle, int, unsigned, size, device address.
_TYPES = {"p": c_void_p, "i": c_int, "u": c_uint, "s": c_size_t, "a": c_uint64}
_SIGNATURES = {
    "cuInit": "u",
    "cuDriverGetVersion": "p",
    "cuGetErrorName": "ip",
    "cuGetErrorString": "ip",
    "cuDeviceGetCount": "p",
    "cuDeviceGet": "pi",
    "cuDeviceGetName": "pii",
    "cuDeviceGetUuid_v2": "pi",
    "cuDeviceGetAttribute": "pii",
    "cuDevicePrimaryCtxRetain": "pi",
    "cuCtxPushCurrent_v2": "p",
    "cuCtxPopCurrent_v2": "p",
    "cuCtxEnablePeerAccess": "pu",
    "cuStreamCreate": "pu",
    "cuStreamSynchronize": "p",
    "cuStreamWaitEvent": "ppu",
    "cuEventCreate": "pu",
    "cuEventRecord": "pp",
    "cuEventQuery": "p",
    "cuEventSynchronize": "p",
    "cuEventElapsedTime": "ppp",
    "cuEventDestroy_v2": "p",
    "cuMemGetInfo_v2": "pp",
    "cuMemAlloc_v2": "ps",
    "cuMemFree_v2": "a",
    "cuMemHostAlloc": "psu",
    "cuMemcpyHtoDAsync_v2": "apsp",
    "cuMemcpyDtoHAsync_v2": "pasp",
    "cuMemcpyDtoDAsync_v2": "aasp",
    "cuMemcpyPeerAsync": "apapsp",
    "cuLinkCreate_v2": "uppp",
    "cuLinkAddData_v2": "pipspupp",
    "cuLinkComplete": "ppp",
    "cuLinkDestroy": "p",
    "cuModuleLoadData": "pp",
    "cuModuleGetFunction": "ppp",
    "cuModuleUnload": "p",
    "cuLibraryUnload": "p",
    "cuLibraryLoadData": "ppppuppu",
    "cuLibraryGetKernel": "ppp",
    "cuKernelGetFunction": "pp",
    "cuFuncSetAttribute": "pii",
    "cuLaunchKernel": "puuuuuuuppp",
    "cuGraphCreate": "pu",
    "cuGraphAddKernelNode": "pppsp",
    "cuGraphAddDependencies_v2": "pppps",
    "cuGraphAddEventRecordNode": "pppsp",
    "cuGraphInstantiateWithFlags": "ppa",
    "cuGraphExecKernelNodeSetParams": "ppp",
    "cuGraphLaunch": "pp",
    "cuGraphExecDestroy": "p",
    "cuGraphDestroy": "p",
    "cuTensorMapEncodeTiled": "piuappppiiii",
    "cuTensorMapEncodeIm2col": "piuappppuupiiii",
}


def version_text(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


class Driver:
    def __init__(self, library: Any) -> None:
        self._library = library
        self._functions: dict[str, Any] = {}
        self.version = self.integer("cuDriverGetVersion")
        self.require(OLDEST_VERSION, "the engine")
        if (status := self.attempt("cuInit", 0)) == _NO_DEVICE:
            raise DeviceError(
                "the NVIDIA driver sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES"
            )
        if status:
            raise DeviceError(
                f"the NVIDIA driver does not start: {self._explain(status)}; check that nvidia-smi "
                "works, restart after a driver update, and do not fork a process that uses the GPU"
            )

    def require(self, version: int, user: str) -> None:
        if self.version < version:
            raise DeviceError(
                f"the NVIDIA driver supports CUDA {version_text(self.version)}, but {user} needs "
                f"{version_text(version)} or later; install a newer one from {_DOWNLOAD}"
            )

    def attempt(self, name: str, *args: Any) -> int:
        """Call a function, and return its status: 0 is success."""
        if (function := self._functions.get(name)) is None:
            function = getattr(self._library, name)
            function.argtypes = [_TYPES[letter] for letter in _SIGNATURES[name]]
            self._functions[name] = function
        status: int = function(*args)
        return status

    def call(self, name: str, *args: Any) -> None:
        if (status := self.attempt(name, *args)) == _OUT_OF_MEMORY:
            raise OutOfMemoryError(
                f"the GPU has no memory left for {name}; use a smaller batch or model, or stop "
                "other programs that use it"
            )
        if status:
            raise DeviceError(f"{name} failed with {self._explain(status)}")

    def integer(self, name: str, *args: Any) -> int:
        """Call a function that returns an int through its first parameter."""
        self.call(name, byref(result := c_int()), *args)
        return result.value

    def create(self, name: str, *args: Any) -> int:
        """Call a function that returns a handle or an address through its first parameter."""
        self.call(name, byref(result := c_uint64()), *args)
        return result.value

    def _explain(self, status: int) -> str:
        name, meaning = c_char_p(), c_char_p()
        self.attempt("cuGetErrorName", status, byref(name))
        self.attempt("cuGetErrorString", status, byref(meaning))
        if not (name.value and meaning.value):
            return f"error {status}"
        return f"{name.value.decode()} ({meaning.value.decode()})"


@functools.cache
def load_driver() -> Driver:
    if sys.platform == "darwin":
        raise DeviceError("macOS has no NVIDIA driver; use another device")
    name = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
    try:
        library = ctypes.CDLL(name)
    except OSError:
        raise DeviceError(
            f"no NVIDIA driver was found ({name}); if this machine has an NVIDIA GPU, install one "
            f"from {_DOWNLOAD}, and start a container with --gpus all"
        ) from None
    return Driver(library)


class Context:
    """A card's primary context, which other libraries share, and the engine's stream in it.

    `with context as driver` makes it current in this thread, and then restores the one before.
    """

    def __init__(self, driver: Driver, card: int) -> None:
        self.driver = driver
        self.handle = driver.create("cuDevicePrimaryCtxRetain", card)
        with self:
            # It keeps in order with the default stream, where others write what DLPack shares.
            self.stream = driver.create("cuStreamCreate", 0)

    def __enter__(self) -> Driver:
        self.driver.call("cuCtxPushCurrent_v2", self.handle)
        return self.driver

    def __exit__(self, *_: object) -> None:
        self.driver.attempt("cuCtxPopCurrent_v2", byref(c_void_p()))

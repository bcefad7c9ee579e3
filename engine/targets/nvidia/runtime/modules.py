"""From PTX to loaded functions. The driver's machine code is kept in the disk cache."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from ctypes import byref, c_int, c_size_t, c_void_p

from engine.base import settings
from engine.base.errors import CompileError
from engine.runtime import cache
from engine.runtime.plan import ENTRY
from engine.targets.nvidia.runtime.driver import Context

_ERROR_LOG, _ERROR_LOG_BYTES = 5, 6  # CUjit_option
_PTX = 1  # CUjitInputType
_MAX_DYNAMIC_SHARED_BYTES = 8  # CUfunction_attribute


class Modules:
    """The functions loaded on one card, which all its plans share."""

    def __init__(self, context: Context, card_name: str, shared_bytes: int) -> None:
        self._context, self._card_name, self._shared_bytes = context, card_name, shared_bytes
        self._functions: dict[bytes, int] = {}
        self._started: dict[bytes, Future[bytes | int]] = {}
        self._pool = ThreadPoolExecutor(settings.threads())

    def start(self, ptx: bytes) -> None:
        if ptx not in self._functions and ptx not in self._started:
            self._started[ptx] = self._pool.submit(self._build, ptx)

    def functions(self, binaries: Sequence[bytes]) -> list[int]:
        for ptx in sorted(binaries, key=len, reverse=True):
            self.start(ptx)
        for ptx in binaries:
            if ptx not in self._functions:
                built = self._started.pop(ptx).result()
                self._functions[ptx] = built if isinstance(built, int) else self._load(built)
        return [self._functions[ptx] for ptx in binaries]

    def _build(self, ptx: bytes) -> bytes | int:
        """Machine code, or else the loaded function.

        Only the linker hands out its machine code, but it ignores setmaxnreg, and then spills. So
        kernels with that instruction are loaded as PTX, and left to the driver's own cache.
        """
        if b"setmaxnreg" in ptx:
            return self._load_ptx(ptx)
        return cache.read("cubins", self._key(ptx)) or self._assemble(ptx)

    def _load_ptx(self, ptx: bytes) -> int:
        """As a library, since the driver assembles only one module of a context at a time."""
        with self._context as driver:
            library = driver.create("cuLibraryLoadData", ptx, None, None, 0, None, None, 0)
            kernel = driver.create("cuLibraryGetKernel", library, ENTRY.encode())
            return self._with_all_shared_memory(driver.create("cuKernelGetFunction", kernel))

    def _load(self, cubin: bytes) -> int:
        with self._context as driver:
            module = driver.create("cuModuleLoadData", cubin)
            function = driver.create("cuModuleGetFunction", module, ENTRY.encode())
            return self._with_all_shared_memory(function)

    def _with_all_shared_memory(self, function: int) -> int:
        limit = _MAX_DYNAMIC_SHARED_BYTES, self._shared_bytes
        self._context.driver.call("cuFuncSetAttribute", function, *limit)
        return function

    def _key(self, ptx: bytes) -> str:
        return cache.digest(self._context.driver.version, self._card_name, ptx)

    def _assemble(self, ptx: bytes) -> bytes:
        log = ctypes.create_string_buffer(4096)
        options = (c_int * 2)(_ERROR_LOG, _ERROR_LOG_BYTES)
        values = (c_void_p * 2)(ctypes.addressof(log), len(log))
        link, start, size = c_void_p(), c_void_p(), c_size_t()
        with self._context as driver:
            driver.call("cuLinkCreate_v2", len(options), options, values, byref(link))
            try:
                source = _PTX, ptx, len(ptx) + 1, ENTRY.encode()  # the length counts the final zero
                status = driver.attempt("cuLinkAddData_v2", link, *source, 0, None, None)
                status = status or driver.attempt("cuLinkComplete", link, byref(start), byref(size))
                if status:
                    reason = log.value.decode(errors="replace") or f"error {status}"
                    raise CompileError(f"the NVIDIA driver rejected a generated kernel: {reason}")
                cubin = ctypes.string_at(start, size.value)
            finally:
                driver.attempt("cuLinkDestroy", link)
        cache.write("cubins", self._key(ptx), cubin)
        return cubin

"""From PTX to loaded functions. The driver's machine code is kept in the disk cache."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from ctypes import byref, c_int, c_size_t, c_void_p
from weakref import WeakValueDictionary, finalize

from engine.base import settings
from engine.base.errors import CompileError
from engine.runtime import cache
from engine.runtime.plan import ENTRY
from engine.targets.nvidia.runtime.driver import Context

_ERROR_LOG, _ERROR_LOG_BYTES = 5, 6  # CUjit_option
_PTX = 1  # CUjitInputType
_MAX_DYNAMIC_SHARED_BYTES = 8  # CUfunction_attribute
_MAX_UNUSED = 256


class Function:
    """A loaded kernel, for as long as a loaded plan has it."""

    def __init__(self, handle: int) -> None:
        self.handle = handle


class Modules:
    """The functions loaded on one card, which all its plans share."""

    def __init__(self, context: Context, card_name: str, shared_bytes: int) -> None:
        self._context, self._card_name, self._shared_bytes = context, card_name, shared_bytes
        self._functions: WeakValueDictionary[bytes, Function] = WeakValueDictionary()
        self._unused: list[tuple[str, int]] = []  # the calls that unload them
        self._started: dict[bytes, Future[bytes | Function]] = {}
        self._pool = ThreadPoolExecutor(settings.threads())

    def start(self, ptx: bytes) -> None:
        if ptx not in self._functions and ptx not in self._started:
            self._started[ptx] = self._pool.submit(self._build, ptx)

    def functions(self, binaries: Sequence[bytes]) -> list[Function]:
        found = {ptx: known for ptx in binaries if (known := self._functions.get(ptx))}
        for ptx in sorted(binaries, key=len, reverse=True):
            self.start(ptx)
        for ptx in binaries:
            if ptx not in found:
                built = self._started.pop(ptx).result()
                found[ptx] = self._load(built) if isinstance(built, bytes) else built
        self._functions.update(found)
        if len(self._unused) > _MAX_UNUSED:
            self._unload_unused()
        return [found[ptx] for ptx in binaries]

    def _unload_unused(self) -> None:
        unused = [self._unused.pop() for _ in range(len(self._unused))]
        with self._context as driver:
            driver.call("cuStreamSynchronize", self._context.stream)  # some may still be running
            for call in unused:
                driver.call(*call)

    def _build(self, ptx: bytes) -> bytes | Function:
        """Machine code, or else the loaded function.

        Only the linker hands out its machine code, but it ignores setmaxnreg, and then spills. So
        kernels with that instruction are loaded as PTX, and left to the driver's own cache.
        """
        if b"setmaxnreg" in ptx:
            return self._load_ptx(ptx)
        return cache.read("cubins", self._key(ptx)) or self._assemble(ptx)

    def _load_ptx(self, ptx: bytes) -> Function:
        """As a library, since the driver assembles only one module of a context at a time."""
        with self._context as driver:
            library = driver.create("cuLibraryLoadData", ptx, None, None, 0, None, None, 0)
            kernel = driver.create("cuLibraryGetKernel", library, ENTRY.encode())
            function = driver.create("cuKernelGetFunction", kernel)
            return self._ready(function, ("cuLibraryUnload", library))

    def _load(self, cubin: bytes) -> Function:
        with self._context as driver:
            module = driver.create("cuModuleLoadData", cubin)
            function = driver.create("cuModuleGetFunction", module, ENTRY.encode())
            return self._ready(function, ("cuModuleUnload", module))

    def _ready(self, handle: int, unload: tuple[str, int]) -> Function:
        limit = _MAX_DYNAMIC_SHARED_BYTES, self._shared_bytes
        self._context.driver.call("cuFuncSetAttribute", handle, *limit)
        finalize(function := Function(handle), self._unused.append, unload)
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

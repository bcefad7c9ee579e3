"""From kernels to binaries for any target, through the caches and on all cores."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

from engine import cache, profiling
from engine.backends.llvm_cpu import CpuPrinter
from engine.backends.llvm_nvptx import NvptxPrinter
from engine.backends.opencl import OpenClPrinter
from engine.backends.workshop import Workshop
from engine.ir.program import Kernel
from engine.target import Target

_PRINTERS: dict[str, Callable[[Kernel, Target], str]] = {
    "cpu": lambda kernel, target: CpuPrinter(kernel, target).module(),
    "cuda": lambda kernel, target: NvptxPrinter(kernel, target).module(),
    "opencl": lambda kernel, target: OpenClPrinter(kernel, target).module(),
}


def source_of(kernel: Kernel, target: Target) -> str:
    return _PRINTERS[target.kind](kernel, target)


@functools.cache
def _built() -> dict[str, bytes]:
    return {}


def build(
    sources: Iterable[str], target: Target, ready: Callable[[bytes], None] = lambda binary: None
) -> list[bytes]:
    """The binary of each source: an object file for a CPU, PTX for NVIDIA.

    OpenCL's is the source itself, as only the device's driver can build it. Compiling starts while
    `sources` still yields, and `ready` gets each new binary at once, on any thread.
    """
    built, keys, missing = _built(), [], set()

    def keep(key: str, binary: bytes) -> None:
        built[key] = binary
        ready(binary)
        cache.write("kernels", key, binary)

    with Workshop(target, keep) as workshop:
        for source in sources:
            keys.append(key := cache.digest(cache.compiler_version(), target, source))
            if key in built or key in missing:
                continue
            if (stored := cache.read("kernels", key)) is None:
                missing.add(key)
                workshop.add(key, source)
            else:
                built[key] = stored
    for profile in profiling.active:
        profile.compiled += len(missing)
    return [built[key] for key in keys]

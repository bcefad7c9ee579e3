"""From kernels to binaries for any target, through the caches and on all cores."""

from __future__ import annotations

import functools
import json
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from engine import cache, profiling, settings
from engine.backends.llvm_cpu import CpuPrinter
from engine.backends.llvm_nvptx import NvptxPrinter
from engine.backends.opencl import OpenClPrinter
from engine.errors import CompileError
from engine.ir.program import Kernel
from engine.target import Target

_PRINTERS: dict[str, Callable[[Kernel, Target], str]] = {
    "cpu": lambda kernel, target: CpuPrinter(kernel, target).module(),
    "cuda": lambda kernel, target: NvptxPrinter(kernel, target).module(),
    "opencl": lambda kernel, target: OpenClPrinter(kernel, target).module(),
}
_KERNELS_PER_PROCESS = 8  # fewer would not repay its start


def source_of(kernel: Kernel, target: Target) -> str:
    return _PRINTERS[target.kind](kernel, target)


@functools.cache
def _built() -> dict[str, bytes]:
    return {}


def build(sources: Sequence[str], target: Target) -> list[bytes]:
    """The binary of each source: an object file for a CPU, PTX for NVIDIA.

    OpenCL's is the source itself, as only the device's driver can build it.
    """
    built = _built()
    keys = [cache.digest(cache.compiler_version(), target, source) for source in sources]
    missing = {}
    for key, source in zip(keys, sources, strict=True):
        if key not in built:
            if (stored := cache.read("kernels", key)) is None:
                missing[key] = source
            else:
                built[key] = stored
    for key, binary in _compile_all(missing, target).items():
        cache.write("kernels", key, binary)
        built[key] = binary
    for profile in profiling.active:
        profile.compiled += len(missing)
    return [built[key] for key in keys]


def _compile_all(sources: dict[str, str], target: Target) -> dict[str, bytes]:
    """This process takes jobs from the same queue as its helpers, and any that they fail."""
    if not sources:
        return {}
    if target.kind == "opencl":
        return {key: source.encode() for key, source in sources.items()}
    from engine.backends.llvm_compile import compile_module  # loading LLVM takes a while

    machine = target.triple, target.processor, target.features
    queue = iter(sorted(sources.items(), key=lambda job: -len(job[1])))
    binaries: dict[str, bytes] = {}

    def compile_here(jobs: Iterator[tuple[str, str]]) -> None:
        for key, source in jobs:
            try:
                binaries[key] = compile_module(source, *machine)
            except RuntimeError as error:
                raise CompileError(f"LLVM rejected a generated kernel: {error}") from error

    helpers = min(settings.threads() - 1, len(sources) // _KERNELS_PER_PROCESS)
    with ThreadPoolExecutor(max(helpers, 1)) as pool:
        for _ in range(helpers):
            pool.submit(_compile_elsewhere, queue, machine, binaries)
        compile_here(queue)
    compile_here(job for job in sources.items() if job[0] not in binaries)
    return binaries


def _compile_elsewhere(
    jobs: Iterator[tuple[str, str]], machine: Sequence[str], binaries: dict[str, bytes]
) -> None:
    command = [sys.executable, "-P", str(Path(__file__).with_name("llvm_compile.py"))]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as process:
        assert process.stdin and process.stdout
        for key, source in jobs:
            process.stdin.write(json.dumps([source, *machine]).encode() + b"\n")
            process.stdin.flush()
            size = int.from_bytes(process.stdout.read(8), "little")
            if not size or len(binary := process.stdout.read(size)) != size:
                return
            binaries[key] = binary

"""OpenCL devices, through pyopencl. A kernel's binary is its source, which the driver builds."""

from __future__ import annotations

import contextlib
import functools
import warnings
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.base import settings
from engine.base.errors import BlockSizeError, CompileError, DeviceError, OutOfMemoryError
from engine.ir.target import GPU, Target
from engine.runtime import cache
from engine.runtime.device import Device, Executable, Memory, Span
from engine.runtime.plan import ALIGNMENT, ENTRY, Launch, Plan

_MOST_THREADS = 256  # drivers that claim more allow it only to kernels with few registers
_MOST_SHARED = 64 << 10  # bytes; a CPU's driver claims its whole cache
_DRIVER_SHARED = 64  # bytes that a driver may add to each block
_SMALL_WRITE = 64 << 10  # bytes that are copied aside, so that the host need not wait
_POCL_KERNELS = 16  # in one program, as most of its time for each goes to reading its own headers
_MOST_PENDING = 64  # writes in flight
_NO_ROOM = -4, -5, -6  # CL_MEM_OBJECT_ALLOCATION_FAILURE, OUT_OF_RESOURCES, OUT_OF_HOST_MEMORY
_NO_DRIVER = (
    "no OpenCL device of version 1.2 or later was found; install your GPU's OpenCL driver (on "
    "Debian and Ubuntu: intel-opencl-icd, mesa-opencl-icd, rocm-opencl-icd or nvidia-opencl-icd), "
    "or pocl-opencl-icd to run OpenCL on the CPU"
)
TYPICAL = replace(GPU, features="+fp64", cores=64, max_threads=256, shared_bytes=47 * 1024)


def _pyopencl() -> ModuleType:
    try:
        import pyopencl
    except ImportError as error:
        raise DeviceError(f"OpenCL needs pyopencl ({error}); run `pip install pyopencl`") from error
    return pyopencl


@functools.cache
def _devices() -> list[Any]:
    """The devices of all drivers, the fastest kind first: cards, GPUs in a processor, the rest."""
    cl = _pyopencl()
    found: list[Any] = []
    with contextlib.suppress(cl.Error):  # how the loader says that it has no driver
        for platform in cl.get_platforms():
            with contextlib.suppress(cl.Error):
                found += filter(_is_usable, platform.get_devices())
    if not found:
        raise DeviceError(_NO_DRIVER)
    return sorted(found, key=_slowness)


def _is_usable(device: Any) -> bool:
    """Kernels are OpenCL C 1.2 with 64-bit integers and IEEE floats, in the host's byte order."""
    is_recent = not device.version.startswith(("OpenCL 1.0", "OpenCL 1.1"))
    has_long = device.profile == "FULL_PROFILE" or "cles_khr_int64" in device.extensions.split()
    floats = _pyopencl().device_fp_config
    is_ieee = all(device.single_fp_config & x for x in (floats.INF_NAN, floats.ROUND_TO_NEAREST))
    is_ready = device.available and device.compiler_available
    return bool(is_ready and is_recent and has_long and is_ieee and device.endian_little)


def _kind(device: Any) -> str:
    """A simulator claims to be of every kind, and an FPGA or its emulator is an accelerator."""
    kinds = _pyopencl().device_type
    return "CPU" if device.type & kinds.CPU else "GPU" if device.type & kinds.GPU else "accelerator"


def _slowness(device: Any) -> int:
    if (kind := _kind(device)) == "GPU":
        return 1 if device.host_unified_memory else 0
    return 2 if kind == "CPU" else 3


def count() -> int:
    return len(_devices())


def open_device(name: str, index: int) -> Device:
    return OpenClDevice(name, _devices()[index])


def _target_of(device: Any) -> Target:
    return replace(
        GPU,
        processor=device.name.strip(),
        features="+fp64" if "cl_khr_fp64" in device.extensions.split() else "",
        cores=device.max_compute_units,
        max_threads=min(device.max_work_group_size, device.max_work_item_sizes[0], _MOST_THREADS),
        shared_bytes=min(device.local_mem_size, _MOST_SHARED) - _DRIVER_SHARED,
    )


@dataclass
class _Built:
    """A kernel, for as long as a loaded plan has it."""

    program: Any
    name: str


class OpenClDevice(Device):
    def __init__(self, name: str, device: Any) -> None:
        super().__init__(name, _target_of(device))
        self.cl, self.device = _pyopencl(), device
        with self.reporting():
            self.context = self.cl.Context([device])
            timed = self.cl.command_queue_properties.PROFILING_ENABLE
            self.queue = self.cl.CommandQueue(self.context, properties=timed)
        exact = device.single_fp_config & self.cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self._options = ["-w", *(["-cl-fp32-correctly-rounded-divide-sqrt"] if exact else [])]
        # PoCL has a cache of its own, and asking it for a binary doubles the time of a build.
        self.keeps_binaries = device.platform.name != "Portable Computing Language"
        self._programs: weakref.WeakValueDictionary[bytes, _Built] = weakref.WeakValueDictionary()
        self._pending: deque[Any] = deque()  # events that keep their host arrays alive
        self._acquired_bytes = 0

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """Turn the driver's errors into ours."""
        try:
            yield
        except self.cl.MemoryError as error:
            raise OutOfMemoryError(
                f"{self.name} ran out of memory, with {self.used_bytes:,} bytes in use by the "
                "engine; use a smaller batch or model, or free tensors"
            ) from error
        except self.cl.Error as error:
            raise DeviceError(f"{self.name} ({self.target.processor}): {error}") from error

    def describe(self) -> dict[str, str]:
        device = self.device
        return {
            "name": self.target.processor,
            "type": _kind(device),
            "discrete": "no" if _slowness(device) else "yes",
            "driver": f"{device.platform.name.strip()} {device.driver_version.strip()}",
            "compute units": str(self.target.cores),
            "memory": f"{device.global_mem_size / 2**30:.1f} GiB",
            "float64": "yes" if self.target.has("fp64") else "no",
            "matrix units": "none",
        }

    def memory(self) -> tuple[int, int]:
        """OpenCL cannot tell what other programs use."""
        return self.device.global_mem_size - self._acquired_bytes, self.device.global_mem_size

    def allocate(self, nbytes: int) -> Memory:
        if nbytes > (largest := self.device.max_mem_alloc_size):
            raise OutOfMemoryError(
                f"{self.name} cannot allocate {nbytes:,} bytes, as its driver allows {largest:,} "
                "in one piece; use a smaller batch or model"
            )
        return super().allocate(nbytes)

    def acquire(self, nbytes: int) -> Any | None:
        cl = self.cl
        nbytes = min(nbytes, self.device.max_mem_alloc_size)  # the pool rounds sizes up
        if self._acquired_bytes + nbytes > self.device.global_mem_size:
            return None
        with self.reporting():
            try:
                buffer = cl.Buffer(self.context, cl.mem_flags.READ_WRITE, nbytes)
                # Drivers allocate at first use, so use it while a failure can still be handled.
                cl.enqueue_fill_buffer(self.queue, buffer, np.uint32(0), 0, 4)
            except cl.Error as error:
                if error.code in _NO_ROOM:
                    return None
                raise
        self._acquired_bytes += nbytes
        return buffer

    def free(self, handle: Any) -> None:
        self._acquired_bytes -= handle.size
        handle.release()  # the driver waits for the work that uses it

    def write(self, memory: Memory, array: NDArray[Any], offset: int = 0) -> None:
        with self._lock, self.reporting():
            if array.nbytes > _SMALL_WRITE:
                self.cl.enqueue_copy(self.queue, memory.handle, array, dst_offset=offset)
                return
            event = self.cl.enqueue_copy(
                self.queue, memory.handle, array.copy(), dst_offset=offset, is_blocking=False
            )
            self._pending.append(event)
            if len(self._pending) > _MOST_PENDING:
                self._pending.popleft().wait()

    def read(self, memory: Memory, array: NDArray[Any], offset: int = 0) -> None:
        with self.reporting():
            self.cl.enqueue_copy(self.queue, array, memory.handle, src_offset=offset)

    def copy(self, destination: Span, source: Span) -> None:
        if (other := source.memory.device) is not self:  # which has a context of its own
            other.read(source.memory, staged := np.empty(source.nbytes, np.uint8), source.offset)
            self.write(destination.memory, staged, destination.offset)
            return
        buffers = destination.memory.handle, source.memory.handle
        places = {"dst_offset": destination.offset, "src_offset": source.offset}
        nbytes = min(source.nbytes, self.device.max_mem_alloc_size)  # as `acquire` has it
        with self.reporting():
            self.cl.enqueue_copy(self.queue, *buffers, byte_count=nbytes, **places)

    def synchronize(self) -> None:
        with self.reporting():
            self.queue.finish()

    def load(self, plan: Plan) -> Executable:
        with self.reporting():
            return _Launches(self, plan)

    def largest_block(self, kernel: Any) -> int:
        """A kernel that takes many registers gets fewer threads than the device has."""
        question = self.cl.kernel_work_group_info.WORK_GROUP_SIZE
        return int(kernel.get_work_group_info(question, self.device))

    def programs(self, sources: Sequence[bytes]) -> list[_Built]:
        """Those that are new are built side by side."""
        found = {x: known for x in sources if (known := self._programs.get(x))}
        missing = [source for source in sources if source not in found]
        size = 1 if self.keeps_binaries else _POCL_KERNELS
        batches = [missing[start : start + size] for start in range(0, len(missing), size)]
        # The standard allows it, but the simulator crashes.
        threads = 1 if self.device.platform.name == "Oclgrind" else settings.threads()
        with warnings.catch_warnings(), ThreadPoolExecutor(threads) as pool:
            warnings.simplefilter("ignore", self.cl.CompilerWarning)  # some log on every build
            built = pool.map(self._build, map(_joined, batches))
            for batch, program in zip(batches, built, strict=True):
                found.update((x, _Built(program, f"{ENTRY}{n}")) for n, x in enumerate(batch))
        self._programs.update(found)
        return [found[source] for source in sources]

    def _build(self, source: bytes) -> Any:
        cl, device = self.cl, self.device
        driver = device.platform.version, device.driver_version, device.name
        key = cache.digest(*driver, self._options, source)
        if stored := cache.read("opencl", key):
            with contextlib.suppress(cl.Error):  # a driver may refuse its own old binary
                return cl.Program(self.context, [device], [stored]).build(self._options)
        try:
            program = cl.Program(self.context, source.decode())
            program.build(self._options, cache_dir=False)
        except cl.Error as error:
            raise CompileError(f"the driver of {self.name} rejected a kernel: {error}") from error
        if self.keeps_binaries:
            cache.write("opencl", key, program.get_info(cl.program_info.BINARIES)[0])
        return program


def _joined(sources: Sequence[bytes]) -> bytes:
    entry = ENTRY.encode()
    return b"".join(x.replace(entry, b"%b%d" % (entry, n)) for n, x in enumerate(sources))


class _Launches(Executable):
    """Each launch has a kernel object of its own, so a replay sets only the buffers that moved."""

    def __init__(self, device: OpenClDevice, plan: Plan) -> None:
        self._device, self._programs = device, device.programs(plan.binaries)
        self._launches: list[tuple[Any, tuple[int], tuple[int]]] = []
        workspace = plan.fault_slot + 1  # stands for all temporaries
        self._uses: list[list[tuple[Any, int]]] = [[] for _ in range(workspace + 1)]
        self._bound: list[Any] = [None] * len(self._uses)
        for launch in plan.launches:
            kernel = self._kernel(plan, launch)
            for position, slot in enumerate(launch.slots):
                self._uses[min(slot, workspace)].append((kernel, position))
            self._launches.append((kernel, (launch.blocks * launch.threads,), (launch.threads,)))

    def _kernel(self, plan: Plan, launch: Launch) -> Any:
        device, first_temporary = self._device, plan.fault_slot + 1
        starts = [
            plan.offsets[slot - first_temporary] // ALIGNMENT if slot >= first_temporary else 0
            for slot in launch.slots
        ]
        numbers = [*map(np.int64, launch.constants), *map(np.uint32, starts)]
        size = (8 + 4) * len(launch.slots) + 8 * len(launch.constants)
        if size > device.device.max_parameter_size:
            raise CompileError(
                f"{launch.name} takes {size:,} bytes of arguments, but {device.name} allows "
                f"{device.device.max_parameter_size:,}; compute some of its inputs first"
            )
        built = self._programs[launch.binary]
        kernel = device.cl.Kernel(built.program, built.name)
        if (allowed := device.largest_block(kernel)) < launch.threads:
            raise BlockSizeError(
                f"{launch.name} has blocks of {launch.threads} threads, but {device.name} allows "
                f"this kernel {allowed}",
                allowed,
            )
        for position, number in enumerate(numbers, start=len(launch.slots)):
            kernel.set_arg(position, number)
        return kernel

    def _start(self, slots: Sequence[Memory], workspace: Memory) -> list[Any]:
        for slot, memory in enumerate([*slots, workspace]):
            if self._bound[slot] is not memory.handle:
                for kernel, position in self._uses[slot]:
                    kernel.set_arg(position, memory.handle)
                self._bound[slot] = memory.handle
        queue, enqueue = self._device.queue, self._device.cl.enqueue_nd_range_kernel
        events = [enqueue(queue, *launch) for launch in self._launches]
        queue.flush()
        return events

    def run(self, slots: Sequence[Memory], workspace: Memory) -> None:
        with self._device.reporting():
            self._start(slots, workspace)

    def run_timed(self, slots: Sequence[Memory], workspace: Memory) -> list[float]:
        with self._device.reporting():
            events = self._start(slots, workspace)
            self._device.queue.finish()
            return [(event.profile.end - event.profile.start) * 1e-9 for event in events]

"""The machine's physical devices: what each can do, which are usable, and opening one."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from ctypes import c_float, c_uint64
from dataclasses import dataclass
from typing import Any

from engine.base.errors import DeviceError
from engine.runtime.plan import ALIGNMENT
from engine.targets.vulkan.runtime import loader
from engine.targets.vulkan.runtime import structures as s

AMD, INTEL, NVIDIA = 0x1002, 0x8086, 0x10DE
COMPUTE_STAGE = 0x20
# The features that kernels cannot do without, each in a user's words.
REQUIRED = {
    "bufferDeviceAddress": "buffer addresses",
    "timelineSemaphore": "timeline semaphores",
    "shaderInt64": "64-bit integers",
    "shaderInt16": "16-bit integers",
    "shaderInt8": "8-bit integers",
    "storageBuffer16BitAccess": "16-bit storage",
    "storageBuffer8BitAccess": "8-bit storage",
    "shaderSignedZeroInfNanPreserveFloat32": "infinities and NaN",
}
# By VkPhysicalDeviceType, the fastest first, with a guess at the cores of one that does not tell.
_KINDS = {
    2: ("discrete GPU", 32),
    1: ("integrated GPU", 8),
    3: ("virtual GPU", 8),
    4: ("CPU", 2),
    0: ("accelerator", 8),
}
_ELEMENTS, _FLOAT32, _IN_SUBGROUPS = {0: "float16", 1000141000: "bfloat16"}, 1, 3
_GRAPHICS_QUEUE, _COMPUTE_QUEUE, _SHUFFLES = 0x1, 0x2, 0x11
_MOST_THREADS, _MOST_METAL_THREADS = 1024, 512  # Metal allows a heavy kernel fewer than it claims
_VAST = 1 << 48  # bytes; some drivers give their limit as the largest number there is
_BUDGET, _PORTABLE = "VK_EXT_memory_budget", "VK_KHR_portability_subset"
_PROPERTIES = {
    **dict.fromkeys((s.DriverProperties, s.SubgroupProperties, s.FloatProperties), ""),
    s.AllocationProperties: "",
    s.BufferProperties: "VK_KHR_maintenance4",
    s.SubgroupSizeProperties: "VK_EXT_subgroup_size_control",
    s.NvidiaProperties: "VK_NV_shader_sm_builtins",
    s.AmdProperties: "VK_AMD_shader_core_properties2",
}


@dataclass(frozen=True, kw_only=True)
class Adapter:
    name: str
    kind: str
    features: frozenset[str]  # by Vulkan's names, with its controls of floating point
    cores: int
    max_threads: int
    shared_bytes: int
    subgroup: int  # threads, if they can exchange registers and every subgroup is full; or else 0
    pins_subgroups: bool = False  # whether a pipeline must ask for that size
    matrices: tuple[tuple[str, int, int, int], ...] = ()  # (type, rows, columns, depth)
    vendor: int = 0
    driver: str = ""
    extensions: frozenset[str] = frozenset()
    max_blocks: int = 65535  # of a dispatch
    max_allocation: int = 1 << 30  # bytes
    uniform_alignment: int = 256  # bytes
    tick: float = 0  # seconds, of a timestamp
    timestamp_bits: int = 0
    family: int = 0  # of queues
    queues: int = 1  # of that family, at most two
    handle: int = 0

    @property
    def is_card(self) -> bool:
        return self.kind == "discrete GPU"

    @property
    def has_budget(self) -> bool:
        return _BUDGET in self.extensions


@functools.cache
def adapters() -> list[Adapter]:
    """Those that are usable, the fastest kind first."""
    vk, instance = loader.instance()
    usable, reasons = [], []
    try:
        handles = vk.listed("EnumeratePhysicalDevices", c_uint64, instance)
    except DeviceError:  # how the loader says that its drivers have no device
        handles = []
    for handle in handles:
        try:
            usable.append(checked(_read(handle)))
        except DeviceError as error:
            reasons.append(str(error))
    if not usable:
        raise DeviceError("; ".join(reasons) or f"no Vulkan device was found; {loader.REMEDY}")
    order = [kind for kind, _ in _KINDS.values()]
    return sorted(usable, key=lambda adapter: order.index(adapter.kind))


def checked(adapter: Adapter) -> Adapter:
    if missing := [f"{x} ({name})" for name, x in REQUIRED.items() if name not in adapter.features]:
        raise DeviceError(f"{adapter.name} lacks {', '.join(missing)}; update its driver")
    return adapter


def _flags(record: Any) -> Iterator[str]:
    return (name for name, _ in record._fields_ if name not in ("_", "sType", "pNext"))


def _present(*records: Any) -> frozenset[str]:
    return frozenset(name for x in records for name in _flags(x) if getattr(x, name))


def _read(handle: int) -> Adapter:
    vk, _ = loader.instance()
    vk.GetPhysicalDeviceProperties2(handle, whole := s.Properties2())
    basics, limits = whole.properties, whole.properties.limits
    name, (kind, cores) = basics.deviceName.decode(errors="replace"), _KINDS[basics.deviceType]
    if basics.apiVersion < loader.VERSION:
        raise DeviceError(f"{name} lacks Vulkan 1.2; update its driver")
    listed = vk.listed("EnumerateDeviceExtensionProperties", s.ExtensionProperties, handle, None)
    extensions = frozenset(x.extensionName.decode() for x in listed)

    facts = {record: record() for record in _PROPERTIES}
    known = [facts[record] for record, x in _PROPERTIES.items() if x in {"", *extensions}]
    vk.GetPhysicalDeviceProperties2(handle, s.chain(s.Properties2(), *known))
    features = _features(handle, extensions) | _present(facts[s.FloatProperties])
    subgroup, is_pinned = _subgroup(facts, features, basics.vendorID)
    threads = min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0])
    threads = min(threads, _MOST_METAL_THREADS if _PORTABLE in extensions else _MOST_THREADS)
    if is_pinned:
        threads = min(
            threads, subgroup * facts[s.SubgroupSizeProperties].maxComputeWorkgroupSubgroups
        )
    driver, largest = (
        facts[s.DriverProperties],
        facts[s.AllocationProperties].maxMemoryAllocationSize,
    )
    largest = min(largest, facts[s.BufferProperties].maxBufferSize or largest)
    family, queues = _queue_family(handle, name)
    told = facts[s.NvidiaProperties].shaderSMCount or facts[s.AmdProperties].activeComputeUnitCount
    return Adapter(
        name=name,
        kind=kind,
        features=features,
        cores=told or cores,
        max_threads=1 << threads.bit_length() - 1,
        shared_bytes=limits.maxComputeSharedMemorySize,
        subgroup=subgroup,
        pins_subgroups=is_pinned,
        matrices=tuple(_matrices(handle)) if "cooperativeMatrix" in features else (),
        vendor=basics.vendorID,
        driver=b" ".join([driver.driverName, driver.driverInfo]).decode(errors="replace"),
        extensions=extensions,
        max_blocks=limits.maxComputeWorkGroupCount[0],
        max_allocation=min(largest, _VAST) // ALIGNMENT * ALIGNMENT,
        uniform_alignment=limits.minUniformBufferOffsetAlignment,
        tick=limits.timestampPeriod * 1e-9,
        timestamp_bits=queues.timestampValidBits,
        family=family,
        queues=min(queues.queueCount, 2),
        handle=handle,
    )


def _features(handle: int, extensions: frozenset[str]) -> frozenset[str]:
    whole, others = (
        s.Features2(),
        [x() for x, name in s.FEATURES.items() if name in {"", *extensions}],
    )
    loader.instance()[0].GetPhysicalDeviceFeatures2(handle, s.chain(whole, *others))
    return _present(whole.features, *others)


def _subgroup(facts: dict[Any, Any], features: frozenset[str], vendor: int) -> tuple[int, bool]:
    """Intel's threads have too few registers in subgroups of 32, and AMD's waste them in 64."""
    usual, sizes = facts[s.SubgroupProperties], facts[s.SubgroupSizeProperties]
    shuffles = usual.supportedStages & COMPUTE_STAGE and not ~usual.supportedOperations & _SHUFFLES
    if not (shuffles and "computeFullSubgroups" in features):
        return 0, False
    can_choose = "subgroupSizeControl" in features and sizes.minSubgroupSize < sizes.maxSubgroupSize
    if not (can_choose and sizes.requiredSubgroupSizeStages & COMPUTE_STAGE):
        return usual.subgroupSize, False
    wished = 16 if vendor == INTEL else 32
    return min(max(wished, sizes.minSubgroupSize), sizes.maxSubgroupSize), True


def _matrices(handle: int) -> Iterator[tuple[str, int, int, int]]:
    function = "GetPhysicalDeviceCooperativeMatrixPropertiesKHR"
    for x in loader.instance()[0].listed(function, s.MatrixProperties, handle):
        sums_fit = x.CType == x.ResultType == _FLOAT32 and not x.saturatingAccumulation
        if sums_fit and x.AType == x.BType in _ELEMENTS and x.scope == _IN_SUBGROUPS:
            yield _ELEMENTS[x.AType], x.MSize, x.NSize, x.KSize


def _queue_family(handle: int, name: str) -> tuple[int, Any]:
    """One without graphics if there is any, so that the desktop goes on drawing."""
    function = "GetPhysicalDeviceQueueFamilyProperties"
    families = loader.instance()[0].listed(function, s.QueueFamilyProperties, handle)
    if not (able := [n for n, x in enumerate(families) if x.queueFlags & _COMPUTE_QUEUE]):
        raise DeviceError(f"{name} has no queue that computes")
    best = min(able, key=lambda n: families[n].queueFlags & _GRAPHICS_QUEUE)
    return best, families[best]


def open_device(adapter: Adapter) -> int:
    """With the features that the adapter has, and no others."""
    whole, others, extensions = s.Features2(), [], {_BUDGET, _PORTABLE} & adapter.extensions
    for name in adapter.features.intersection(_flags(whole.features)):
        setattr(whole.features, name, 1)
    for record, extension in s.FEATURES.items():
        if names := adapter.features.intersection(_flags(record)):
            others.append(record(**dict.fromkeys(names, 1)))
            extensions |= {extension} - {""}
    queue = s.QueueInfo(
        queueFamilyIndex=adapter.family,
        queueCount=adapter.queues,
        pQueuePriorities=(c_float * 2)(0.5, 0.5),
    )
    info = s.DeviceInfo(
        queueCreateInfoCount=1, pQueueCreateInfos=queue, **loader.strings(sorted(extensions))
    )
    vk, _ = loader.instance()
    return vk.make("CreateDevice", adapter.handle, s.chain(info, whole, *others), None)

"""The system's Vulkan loader, through ctypes: its functions, and their errors as ours."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_uint32, c_uint64, c_void_p
from typing import Any

from engine.base.errors import DeviceError, OutOfMemoryError
from engine.targets.vulkan.runtime import structures

VERSION = 1 << 22 | 2 << 12  # 1.2
_NEWEST = 1 << 22 | 3 << 12  # whose limits a device may also tell
_LIBRARIES = {
    "win32": ["vulkan-1.dll"],
    "darwin": ["libvulkan.1.dylib", "/opt/homebrew/lib/libvulkan.1.dylib"],
}.get(sys.platform, ["libvulkan.so.1"])
REMEDY = (
    "install your GPU's graphics driver (on Debian and Ubuntu: mesa-vulkan-drivers for AMD and "
    "Intel; on macOS: `brew install molten-vk vulkan-loader`)"
)
_PORTABILITY = "VK_KHR_portability_enumeration"  # without which the loader hides MoltenVK
_NO_ROOM, _LOST = (-1, -2, -10), -4  # the host's memory, the device's, and too many allocations

# Parameters: i is 32 bits, and p is 64, for a pointer, a handle or a size. A ! returns no status.
_SIGNATURES = {
    **{"CreateInstance": "ppp", "EnumerateInstanceExtensionProperties": "ppp"},
    **{"EnumeratePhysicalDevices": "ppp", "EnumerateDeviceExtensionProperties": "pppp"},
    **{"GetPhysicalDeviceProperties2": "pp!", "GetPhysicalDeviceFeatures2": "pp!"},
    **{
        "GetPhysicalDeviceMemoryProperties2": "pp!",
        "GetPhysicalDeviceQueueFamilyProperties": "ppp!",
    },
    **{"GetPhysicalDeviceCooperativeMatrixPropertiesKHR": "ppp", "CreateDevice": "pppp"},
    **{"GetDeviceQueue": "piip!", "CreateBuffer": "pppp", "DestroyBuffer": "ppp!"},
    **{"GetBufferMemoryRequirements": "ppp!", "AllocateMemory": "pppp", "FreeMemory": "ppp!"},
    **{"BindBufferMemory": "pppp", "MapMemory": "ppppip", "GetBufferDeviceAddress": "pp!"},
    **{"CreateShaderModule": "pppp", "DestroyShaderModule": "ppp!", "CreatePipelineLayout": "pppp"},
    **{"CreateComputePipelines": "ppippp", "DestroyPipeline": "ppp!"},
    **{"CreateDescriptorSetLayout": "pppp", "AllocateDescriptorSets": "ppp"},
    **{"CreateDescriptorPool": "pppp", "DestroyDescriptorPool": "ppp!"},
    **{"UpdateDescriptorSets": "pipip!", "CreateCommandPool": "pppp", "CreateSemaphore": "pppp"},
    **{"AllocateCommandBuffers": "ppp", "BeginCommandBuffer": "pp", "EndCommandBuffer": "p"},
    **{"FreeCommandBuffers": "ppip!", "QueueSubmit": "pipp", "WaitSemaphores": "ppp"},
    **{"GetSemaphoreCounterValue": "ppp", "CreateQueryPool": "pppp", "DestroyQueryPool": "ppp!"},
    **{"GetQueryPoolResults": "ppiipppi", "CmdResetQueryPool": "ppii!"},
    **{"CmdWriteTimestamp": "pipi!", "CmdCopyBuffer": "pppip!", "CmdBindPipeline": "pip!"},
    **{"CmdPipelineBarrier": "piiiipipip!", "CmdBindDescriptorSets": "pipiipip!"},
    **{"CmdPushConstants": "ppiiip!", "CmdDispatch": "piii!"},
}


class Functions:
    """Those of an instance or of a device, without their `vk`. A structure is passed by address."""

    def __init__(self, find: Callable[[bytes], int], owner: str) -> None:
        self._find, self._owner = find, owner

    def __getattr__(self, name: str) -> Any:
        signature = _SIGNATURES[name]
        kinds = [c_uint32 if letter == "i" else c_void_p for letter in signature.rstrip("!")]
        result = c_uint64 if signature[-1] == "!" else ctypes.c_int32
        function = ctypes.CFUNCTYPE(result, *kinds)(self._find(f"vk{name}".encode()))

        def call(*args: Any) -> Any:
            status = function(*[byref(x) if isinstance(x, ctypes.Structure) else x for x in args])
            if status < 0:
                raise self.error(name, status)
            return status

        setattr(self, name, call)
        return call

    def error(self, name: str, status: int) -> DeviceError:
        if status in _NO_ROOM:
            return OutOfMemoryError(
                f"{self._owner} ran out of memory in vk{name}; use a smaller batch or model, or "
                "free tensors"
            )
        if status == _LOST:
            return DeviceError(
                f"{self._owner} was lost, and its tensors with it: the driver reset the device, or "
                "the system's watchdog ended a long kernel. Start the program again; if it recurs, "
                "use a smaller batch or update the driver"
            )
        return DeviceError(f"{self._owner}: vk{name} failed with the status {status}")

    def make(self, name: str, *args: Any) -> int:
        """Call a function whose last parameter takes a new handle."""
        getattr(self, name)(*args, byref(handle := c_uint64()))
        return handle.value

    def listed(self, name: str, kind: Any, *args: Any) -> Sequence[Any]:
        """Call a function that first counts its results, and then writes them."""
        getattr(self, name)(*args, byref(count := c_uint32()), None)
        items = (kind * count.value)(*(kind() for _ in range(count.value)))
        getattr(self, name)(*args, byref(count), items)
        return items[: count.value]


def strings(names: Sequence[str]) -> dict[str, Any]:
    """The fields that enable these extensions."""
    pointers = (c_char_p * len(names))(*(name.encode() for name in names))
    return {"enabledExtensionCount": len(names), "ppEnabledExtensionNames": pointers}


@functools.cache
def _library() -> ctypes.CDLL:
    for name in _LIBRARIES:
        try:
            library = ctypes.CDLL(name)
        except OSError:
            continue
        for function in (library.vkGetInstanceProcAddr, library.vkGetDeviceProcAddr):
            function.argtypes, function.restype = [c_void_p, c_char_p], c_void_p
        return library
    raise DeviceError(f"Vulkan's loader, {_LIBRARIES[0]}, was not found; {REMEDY}")


@functools.cache
def instance() -> tuple[Functions, int]:
    find = _library().vkGetInstanceProcAddr
    vk = Functions(functools.partial(find, None), "Vulkan")
    known = vk.listed("EnumerateInstanceExtensionProperties", structures.ExtensionProperties, None)
    names = [_PORTABILITY] * any(x.extensionName.decode() == _PORTABILITY for x in known)
    application = structures.ApplicationInfo(apiVersion=_NEWEST)
    info = structures.InstanceInfo(flags=len(names), pApplicationInfo=application, **strings(names))
    try:
        handle = vk.make("CreateInstance", info, None)
    except DeviceError as error:
        raise DeviceError(f"no Vulkan driver was found; {REMEDY}") from error
    return Functions(functools.partial(find, handle), "Vulkan"), handle


def of_device(handle: int, owner: str) -> Functions:
    return Functions(functools.partial(_library().vkGetDeviceProcAddr, handle), owner)

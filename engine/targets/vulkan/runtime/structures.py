"""The structures of Vulkan 1.2 and a few extensions, with the fields and the names of its headers.

A run of fields that are of no use here is `_`.
"""

from __future__ import annotations

import ctypes
from typing import Any

_TYPES: dict[str, Any] = {
    **{"char": ctypes.c_char, "u32": ctypes.c_uint32, "u64": ctypes.c_uint64},
    **{"float": ctypes.c_float, "pointer": ctypes.c_void_p},
}


class Structure(ctypes.Structure):
    """A pointer's field takes any object of ctypes, and keeps it alive."""

    NUMBER: int | None  # its sType

    def __init__(self, **fields: Any) -> None:
        super().__init__()
        self._kept, kinds = fields, dict(field[:2] for field in self._fields_)
        if self.NUMBER is not None:
            self.sType = self.NUMBER
        for name, value in fields.items():
            is_object = kinds[name] is ctypes.c_void_p and not isinstance(value, int | None)
            setattr(self, name, ctypes.addressof(value) if is_object else value)


def _structure(name: str, number: int | None, *groups: str) -> Any:
    """Each group is a type, perhaps with a count as in u32*3, and the names of its fields."""
    fields = []
    for group in (*(() if number is None else ("u32 sType", "pointer pNext")), *groups):
        kind, *names = group.split()
        element, _, count = kind.partition("*")
        fields += [(x, _TYPES[element] * int(count) if count else _TYPES[element]) for x in names]
    _TYPES[name] = type(name, (Structure,), {"_fields_": fields, "NUMBER": number})
    return _TYPES[name]


def chain(first: Any, *others: Any) -> Any:
    """Links them by pNext."""
    for before, after in zip((first, *others), others, strict=False):
        before.pNext, before._next = ctypes.addressof(after), after
    return first


# What a device is and has

ExtensionProperties = _structure("ExtensionProperties", None, "char*256 extensionName", "u32 _")
_structure(
    "PhysicalDeviceLimits",
    None,
    *("u32*54 _", "u32 maxComputeSharedMemorySize", "u32*3 maxComputeWorkGroupCount"),
    *("u32 maxComputeWorkGroupInvocations", "u32*3 maxComputeWorkGroupSize", "u64*9 _"),
    *("u64 minUniformBufferOffsetAlignment", "u64*12 _", "float timestampPeriod", "u32*19 _"),
)
_structure(
    "PhysicalDeviceProperties",
    None,
    *("u32 apiVersion driverVersion vendorID deviceID deviceType", "char*256 deviceName"),
    *("char*16 _", "PhysicalDeviceLimits limits", "u32*5 _"),
)
Properties2 = _structure(
    "PhysicalDeviceProperties2", 1000059001, "PhysicalDeviceProperties properties"
)
DriverProperties = _structure(
    "PhysicalDeviceDriverProperties",
    1000196000,
    *("u32 driverID", "char*256 driverName driverInfo", "u32 _"),
)
SubgroupProperties = _structure(
    "PhysicalDeviceSubgroupProperties",
    1000094000,
    "u32 subgroupSize supportedStages supportedOperations _",
)
SubgroupSizeProperties = _structure(
    "PhysicalDeviceSubgroupSizeControlProperties",
    1000225000,
    "u32 minSubgroupSize maxSubgroupSize maxComputeWorkgroupSubgroups requiredSubgroupSizeStages",
)
AllocationProperties = _structure(
    "PhysicalDeviceMaintenance3Properties", 1000168000, "u32 _", "u64 maxMemoryAllocationSize"
)
BufferProperties = _structure(
    "PhysicalDeviceMaintenance4Properties", 1000413001, "u64 maxBufferSize"
)
FloatProperties = _structure(
    "PhysicalDeviceFloatControlsProperties",
    1000197000,
    "u32*2 _",
    *(f"u32 shaderSignedZeroInfNanPreserveFloat{bits}" for bits in (16, 32, 64)),
    *(f"u32 shaderDenormPreserveFloat{bits}" for bits in (16, 32, 64)),
    "u32*3 _",
    *(f"u32 shaderRoundingModeRTEFloat{bits}" for bits in (16, 32, 64)),
    "u32*3 _",
)
NvidiaProperties = _structure(
    "PhysicalDeviceShaderSMBuiltinsPropertiesNV", 1000154001, "u32 shaderSMCount _"
)
AmdProperties = _structure(
    "PhysicalDeviceShaderCoreProperties2AMD", 1000227000, "u32 _ activeComputeUnitCount"
)
MatrixProperties = _structure(
    "CooperativeMatrixPropertiesKHR",
    1000506001,
    "u32 MSize NSize KSize AType BType CType ResultType saturatingAccumulation scope",
)
QueueFamilyProperties = _structure(
    "QueueFamilyProperties", None, "u32 queueFlags queueCount timestampValidBits", "u32*3 _"
)
_structure("MemoryType", None, "u32 propertyFlags heapIndex")
_structure("MemoryHeap", None, "u64 size", "u32 flags")
_structure(
    "PhysicalDeviceMemoryProperties",
    None,
    *("u32 memoryTypeCount", "MemoryType*32 memoryTypes"),
    *("u32 memoryHeapCount", "MemoryHeap*16 memoryHeaps"),
)
MemoryProperties2 = _structure(
    "PhysicalDeviceMemoryProperties2", 1000059006, "PhysicalDeviceMemoryProperties memoryProperties"
)
MemoryBudget = _structure(
    "PhysicalDeviceMemoryBudgetPropertiesEXT", 1000237000, "u64*16 heapBudget heapUsage"
)

_structure(
    "PhysicalDeviceFeatures",
    None,
    "u32*39 _",
    "u32 shaderFloat64 shaderInt64 shaderInt16",
    "u32*13 _",
)
Features2 = _structure("PhysicalDeviceFeatures2", 1000059000, "PhysicalDeviceFeatures features")
# The further structures of features, each with the extension that brings it.
FEATURES = {
    _structure(f"PhysicalDevice{name}", number, *fields): extension
    for extension, name, number, *fields in (
        ("", "16BitStorageFeatures", 1000083000, "u32 storageBuffer16BitAccess _ _ _"),
        ("", "8BitStorageFeatures", 1000177000, "u32 storageBuffer8BitAccess _ _"),
        ("", "ShaderFloat16Int8Features", 1000082000, "u32 shaderFloat16 shaderInt8"),
        ("", "BufferDeviceAddressFeatures", 1000257000, "u32 bufferDeviceAddress _ _"),
        ("", "TimelineSemaphoreFeatures", 1000207000, "u32 timelineSemaphore"),
        ("", "VulkanMemoryModelFeatures", 1000211000, "u32 vulkanMemoryModel _ _"),
        (
            *("VK_EXT_subgroup_size_control", "SubgroupSizeControlFeatures", 1000225002),
            "u32 subgroupSizeControl computeFullSubgroups",
        ),
        (
            "VK_KHR_workgroup_memory_explicit_layout",
            *("WorkgroupMemoryExplicitLayoutFeaturesKHR", 1000336000),
            "u32 workgroupMemoryExplicitLayout _",
            "u32 workgroupMemoryExplicitLayout8BitAccess workgroupMemoryExplicitLayout16BitAccess",
        ),
        (
            *("VK_KHR_cooperative_matrix", "CooperativeMatrixFeaturesKHR", 1000506000),
            "u32 cooperativeMatrix _",
        ),
        (
            *("VK_KHR_shader_bfloat16", "ShaderBfloat16FeaturesKHR", 1000141000),
            "u32 shaderBFloat16Type _ shaderBFloat16CooperativeMatrix",
        ),
    )
}

# Opening one

ApplicationInfo = _structure(
    "ApplicationInfo", 0, "pointer _", "u32 _", "pointer _", "u32 _ apiVersion"
)
_EXTENSIONS = "u32 _", "pointer _", "u32 enabledExtensionCount", "pointer ppEnabledExtensionNames"
InstanceInfo = _structure(
    "InstanceCreateInfo", 1, "u32 flags", "pointer pApplicationInfo", *_EXTENSIONS
)
QueueInfo = _structure(
    "DeviceQueueCreateInfo", 2, "u32 _ queueFamilyIndex queueCount", "pointer pQueuePriorities"
)
DeviceInfo = _structure(
    "DeviceCreateInfo",
    3,
    *("u32 _ queueCreateInfoCount", "pointer pQueueCreateInfos", *_EXTENSIONS, "pointer _"),
)

# Memory

BufferInfo = _structure("BufferCreateInfo", 12, "u32 _", "u64 size", "u32 usage _ _", "pointer _")
MemoryRequirements = _structure("MemoryRequirements", None, "u64 size _", "u32 memoryTypeBits")
AllocateInfo = _structure("MemoryAllocateInfo", 5, "u64 allocationSize", "u32 memoryTypeIndex")
AllocateFlags = _structure("MemoryAllocateFlagsInfo", 1000060000, "u32 flags _")
AddressInfo = _structure("BufferDeviceAddressInfo", 1000244001, "u64 buffer")
BufferCopy = _structure("BufferCopy", None, "u64 srcOffset dstOffset size")

# Kernels

ModuleInfo = _structure("ShaderModuleCreateInfo", 16, "u32 _", "u64 codeSize", "pointer pCode")
SubgroupSizeInfo = _structure(
    "PipelineShaderStageRequiredSubgroupSizeCreateInfo", 1000225001, "u32 requiredSubgroupSize"
)
StageInfo = _structure(
    "PipelineShaderStageCreateInfo", 18, "u32 flags stage", "u64 module", "pointer pName _"
)
PipelineInfo = _structure(
    "ComputePipelineCreateInfo",
    29,
    *("u32 _", "PipelineShaderStageCreateInfo stage", "u64 layout _", "u32 _"),
)
Binding = _structure(
    "DescriptorSetLayoutBinding",
    None,
    "u32 _ descriptorType descriptorCount stageFlags",
    "pointer _",
)
SetLayoutInfo = _structure(
    "DescriptorSetLayoutCreateInfo", 32, "u32 _ bindingCount", "pointer pBindings"
)
PushRange = _structure("PushConstantRange", None, "u32 stageFlags _ size")
LayoutInfo = _structure(
    "PipelineLayoutCreateInfo",
    30,
    *("u32 _ setLayoutCount", "pointer pSetLayouts"),
    *("u32 pushConstantRangeCount", "pointer pPushConstantRanges"),
)
PoolSize = _structure("DescriptorPoolSize", None, "u32 type descriptorCount")
DescriptorPoolInfo = _structure(
    "DescriptorPoolCreateInfo", 33, "u32 _ maxSets poolSizeCount", "pointer pPoolSizes"
)
SetInfo = _structure(
    "DescriptorSetAllocateInfo",
    34,
    *("u64 descriptorPool", "u32 descriptorSetCount", "pointer pSetLayouts"),
)
BufferRange = _structure("DescriptorBufferInfo", None, "u64 buffer offset range")
WriteSet = _structure(
    "WriteDescriptorSet",
    35,
    *("u64 dstSet", "u32 _ _ descriptorCount descriptorType", "pointer _ pBufferInfo _"),
)

# Commands

CommandPoolInfo = _structure("CommandPoolCreateInfo", 39, "u32 flags queueFamilyIndex")
CommandsInfo = _structure(
    "CommandBufferAllocateInfo", 40, "u64 commandPool", "u32 _ commandBufferCount"
)
BeginInfo = _structure("CommandBufferBeginInfo", 42, "u32 flags", "pointer _")
MemoryBarrier = _structure("MemoryBarrier", 46, "u32 srcAccessMask dstAccessMask")
QueryPoolInfo = _structure("QueryPoolCreateInfo", 11, "u32 _ queryType queryCount _")
SemaphoreInfo = _structure("SemaphoreCreateInfo", 9, "u32 _")
SemaphoreType = _structure("SemaphoreTypeCreateInfo", 1000207002, "u32 semaphoreType", "u64 _")
SubmitInfo = _structure(
    "SubmitInfo",
    4,
    *("u32 _", "pointer _ _", "u32 commandBufferCount", "pointer pCommandBuffers"),
    *("u32 signalSemaphoreCount", "pointer pSignalSemaphores"),
)
TimelineInfo = _structure(
    "TimelineSemaphoreSubmitInfo",
    1000207003,
    *("u32 _", "pointer _", "u32 signalSemaphoreValueCount", "pointer pSignalSemaphoreValues"),
)
WaitInfo = _structure(
    "SemaphoreWaitInfo", 1000207004, "u32 _ semaphoreCount", "pointer pSemaphores pValues"
)

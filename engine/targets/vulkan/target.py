"""From what a driver says of a device, to what the compiler may use."""

from __future__ import annotations

from dataclasses import replace

from engine.base import settings
from engine.base.dtypes import named
from engine.ir.target import GPU, Target
from engine.targets.vulkan.matrices import Shape
from engine.targets.vulkan.runtime.adapters import AMD, NVIDIA, REQUIRED, Adapter
from engine.targets.vulkan.spirv.module import FLOAT_MODES

# Each of the target's features, and those of Vulkan's that it takes.
FEATURES = {
    "fp16": {
        *("shaderFloat16", "shaderSignedZeroInfNanPreserveFloat16"),
        *("shaderDenormPreserveFloat16", "shaderRoundingModeRTEFloat16"),
    },
    "fp64": {"shaderFloat64", "shaderSignedZeroInfNanPreserveFloat64"},
    **{f"{mode}{bits}": {f"shader{mode}Float{bits}"} for mode, bits in FLOAT_MODES},
    "memory_model": {"vulkanMemoryModel"},
    "shared_views": {
        "workgroupMemoryExplicitLayout",
        *("workgroupMemoryExplicitLayout8BitAccess", "workgroupMemoryExplicitLayout16BitAccess"),
    },
}
_FOR_MATRICES = {"cooperativeMatrix", *FEATURES["memory_model"], *FEATURES["shared_views"]}
_FOR_ELEMENTS = {
    "float16": {"shaderFloat16"},
    "bfloat16": {"shaderBFloat16Type", "shaderBFloat16CooperativeMatrix"},
}
_REGISTERS = {NVIDIA: 256, AMD: 128}  # words that a thread can have and still fill the card
_FEW_REGISTERS = 64  # Intel's have that many, in subgroups of 16
_HELD_THREADS = 512  # that kernels give a block where it has warps

# Apple's M1 through MoltenVK, which has none of the extensions that are optional.
MOLTENVK = Adapter(
    name="MoltenVK",
    kind="integrated GPU",
    features=frozenset({*REQUIRED, *FEATURES["fp16"], "computeFullSubgroups"}),
    cores=8,
    max_threads=512,
    shared_bytes=32 << 10,
    subgroup=32,
)


def limited(adapter: Adapter) -> Adapter:
    """With no more than MoltenVK has, if ENGINE_TARGET says so."""
    if settings.target_limit() != "moltenvk":
        return adapter
    return replace(
        adapter,
        features=adapter.features & MOLTENVK.features,
        max_threads=min(adapter.max_threads, MOLTENVK.max_threads),
        shared_bytes=min(adapter.shared_bytes, MOLTENVK.shared_bytes),
        subgroup=0 if adapter.pins_subgroups else adapter.subgroup,
        pins_subgroups=False,
    )


def _warp(adapter: Adapter) -> int:
    return adapter.subgroup if adapter.max_threads >= _HELD_THREADS else 0


def target_of(adapter: Adapter) -> Target:
    """But for its matrix units, which are measured on the open device."""
    features = [name for name, needed in FEATURES.items() if needed <= adapter.features]
    if adapter.kind == "CPU":  # whose multiply-add rounds twice, as Vulkan allows and no GPU's does
        features.append("unfused")
    if adapter.vendor == NVIDIA:  # under our modes of floating point it is exact, with a branch
        features.append("slow_division")
    return replace(
        GPU,
        processor=adapter.name,
        features=",".join(f"+{name}" for name in features),
        cores=adapter.cores,
        registers=_REGISTERS.get(adapter.vendor, _FEW_REGISTERS),
        max_threads=adapter.max_threads,
        warp=_warp(adapter),
        shared_bytes=adapter.shared_bytes // 16 * 16,
        max_allocation=adapter.max_allocation,
        overlapping_launches=True,
        approximates=True,
    )


def shapes_of(adapter: Adapter) -> list[Shape]:
    """For each 16-bit type, the largest of the device's products whose sides the tiles divide."""
    shapes = []
    for name, needed in _FOR_ELEMENTS.items():
        own = [sides for dtype, *sides in adapter.matrices if dtype == name and {*sides} <= {8, 16}]
        if own and _warp(adapter) and needed | _FOR_MATRICES <= adapter.features:
            shapes.append(Shape(named(name), *max(own)))
    return shapes


BASELINES = {"moltenvk": target_of(MOLTENVK)}

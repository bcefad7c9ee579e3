"""What each generation of NVIDIA's cards can do."""

from dataclasses import replace

from engine.ir.target import GPU, Target
from engine.targets.nvidia.instructions import CP_ASYNC, MMA, WARP, WGMMA


def target_of(capability: int, cores: int, shared_bytes: int) -> Target:
    """Hopper gets its own instructions. Later cards run sm_80's PTX through the driver."""
    return replace(
        GPU,
        triple="nvptx64-nvidia-cuda",
        processor="sm_90a" if capability == 90 else "sm_80",
        features="+ptx83" if capability == 90 else "+ptx71",
        cores=cores,
        max_threads=1024,
        warp=WARP,
        shared_bytes=shared_bytes,
        overlapping_launches=True,
        approximates=True,
        instructions=(*(WGMMA.values() if capability == 90 else ()), *MMA.values()),
        copies=CP_ASYNC,
    )


def is_hopper(target: Target) -> bool:
    return target.processor == "sm_90a"


BASELINES = {"sm_80": target_of(80, 108, 163 * 1024), "sm_90": target_of(90, 132, 227 * 1024)}

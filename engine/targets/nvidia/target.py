"""What each generation of NVIDIA's cards can do."""

from dataclasses import replace

from engine.ir.target import GPU, Target
from engine.targets.nvidia.instructions import CP_ASYNC, FLOAT8_CONVERSIONS, WARP, tensor_cores

# The instruction sets, by compute capability: LLVM's name, and the version of PTX.
GENERATIONS = {75: ("sm_75", 71), 80: ("sm_80", 71), 89: ("sm_89", 84), 90: ("sm_90a", 83)}


def generation_of(capability: int) -> int:
    """Hopper's instructions are its own. Any other set also runs on all later cards."""
    return max(x for x in GENERATIONS if x == capability or x < min(capability, 90))


def target_of(capability: int, cores: int, shared_bytes: int) -> Target:
    processor, version = GENERATIONS[generation := generation_of(capability)]
    return replace(
        GPU,
        triple="nvptx64-nvidia-cuda",
        processor=processor,
        features=f"+ptx{version}",
        cores=cores,
        max_threads=1024,
        warp=WARP,
        shared_bytes=shared_bytes,
        overlapping_launches=True,
        early_launches=generation == 90,
        approximates=True,
        instructions=tensor_cores(generation),
        copies=CP_ASYNC if generation >= 80 else None,
        float8=FLOAT8_CONVERSIONS if generation >= 89 else None,
    )


def is_hopper(target: Target) -> bool:
    return target.processor == "sm_90a"


# A T4, an A100, an RTX 4090 and an H100.
BASELINES = {
    "sm_75": target_of(75, 40, 64 * 1024),
    "sm_80": target_of(80, 108, 163 * 1024),
    "sm_89": target_of(89, 128, 99 * 1024),
    "sm_90": target_of(90, 132, 227 * 1024),
}

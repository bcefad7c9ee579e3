"""What the compiler knows about a device."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Target:
    """Equal targets get equal code, so this is part of every cache key."""

    kind: Literal["cpu", "cuda", "opencl"]
    triple: str = ""
    processor: str = ""  # LLVM's name for it: znver5, sm_90a
    features: str = ""  # LLVM's list: +avx2,+fma
    cores: int = 1  # multiprocessors of a GPU; on a CPU results must not depend on it, so it is 1
    vector_bytes: int = 16
    registers: int = 16  # vector registers of a CPU
    max_threads: int = 1  # in a block
    warp: int = 0  # threads that can exchange registers; 0 where none can
    shared_bytes: int = 0  # that a block can have
    capability: int = 0  # NVIDIA's compute capability: 90 for Hopper

    @property
    def is_gpu(self) -> bool:
        """Whether kernels run as blocks of threads."""
        return self.kind != "cpu"

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
_AVX2 = "+avx,+avx2,+fma,+f16c"
_AVX512 = f"{_AVX2},+avx512f,+avx512vl,+avx512bw,+avx512dq"

# The baseline of each supported family, by the names that ENGINE_TARGET takes.
NAMED = {
    "avx2": Target("cpu", _X86, "x86-64-v3", _AVX2, vector_bytes=32),
    "avx512": Target("cpu", _X86, "x86-64-v4", _AVX512, vector_bytes=64, registers=32),
    "avx512_bf16": Target(
        "cpu", _X86, "x86-64-v4", f"{_AVX512},+avx512bf16", vector_bytes=64, registers=32
    ),
    "neon": Target("cpu", _ARM, "generic", "+neon", registers=32),
}


def nvidia(capability: int, cores: int, shared_bytes: int) -> Target:
    """Hopper gets its own instructions. Later cards run sm_80's PTX through the driver."""
    processor = "sm_90a" if capability == 90 else f"sm_{min(capability, 80)}"
    return Target(
        "cuda",
        "nvptx64-nvidia-cuda",
        processor,
        "+ptx83" if capability == 90 else "+ptx71",
        cores=cores,
        max_threads=1024,
        warp=32,
        shared_bytes=shared_bytes,
        capability=capability,
    )


NAMED["sm_80"] = nvidia(80, 108, 163 * 1024)
NAMED["sm_90"] = nvidia(90, 132, 227 * 1024)

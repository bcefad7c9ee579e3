"""NVIDIA GPUs: PTX from LLVM, run through the driver's library alone."""

from engine.kernels.attention import split_keys
from engine.passes.backend import Backend
from engine.runtime.dry import Hardware
from engine.targets.llvm.pool import CompilePool
from engine.targets.nvidia import kernels, runtime
from engine.targets.nvidia.kernels.attention import FLASH
from engine.targets.nvidia.printer import NvptxPrinter
from engine.targets.nvidia.runtime import links
from engine.targets.nvidia.target import BASELINES

BACKEND = Backend(
    name="cuda",
    count=runtime.count,
    open_device=runtime.open_device,
    baselines=BASELINES,
    print=lambda kernel, target: NvptxPrinter(kernel, target).module(),
    narrow_operands=True,
    tails=True,
    target=runtime.target,
    compiler=CompilePool,
    products=kernels.ranked,
    attention=FLASH.forward,
    attention_backward=FLASH.backward,
    paged_attention=split_keys.attend,
    connect=links.connect,
    link_sums=links.SUMS,
    typical=Hardware(
        {"name": "H100 80GB", "matrix units": "float16, bfloat16, float8_e4m3fn"},
        BASELINES["sm_90"],
        79 << 30,
    ),
)

"""OpenCL devices: kernels in OpenCL C, which the device's driver builds."""

from engine.kernels.attention import split_keys
from engine.kernels.attention.launches import FlashAttention
from engine.kernels.gemm import multiply_add
from engine.passes.backend import Backend
from engine.targets.opencl import runtime
from engine.targets.opencl.printer import OpenClPrinter

BACKEND = Backend(
    name="opencl",
    count=runtime.count,
    open_device=runtime.open_device,
    baselines={"opencl": runtime.TYPICAL},
    print=lambda kernel, target: OpenClPrinter(kernel, target).module(),
    products=multiply_add.ranked,
    attention=FlashAttention().forward,
    attention_backward=FlashAttention().backward,
    paged_attention=split_keys.attend,
)

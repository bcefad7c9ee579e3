"""OpenCL devices: kernels in OpenCL C, which the device's driver builds."""

from engine.kernels import portable
from engine.kernels.attention import split_keys
from engine.kernels.portable import attention
from engine.passes.backend import Backend
from engine.targets.opencl import runtime
from engine.targets.opencl.printer import OpenClPrinter

BACKEND = Backend(
    name="opencl",
    count=runtime.count,
    open_device=runtime.open_device,
    baselines={"opencl": runtime.TYPICAL},
    print=lambda kernel, target: OpenClPrinter(kernel, target).module(),
    products=portable.ranked,
    attention=attention.forward,
    attention_backward=attention.backward,
    paged_attention=split_keys.attend,
)

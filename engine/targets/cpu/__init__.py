"""The CPU: LLVM's machine code, run as tasks by a pool of threads."""

from engine.passes.backend import Backend
from engine.targets.cpu import kernels
from engine.targets.cpu.kernels import attention, paged
from engine.targets.cpu.printer import CpuPrinter
from engine.targets.cpu.runtime.device import CpuDevice
from engine.targets.cpu.runtime.host import BASELINES
from engine.targets.llvm.pool import CompilePool

BACKEND = Backend(
    name="cpu",
    count=lambda: 1,
    open_device=lambda name, index: CpuDevice(name),
    baselines=BASELINES,
    print=lambda kernel, target: CpuPrinter(kernel, target).module(),
    compiler=CompilePool,
    products=kernels.ranked,
    attention=attention.forward,
    attention_backward=attention.backward,
    paged_attention=paged.attend,
)

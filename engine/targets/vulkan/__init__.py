"""Vulkan devices: kernels in SPIR-V, run through the system's loader alone."""

import contextlib
from collections.abc import Callable, Iterator

from engine.ir.target import Target
from engine.kernels.attention import split_keys
from engine.kernels.attention.launches import FlashAttention
from engine.passes.backend import Backend, Keep
from engine.runtime.device import Device
from engine.targets.vulkan import probe, target, tilings
from engine.targets.vulkan.runtime.adapters import adapters
from engine.targets.vulkan.runtime.device import VulkanDevice
from engine.targets.vulkan.spirv.assembler import assemble
from engine.targets.vulkan.spirv.printer import SpirvPrinter


def _open_device(name: str, index: int) -> Device:
    adapter = target.limited(adapters()[index])
    device = VulkanDevice(name, adapter, target.target_of(adapter))
    probe.add_matrix_units(device, target.shapes_of(adapter))
    return device


@contextlib.contextmanager
def _assembler(target: Target, keep: Keep) -> Iterator[Callable[[str, str], None]]:
    yield lambda key, source: keep(key, assemble(source))


_FLASH = FlashAttention(tilings.attention_tilings)
BACKEND = Backend(
    name="vulkan",
    count=lambda: len(adapters()),
    open_device=_open_device,
    baselines=target.BASELINES,
    print=lambda kernel, target: SpirvPrinter(kernel, target).module(),
    compiler=_assembler,
    products=tilings.products,
    attention=_FLASH.forward,
    attention_backward=_FLASH.backward,
    paged_attention=split_keys.attend,
)

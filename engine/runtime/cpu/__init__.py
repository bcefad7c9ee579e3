"""The CPU as a device."""

from engine.runtime.cpu.device import CpuDevice


def count() -> int:
    return 1


def open_device(name: str, index: int) -> CpuDevice:
    return CpuDevice(name)

"""NVIDIA GPUs, through the driver's library alone."""

from engine.runtime.cuda.device import CudaDevice
from engine.runtime.cuda.driver import load_driver


def count() -> int:
    return load_driver().integer("cuDeviceGetCount")


def open_device(name: str, index: int) -> CudaDevice:
    return CudaDevice(name, index, load_driver())

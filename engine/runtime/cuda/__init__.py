"""NVIDIA GPUs, through the driver's library alone."""

from engine.errors import DeviceError
from engine.runtime.cuda.device import CudaDevice, usable_capability
from engine.runtime.cuda.driver import Driver, load_driver


def count() -> int:
    return len(_usable_cards(load_driver()))


def open_device(name: str, index: int) -> CudaDevice:
    return CudaDevice(name, _usable_cards(driver := load_driver())[index], driver)


def _usable_cards(driver: Driver) -> list[int]:
    """The driver's numbers of those that the engine can run on. It puts the fastest first."""
    usable, faults = [], []
    for index in range(driver.integer("cuDeviceGetCount")):
        try:
            usable_capability(driver, index)
        except DeviceError as fault:
            faults.append(fault)
        else:
            usable.append(index)
    if faults and not usable:
        raise faults[0]
    return usable

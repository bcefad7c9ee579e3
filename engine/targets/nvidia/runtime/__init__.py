"""The cards that the driver offers, their memory, and plans as CUDA graphs."""

from engine.base.errors import DeviceError
from engine.ir.target import Target
from engine.targets.nvidia.runtime.device import (
    CudaDevice,
    card_target,
    card_uuid,
    usable_capability,
)
from engine.targets.nvidia.runtime.driver import Driver, load_driver


def count() -> int:
    return len(_usable_cards(load_driver()))


def open_device(name: str, index: int) -> CudaDevice:
    return CudaDevice(name, _usable_cards(driver := load_driver())[index], driver)


def target(index: int) -> Target:
    cards = _usable_cards(driver := load_driver())
    if index >= len(cards):
        raise DeviceError(f"there is no cuda:{index}: this machine has {len(cards)} cuda devices")
    return card_target(driver, cards[index])


def uuid(index: int) -> bytes:
    cards = _usable_cards(driver := load_driver())
    return card_uuid(driver, driver.integer("cuDeviceGet", cards[index]))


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

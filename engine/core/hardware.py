"""Asking things of a device as a whole."""

from engine.core import pending, tracing
from engine.core.attributes import DeviceLike, device_name
from engine.core.realize import realize
from engine.runtime import registry


def device_info(name: DeviceLike = None) -> dict[str, str]:
    """Facts about a device, such as its model and features."""
    return registry.get(device_name(name)).describe()


def memory_info(device: DeviceLike = None) -> tuple[int, int]:
    """A device's free bytes, and its bytes in all."""
    return registry.get(device_name(device)).memory()


def synchronize(device: DeviceLike = None) -> None:
    """Compute all writes so far, wait for the device, and raise what its kernels reported."""
    if tracing.state.tracer:
        return
    realize(pending.drain())
    chosen = registry.get(device_name(device))
    chosen.synchronize()
    chosen.raise_faults()


def empty_cache(device: DeviceLike = None) -> None:
    """Give the device's unused memory back to the system."""
    registry.get(device_name(device)).empty_cache()

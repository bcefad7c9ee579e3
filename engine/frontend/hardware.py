"""Asking things of a device as a whole."""

from engine.frontend import backlog, faults, pending, tracing
from engine.frontend.attributes import DeviceLike, device_name
from engine.frontend.realize import realize
from engine.targets import registry


def device_info(name: DeviceLike = None) -> dict[str, str]:
    """Facts about a device, such as its model and features. Of a group, about its first."""
    return registry.own(device_name(name))[0].describe()


def memory_info(device: DeviceLike = None) -> tuple[int, int]:
    """A device's free bytes, and its bytes in all. Of a group, those of its fullest."""
    return min(each.memory() for each in registry.own(device_name(device)))


def memory_allocated(device: DeviceLike = None) -> int:
    """The bytes of the computed tensors on a device. Of a group, those of its fullest."""
    return max(each.tensor_bytes for each in registry.own(device_name(device)))


def synchronize(device: DeviceLike = None) -> None:
    """Compute all tensors so far, wait for the device, and raise what its kernels reported."""
    if tracing.state.tracer:
        return
    name = device_name(device)
    sound = [node for node in backlog.everything(name) if not faults.is_spoiled(node)]
    realize([*sound, *pending.drain({name})])
    for each in registry.own(name):
        each.synchronize()
    registry.holder(name).raise_faults()


def empty_cache(device: DeviceLike = None) -> None:
    """Give the device's unused memory back to the system."""
    for each in registry.own(device_name(device)):
        each.empty_cache()

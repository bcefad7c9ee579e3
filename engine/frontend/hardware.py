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
    return min(each.memory_within_limit() for each in registry.own(device_name(device)))


def set_memory_limit(nbytes: int | None, device: DeviceLike = None) -> None:
    """The most that the engine may use of the device, or of each in a group. None lifts it."""
    if nbytes is not None and not nbytes > 0:
        raise ValueError(f"a memory limit is a number of bytes above 0, or None, not {nbytes}")
    for each in registry.own(device_name(device)):
        each.limit = None if nbytes is None else int(nbytes)
        each.empty_cache()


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

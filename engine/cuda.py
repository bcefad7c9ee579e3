"""The part of `torch.cuda` that scripts use to find and wait for NVIDIA GPUs."""

from engine.core import hardware
from engine.core.attributes import DeviceLike
from engine.ops.generator import manual_seed
from engine.runtime import registry

__all__ = [
    "device_count",
    "empty_cache",
    "is_available",
    "manual_seed",
    "manual_seed_all",
    "mem_get_info",
    "synchronize",
]

manual_seed_all = manual_seed  # one generator serves every device


def device_count() -> int:
    return registry.count("cuda")


def is_available() -> bool:
    return device_count() > 0


def mem_get_info(device: DeviceLike = None) -> tuple[int, int]:
    return hardware.memory_info("cuda" if device is None else device)


def synchronize(device: DeviceLike = None) -> None:
    hardware.synchronize("cuda" if device is None else device)


def empty_cache() -> None:
    if is_available():
        hardware.empty_cache("cuda")

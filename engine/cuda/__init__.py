"""The part of `torch.cuda` that scripts use to find and wait for NVIDIA GPUs."""

import time
from types import SimpleNamespace
from typing import TYPE_CHECKING

from engine.base.dtypes import bfloat16
from engine.cuda import amp
from engine.frontend import absent, hardware
from engine.frontend.attributes import DeviceLike, device_name
from engine.frontend.ops.generator import manual_seed
from engine.targets import registry

__all__ = [
    "Event",
    "amp",
    "current_device",
    "device_count",
    "empty_cache",
    "get_device_capability",
    "get_device_name",
    "get_device_properties",
    "is_available",
    "is_bf16_supported",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "mem_get_info",
    "memory_allocated",
    "reset_peak_memory_stats",
    "set_device",
    "set_per_process_memory_fraction",
    "synchronize",
]

manual_seed_all = manual_seed  # one generator serves every device


def _or_first(device: DeviceLike) -> DeviceLike:
    return "cuda" if device is None else device


def device_count() -> int:
    return registry.count("cuda")


def is_available() -> bool:
    return device_count() > 0


def is_bf16_supported(including_emulation: bool = True, index: int = 0) -> bool:
    """It does not open the card, which may be another process's."""
    if not is_available() or including_emulation:
        return is_available()
    target = registry.backend("cuda").target
    return bool(target and any(x.operand is bfloat16 for x in target(index).instructions))


def get_device_name(device: DeviceLike = None) -> str:
    return hardware.device_info(_or_first(device))["name"]


def get_device_capability(device: DeviceLike = None) -> tuple[int, ...]:
    return tuple(map(int, hardware.device_info(_or_first(device))["compute capability"].split(".")))


def memory_allocated(device: DeviceLike = None) -> int:
    return hardware.memory_allocated(_or_first(device))


def max_memory_allocated(device: DeviceLike = None) -> int:
    """With the plans' workspace."""
    return registry.get(device_name(_or_first(device))).peak_bytes


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    card = registry.get(device_name(_or_first(device)))
    card.peak_bytes = card.used_bytes


def get_device_properties(device: DeviceLike = None) -> SimpleNamespace:
    facts, (major, minor) = hardware.device_info(_or_first(device)), get_device_capability(device)
    sizes = {"multi_processor_count": int(facts["multiprocessors"])}
    sizes["total_memory"] = registry.get(device_name(_or_first(device))).memory()[1]
    return SimpleNamespace(name=facts["name"], major=major, minor=minor, **sizes)


def current_device() -> int:
    return 0


def set_device(device: DeviceLike) -> None:
    if device_name(device) != "cuda:0":
        raise ValueError(f'"cuda" always means "cuda:0"; move the tensors to {device!r} by name')


class Event:
    """For timing. To record it computes all tensors so far, and waits for them."""

    def __init__(self, enable_timing: bool = False) -> None:
        self._time = float("nan")

    def record(self) -> None:
        synchronize()
        self._time = time.perf_counter()

    def synchronize(self) -> None:
        """`record` has waited."""

    def elapsed_time(self, end_event: "Event") -> float:
        return (end_event._time - self._time) * 1000


def mem_get_info(device: DeviceLike = None) -> tuple[int, int]:
    return hardware.memory_info(_or_first(device))


def set_per_process_memory_fraction(fraction: float, device: DeviceLike = None) -> None:
    if not 0 < fraction <= 1:
        raise ValueError(f"the fraction is {fraction}; use one above 0, up to 1")
    hardware.set_memory_limit(None, device := _or_first(device))
    hardware.set_memory_limit(int(fraction * hardware.memory_info(device)[1]), device)


def synchronize(device: DeviceLike = None) -> None:
    hardware.synchronize(_or_first(device))


def empty_cache() -> None:
    if is_available():
        hardware.empty_cache("cuda")


if not TYPE_CHECKING:
    __getattr__ = absent.explainer(__name__)

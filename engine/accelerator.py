"""The part of `torch.accelerator` that scripts use to choose a device. It means an NVIDIA GPU."""

from engine.cuda import device_count, is_available, synchronize
from engine.frontend.attributes import device

__all__ = ["current_accelerator", "device_count", "is_available", "synchronize"]


def current_accelerator(check_available: bool = False) -> device | None:
    return device("cuda") if is_available() else None

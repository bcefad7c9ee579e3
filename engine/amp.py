"""Automatic mixed precision, as users turn it on and ask about it."""

from __future__ import annotations

from contextlib import ContextDecorator
from typing import Self

from engine.base.dtypes import DType, bfloat16, float16, float32
from engine.base.errors import DeviceError, ShapeError
from engine.frontend.modes import modes
from engine.frontend.ops.scaling import GradScaler
from engine.targets.registry import BACKENDS

__all__ = ["GradScaler", "autocast", "get_autocast_dtype", "is_autocast_enabled"]


class autocast(ContextDecorator):
    """Run matrix products and convolutions in a 16-bit `dtype`, and losses in float32.

    It applies to this thread's tensors on devices of `device_type`, and leaves float64 alone.
    `cache_enabled` changes nothing: the compiler merges repeated casts of a weight.
    """

    def __init__(
        self,
        device_type: str,
        dtype: DType | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        self._device_type = _known(device_type)
        if enabled and dtype not in (None, float16, bfloat16, float32):
            raise ShapeError(f"cannot autocast to {dtype}; use bfloat16 or float16")
        self._dtype, self._enabled = dtype, enabled
        self._outer: list[tuple[tuple[str, DType], ...]] = []

    def _recreate_cm(self) -> Self:
        """A decorated function may run in several threads, so each call gets its own state."""
        return type(self)(self._device_type, self._dtype, self._enabled)

    def __enter__(self) -> Self:
        active = dict(modes.autocast)
        if self._enabled:
            active[self._device_type] = self._dtype or get_autocast_dtype(self._device_type)
        else:
            active.pop(self._device_type, None)
        self._outer.append(modes.autocast)
        modes.autocast = tuple((kind, active[kind]) for kind in sorted(active))
        return self

    def __exit__(self, *exception: object) -> None:
        modes.autocast = self._outer.pop()


def _known(device_type: str) -> str:
    kind = str(device_type).partition(":")[0]
    if kind not in BACKENDS:
        raise DeviceError(f"{device_type!r} is not a device type; use one of {', '.join(BACKENDS)}")
    return kind


def is_autocast_enabled(device_type: str = "cuda") -> bool:
    return _known(device_type) in dict(modes.autocast)


def get_autocast_dtype(device_type: str) -> DType:
    """The dtype in use for `device_type`, or else the one that `autocast` would choose."""
    kind = _known(device_type)
    return dict(modes.autocast).get(kind, bfloat16 if kind == "cpu" else float16)

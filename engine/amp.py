"""Automatic mixed precision: autocast, and the loss scaling that float16's gradients need."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterable
from contextlib import ContextDecorator
from typing import Any, Self, TypeVar, cast

from engine.base.dtypes import DType, bfloat16, float8_e4m3fn, float16, float32, int32
from engine.base.errors import DeviceError, GradientError, ShapeError
from engine.frontend.attributes import DeviceLike, finfo
from engine.frontend.modes import modes
from engine.frontend.ops import creation, joining
from engine.frontend.ops.precision import LEAST_FLOAT8_SIDE
from engine.frontend.tensor import Tensor
from engine.targets import registry

T = TypeVar("T")
__all__ = [
    "LEAST_FLOAT8_SIDE",
    "GradScaler",
    "autocast",
]


class autocast(ContextDecorator):
    """Run matrix products and convolutions in a 16-bit `dtype`, and losses in float32.

    It applies to this thread's tensors on devices of `device_type`, and leaves float64 alone.
    `float8_e4m3fn` is bfloat16, but for linear layers of 128 inputs and outputs or more.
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
        if enabled and dtype not in (None, float16, bfloat16, float32, float8_e4m3fn):
            raise ShapeError(f"cannot autocast to {dtype}; use bfloat16, float16 or float8_e4m3fn")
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
    if kind not in (kinds := registry.BACKENDS):
        raise DeviceError(f"{device_type!r} is not a device type; use one of {', '.join(kinds)}")
    return kind


def is_autocast_enabled(device_type: str = "cuda") -> bool:
    return _known(device_type) in dict(modes.autocast)


def get_autocast_dtype(device_type: str) -> DType:
    """The dtype in use for `device_type`, or else the one that `autocast` would choose."""
    kind = _known(device_type)
    dtype = dict(modes.autocast).get(kind, bfloat16 if kind == "cpu" else float16)
    return bfloat16 if dtype.is_float8 else dtype  # which results have


class GradScaler:
    """The scale lives beside the loss and is never read, so a jitted step can use it."""

    def __init__(
        self,
        device: DeviceLike = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
        *,
        max_scale: float = finfo(float32).max,
    ) -> None:
        if not 0 < backoff_factor < 1 < growth_factor:
            raise GradientError("backoff_factor must lie from 0 to 1, and growth_factor above 1")
        if enabled and str(device) == "cuda" and not registry.count("cuda"):
            warnings.warn("there is no GPU, so this GradScaler is disabled", stacklevel=2)
            enabled = False
        device = device if enabled else "cpu"
        self._enabled, self._interval, self._max_scale = enabled, growth_interval, max_scale
        self._growth, self._backoff = growth_factor, backoff_factor
        self._scale = creation.full((), init_scale, dtype=float32, device=device)
        self._clean_steps = creation.full((), 0, dtype=int32, device=device)
        self._overflows: dict[int, Tensor] = {}  # by the id of an optimizer, since the last update
        self._stepped: set[int] = set()  # likewise

    def is_enabled(self) -> bool:
        return self._enabled

    def get_scale(self) -> float:
        return float(self._scale) if self._enabled else 1.0

    def scale(self, outputs: T) -> T:
        """Of a tensor, or of a list or tuple of them."""
        if not self._enabled:
            return outputs
        return cast(T, self._scaled(outputs))

    def _scaled(self, outputs: Any) -> Any:
        if isinstance(outputs, list | tuple):
            return type(outputs)(map(self._scaled, outputs))
        if self._scale.device != outputs.device:
            self._scale = self._scale.to(outputs.device)
            self._clean_steps = self._clean_steps.to(outputs.device)
        return outputs * self._scale

    def unscale_(self, optimizer: Any) -> None:
        if not self._enabled:
            return
        if id(optimizer) in self._overflows:
            raise GradientError("these gradients are unscaled already; call update() after a step")
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        gradients = [p.grad for p in parameters if p.grad is not None]
        if any(gradient.dtype is float16 for gradient in gradients):
            raise ValueError(
                "float16 gradients would underflow when unscaled; keep the weights in float32, "
                "and use autocast"
            )
        self._overflows[id(optimizer)] = self._overflowed(gradients)
        for gradient in gradients:
            gradient.div_(self._scale)

    def _overflowed(self, gradients: Iterable[Tensor]) -> Tensor:
        finite = [gradient.isfinite().all() for gradient in gradients]
        return ~joining.stack(finite or [self._scale.isfinite()]).all()

    def step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """An optimizer whose `step` takes no `skip` costs a wait for the device."""
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        if "closure" in kwargs or any(map(callable, args)):
            raise GradientError("a closure's gradients cannot be unscaled; call it before step()")
        if id(optimizer) in self._stepped:
            raise GradientError("this optimizer has stepped already; call update() after a step")
        if id(optimizer) not in self._overflows:
            self.unscale_(optimizer)
        self._stepped.add(id(optimizer))
        overflow = self._overflows[id(optimizer)]
        if "skip" in inspect.signature(optimizer.step).parameters:
            return optimizer.step(*args, **kwargs, skip=overflow)
        return None if overflow else optimizer.step(*args, **kwargs)

    def update(self, new_scale: float | Tensor | None = None) -> None:
        if not self._enabled:
            return
        overflows = list(self._overflows.values())
        self._overflows.clear()
        self._stepped.clear()
        if new_scale is not None:
            self._scale.fill_(new_scale)
            return
        if not overflows:
            raise GradientError(
                "there was no step to learn from; call scaler.step(optimizer) first"
            )
        self._adjust(sum(overflows[1:], overflows[0]))

    def update_from(self, gradients: Iterable[Tensor]) -> Tensor:
        """For a step that unscales its own gradients. Returns whether it must be skipped."""
        self._adjust(overflow := self._overflowed(gradients))
        return overflow

    def _adjust(self, overflow: Tensor) -> None:
        streak, grown = (self._clean_steps + 1) * ~overflow, self._scale * self._growth
        kept = grown.where((streak == self._interval) & (grown <= self._max_scale), self._scale)
        self._scale.copy_((self._scale * self._backoff).where(overflow, kept))
        self._clean_steps.copy_(streak % self._interval)

    def tensors(self) -> dict[str, Tensor]:
        """The state itself, on its device, where `state_dict` waits for a copy."""
        return {"scale": self._scale, "clean_steps": self._clean_steps}

    def state_dict(self) -> dict[str, Any]:
        if not self._enabled:
            return {}
        return {
            "scale": self.get_scale(),
            "growth_factor": self._growth,
            "backoff_factor": self._backoff,
            "growth_interval": self._interval,
            "_growth_tracker": int(self._clean_steps),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._enabled:
            self._growth, self._backoff = state_dict["growth_factor"], state_dict["backoff_factor"]
            self._interval = state_dict["growth_interval"]
            self._scale.fill_(state_dict["scale"])
            self._clean_steps.fill_(state_dict["_growth_tracker"])

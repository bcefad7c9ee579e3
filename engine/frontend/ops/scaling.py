"""Loss scaling, without which float16's small gradients round to zero."""

from __future__ import annotations

import inspect
import warnings
from typing import TYPE_CHECKING, Any

from engine.base.dtypes import float32, int32
from engine.base.errors import GradientError
from engine.frontend.attributes import DeviceLike
from engine.frontend.ops import creation
from engine.targets import registry

if TYPE_CHECKING:
    from engine.frontend.tensor import Tensor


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
    ) -> None:
        if not 0 < backoff_factor < 1 < growth_factor:
            raise GradientError("backoff_factor must lie from 0 to 1, and growth_factor above 1")
        if enabled and str(device) == "cuda" and not registry.count("cuda"):
            warnings.warn("there is no GPU, so this GradScaler is disabled", stacklevel=2)
            enabled = False
        device = device if enabled else "cpu"
        self._enabled, self._interval = enabled, growth_interval
        self._growth, self._backoff = growth_factor, backoff_factor
        self._scale = creation.full((), init_scale, dtype=float32, device=device)
        self._clean_steps = creation.full((), 0, dtype=int32, device=device)
        self._overflows: dict[int, Tensor] = {}  # by the id of an optimizer, since the last update

    def is_enabled(self) -> bool:
        return self._enabled

    def get_scale(self) -> float:
        return float(self._scale) if self._enabled else 1.0

    def scale(self, outputs: Tensor) -> Tensor:
        if not self._enabled:
            return outputs
        if self._scale.device != outputs.device:
            self._scale = self._scale.to(outputs.device)
            self._clean_steps = self._clean_steps.to(outputs.device)
        return outputs * self._scale

    def unscale_(self, optimizer: Any) -> None:
        if not self._enabled:
            return
        if id(optimizer) in self._overflows:
            raise GradientError("these gradients are unscaled already; call update() after a step")
        overflow = creation.full((), False, device=self._scale.device)
        for group in optimizer.param_groups:
            for gradient in (p.grad for p in group["params"] if p.grad is not None):
                overflow = overflow | ~gradient.isfinite().all()
                gradient.div_(self._scale)
        self._overflows[id(optimizer)] = overflow

    def step(self, optimizer: Any) -> Any:
        """An optimizer whose `step` takes no `skip` costs a wait for the device."""
        if not self._enabled:
            return optimizer.step()
        if id(optimizer) not in self._overflows:
            self.unscale_(optimizer)
        overflow = self._overflows[id(optimizer)]
        if "skip" in inspect.signature(optimizer.step).parameters:
            return optimizer.step(skip=overflow)
        return None if overflow else optimizer.step()

    def update(self, new_scale: float | Tensor | None = None) -> None:
        if not self._enabled:
            return
        overflows, self._overflows = list(self._overflows.values()), {}
        if new_scale is not None:
            self._scale.fill_(new_scale)
            return
        if not overflows:
            raise GradientError(
                "there was no step to learn from; call scaler.step(optimizer) first"
            )
        overflow = sum(overflows[1:], overflows[0])
        streak, grown = (self._clean_steps + 1) * ~overflow, self._scale * self._growth
        kept = grown.where((streak == self._interval) & grown.isfinite(), self._scale)
        self._scale.copy_((self._scale * self._backoff).where(overflow, kept))
        self._clean_steps.copy_(streak % self._interval)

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

"""Adam (Kingma and Ba, 2015) and AdamW (Loshchilov and Hutter, 2019)."""

import math
from typing import Any, Literal

from engine.base.dtypes import DType
from engine.frontend.ops.arithmetic import maximum
from engine.frontend.ops.pointwise import expm1
from engine.frontend.tensor import Tensor
from engine.optim.optimizer import Group, Optimizer, Parameters, Settings, State, descent

StateDType = Literal["float32", "bfloat16"] | DType | None


class Adam(Optimizer):
    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        state_dtype: StateDType = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        narrow = {"state_dtype": getattr(state_dtype, "name", state_dtype)} if state_dtype else {}
        super().__init__(params, defaults | narrow)

    def _slots(self, group: Group) -> tuple[str, ...]:
        return ("step", "exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group["amsgrad"] else []))

    def _update(
        self, weight: Tensor, gradient: Tensor, state: State, settings: Settings
    ) -> tuple[Tensor, State]:
        rate, gradient = settings.scalar("lr"), descent(weight, gradient, settings)
        if settings.enabled("weight_decay") and settings.enabled("decoupled_weight_decay"):
            weight = weight * (1 - rate * settings.scalar("weight_decay"))
        mean, mean_bias, deviation, new = moments(gradient, state, settings)
        return weight - rate / mean_bias * mean / deviation, new


class AdamW(Adam):
    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        state_dtype: StateDType = None,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            decoupled_weight_decay=True,
            state_dtype=state_dtype,
        )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """It stays AdamW, even with the state of an Adam."""
        super().load_state_dict(state_dict)
        for group in self.param_groups:
            group["decoupled_weight_decay"] = True


def moments(
    gradient: Tensor, state: State, settings: Settings
) -> tuple[Tensor, Tensor, Tensor, State]:
    """The gradients' moving mean, its bias, their unbiased deviation, and the new state."""
    step = state["step"] + 1
    mean, mean_bias = _average(state["exp_avg"], gradient, step, settings, 0)
    square, square_bias = _average(state["exp_avg_sq"], gradient * gradient, step, settings, 1)
    new = {"step": step, "exp_avg": mean, "exp_avg_sq": square}
    if settings.enabled("amsgrad"):
        square = new["max_exp_avg_sq"] = maximum(state["max_exp_avg_sq"], square)
    return mean, mean_bias, square.sqrt() * square_bias.rsqrt() + settings.scalar("eps"), new


def _average(
    old: Tensor, value: Tensor, step: Tensor, settings: Settings, which: int
) -> tuple[Tensor, Tensor]:
    """The next moving average, and its bias 1 - beta ** step.

    The host takes 1 - beta and log(beta) in double precision: float32 cannot hold 0.999 well
    enough to subtract it from 1.
    """

    def log_beta(group: Group) -> float:
        return math.log(max(group["betas"][which], 1e-30))

    share = settings.scalar(f"share{which}", lambda group: 1 - group["betas"][which])
    bias = -expm1(step * settings.scalar(f"log_beta{which}", log_beta))
    return old + share * (value - old), bias

"""Stochastic gradient descent, with momentum and Nesterov's variant."""

from engine.frontend.ops.arithmetic import where
from engine.frontend.tensor import Tensor
from engine.optim.optimizer import Group, Optimizer, Parameters, Settings, State, descent


class SGD(Optimizer):
    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
        }
        super().__init__(params, defaults)

    def _check(self, group: Group) -> None:
        super()._check(group)
        if group["nesterov"] and (group["momentum"] <= 0 or group["dampening"] != 0):
            raise ValueError("nesterov needs a momentum above 0 and a dampening of 0")

    def _slots(self, group: Group) -> tuple[str, ...]:
        if not group["momentum"]:
            return ()
        return ("momentum_buffer", "step") if group["dampening"] else ("momentum_buffer",)

    def _update(
        self, weight: Tensor, gradient: Tensor, state: State, settings: Settings
    ) -> tuple[Tensor, State]:
        new: State = {}
        gradient = descent(weight, gradient, settings)
        if settings.enabled("momentum"):
            momentum, addend = settings.scalar("momentum"), gradient
            if settings.enabled("dampening"):  # The first gradient enters undamped.
                damped = (1 - settings.scalar("dampening")) * gradient
                addend = where(state["step"] == 0, gradient, damped)
                new["step"] = state["step"] + 1
            velocity = new["momentum_buffer"] = momentum * state["momentum_buffer"] + addend
            gradient = gradient + momentum * velocity if settings.enabled("nesterov") else velocity
        return weight - settings.scalar("lr") * gradient, new

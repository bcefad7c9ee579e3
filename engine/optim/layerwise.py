"""LARS (You et al., 2017) and LAMB (You et al., 2020), which scale each weight's step to its norm.

A group with no weight decay is not scaled, which is how MLPerf spares biases and norms.
"""

from engine.frontend.ops.arithmetic import where
from engine.frontend.tensor import Tensor
from engine.optim.adam import moments
from engine.optim.optimizer import Group, Optimizer, Parameters, Settings, State


class LARS(Optimizer):
    def __init__(
        self,
        params: Parameters,
        lr: float = 1.0,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        trust_coeff: float = 1e-3,
        eps: float = 1e-8,
        always_adapt: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "trust_coeff": trust_coeff,
            "eps": eps,
            "always_adapt": always_adapt,
        }
        super().__init__(params, defaults)

    def _check(self, group: Group) -> None:
        super()._check(group)
        if not group["trust_coeff"] > 0:
            raise ValueError(f"trust_coeff must be above 0, not {group['trust_coeff']}")
        if group["nesterov"] and not group["momentum"]:
            raise ValueError("nesterov needs a momentum above 0")

    def _slots(self, group: Group) -> tuple[str, ...]:
        return ("momentum_buffer",) if group["momentum"] else ()

    def _update(
        self, weight: Tensor, gradient: Tensor, state: State, settings: Settings
    ) -> tuple[Tensor, State]:
        new: State = {}
        if _adapts(settings):
            decay, size, slope = settings.scalar("weight_decay"), _norm(weight), _norm(gradient)
            bound = slope + decay * size + settings.scalar("eps")
            trust = _unless_zero(settings.scalar("trust_coeff") * size / bound, size, slope)
            gradient = (gradient + decay * weight) * trust
        if settings.enabled("momentum"):
            momentum = settings.scalar("momentum")
            velocity = new["momentum_buffer"] = momentum * state["momentum_buffer"] + gradient
            gradient = gradient + momentum * velocity if settings.enabled("nesterov") else velocity
        return weight - settings.scalar("lr") * gradient, new


class LAMB(Optimizer):
    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        always_adapt: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "always_adapt": always_adapt,
        }
        super().__init__(params, defaults)

    def _slots(self, group: Group) -> tuple[str, ...]:
        return "step", "exp_avg", "exp_avg_sq"

    def _update(
        self, weight: Tensor, gradient: Tensor, state: State, settings: Settings
    ) -> tuple[Tensor, State]:
        mean, mean_bias, deviation, new = moments(gradient, state, settings)
        direction, rate = mean / mean_bias / deviation, settings.scalar("lr")
        if _adapts(settings):
            direction = direction + settings.scalar("weight_decay") * weight
            size, length = _norm(weight), _norm(direction)
            rate = rate * _unless_zero(size / length, size, length)
        return weight - rate * direction, new


def _adapts(settings: Settings) -> bool:
    return settings.enabled("weight_decay") or settings.enabled("always_adapt")


def _norm(values: Tensor) -> Tensor:
    return (values * values).sum().sqrt()


def _unless_zero(ratio: Tensor, size: Tensor, length: Tensor) -> Tensor:
    """A weight that is all zeros could otherwise never move."""
    return where((size > 0) & (length > 0), ratio, 1.0)

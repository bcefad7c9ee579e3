"""The older optimizers that divide by the size of past gradients: RMSprop, Adagrad and Adadelta."""

from engine.frontend.tensor import Tensor
from engine.optim.optimizer import Group, Optimizer, Parameters, Settings, State, descent


def _blend(old: Tensor, value: Tensor, settings: Settings, name: str) -> Tensor:
    """The moving average that keeps the share `name` of the old."""
    return old + settings.scalar(f"1 - {name}", lambda group: 1 - group[name]) * (value - old)


class RMSprop(Optimizer):
    _not_negative = ("alpha",)

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
    ) -> None:
        defaults = {"lr": lr, "alpha": alpha, "eps": eps, "weight_decay": weight_decay}
        defaults |= {"momentum": momentum, "centered": centered, "maximize": maximize}
        super().__init__(params, defaults)

    def _slots(self, group: Group) -> tuple[str, ...]:
        optional = {"momentum_buffer": group["momentum"], "grad_avg": group["centered"]}
        return ("square_avg", *(slot for slot, wanted in optional.items() if wanted))

    def _update(
        self, weight: Tensor, gradient: Tensor, state: State, settings: Settings
    ) -> tuple[Tensor, State]:
        gradient = descent(weight, gradient, settings)
        variance = _blend(state["square_avg"], gradient.square(), settings, "alpha")
        new = {"square_avg": variance}
        if settings.enabled("centered"):
            new["grad_avg"] = _blend(state["grad_avg"], gradient, settings, "alpha")
            variance = variance - new["grad_avg"].square()
        change = gradient / (variance.sqrt() + settings.scalar("eps"))
        if settings.enabled("momentum"):
            change = settings.scalar("momentum") * state["momentum_buffer"] + change
            new["momentum_buffer"] = change
        return weight - settings.scalar("lr") * change, new


class Adagrad(Optimizer):
    _not_negative = ("lr_decay", "initial_accumulator_value")

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        fused: bool | None = None,
    ) -> None:
        defaults = {"lr": lr, "lr_decay": lr_decay, "weight_decay": weight_decay, "eps": eps}
        defaults |= {"initial_accumulator_value": initial_accumulator_value, "maximize": maximize}
        super().__init__(params, defaults)

    def _slots(self, group: Group) -> tuple[str, ...]:
        return "step", "sum"

    def _update(
        self, weight: Tensor, gradient: Tensor, state: State, settings: Settings
    ) -> tuple[Tensor, State]:
        gradient, step = descent(weight, gradient, settings), state["step"]
        before = state["sum"].where(step > 0, settings.scalar("initial_accumulator_value"))
        total = before + gradient.square()
        rate = settings.scalar("lr") / (1 + step * settings.scalar("lr_decay"))
        change = gradient / (total.sqrt() + settings.scalar("eps"))
        return weight - rate * change, {"step": step + 1, "sum": total}


class Adadelta(Optimizer):
    def __init__(
        self,
        params: Parameters,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
    ) -> None:
        defaults = {"lr": lr, "rho": rho, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"maximize": maximize})

    def _check(self, group: Group) -> None:
        super()._check(group)
        if not 0 <= group["rho"] <= 1:
            raise ValueError(f"rho must be from 0 to 1, not {group['rho']}")

    def _slots(self, group: Group) -> tuple[str, ...]:
        return "square_avg", "acc_delta"

    def _update(
        self, weight: Tensor, gradient: Tensor, state: State, settings: Settings
    ) -> tuple[Tensor, State]:
        gradient, eps = descent(weight, gradient, settings), settings.scalar("eps")
        square = _blend(state["square_avg"], gradient.square(), settings, "rho")
        change = (state["acc_delta"] + eps).sqrt() / (square + eps).sqrt() * gradient
        changes = _blend(state["acc_delta"], change.square(), settings, "rho")
        return weight - settings.scalar("lr") * change, {"square_avg": square, "acc_delta": changes}

"""Muon (Jordan et al., 2024): momentum whose matrix is made nearly orthogonal before each step."""

import math
from collections.abc import Callable

from engine.base.placement import is_group
from engine.frontend.ops.products import addmm
from engine.frontend.tensor import Tensor
from engine.optim.optimizer import Group, Optimizer, Parameters, Settings, State

# What the rate is multiplied by, for a matrix of so many rows and columns.
_RATE_FACTORS: dict[str, Callable[[int, int], float]] = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / columns),
}


class Muon(Optimizer):
    """PyTorch's Muon, with two additions from airbench.

    Convolution filters are taken as matrices of one row an output channel. With
    `normalize_weights`, each weight is rescaled to norm √rows before its update.
    """

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        normalize_weights: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
            "normalize_weights": normalize_weights,
        }
        super().__init__(params, defaults)

    def _check(self, group: Group) -> None:
        super()._check(group)
        if not 0 <= group["ns_steps"] < 100:
            raise ValueError(f"ns_steps must be from 0 to 99, not {group['ns_steps']}")
        if group["adjust_lr_fn"] not in (None, *_RATE_FACTORS):
            raise ValueError(
                f"adjust_lr_fn must be one of {list(_RATE_FACTORS)}, not {group['adjust_lr_fn']!r}"
            )
        for param in group["params"]:
            if param.ndim < 2:
                raise ValueError(
                    f"Muon updates matrices and filters, not a tensor of shape "
                    f"{tuple(param.shape)}; give that one to SGD or AdamW"
                )

    def _slots(self, group: Group) -> tuple[str, ...]:
        return ("momentum_buffer",)

    def _update(
        self, weight: Tensor, gradient: Tensor, state: State, settings: Settings
    ) -> tuple[Tensor, State]:
        rate, momentum = settings.scalar("lr"), settings.scalar("momentum")
        average = momentum * state["momentum_buffer"] + (1 - momentum) * gradient
        direction = average
        if settings.enabled("nesterov"):
            direction = momentum * average + (1 - momentum) * gradient
        if is_group(str(direction.device)):  # Gathered once, not for each of the products.
            direction = direction.shard(direction.device)
        matrix = _orthogonalize(direction.flatten(1), settings)
        rows, columns = matrix.shape
        if settings.enabled("normalize_weights"):
            weight = weight * (math.sqrt(rows) / weight.norm())
        if settings.enabled("weight_decay"):
            weight = weight * (1 - rate * settings.scalar("weight_decay"))
        factor = _RATE_FACTORS[settings.choice("adjust_lr_fn") or "original"](rows, columns)
        update = matrix.reshape(weight.shape).to(weight.dtype)
        return weight - rate * factor * update, {"momentum_buffer": average}


def _orthogonalize(matrix: Tensor, settings: Settings) -> Tensor:
    """Pushes the singular values towards 1 with a quintic Newton-Schulz iteration in bf16."""
    if matrix.shape[0] > matrix.shape[1]:  # The Gram matrix of the shorter side is cheaper.
        return _orthogonalize(matrix.T, settings).T
    linear, cubic, quintic = settings.choice("ns_coefficients")
    matrix = (matrix / matrix.norm().clamp(min=settings.choice("eps"))).bfloat16()
    for _ in range(settings.choice("ns_steps")):
        gram = matrix @ matrix.T
        polynomial = addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = addmm(matrix, polynomial, matrix, beta=linear)
    return matrix

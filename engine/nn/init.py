"""Initializers. Each writes its tensor in place and records no gradient. Most are lazy."""

from __future__ import annotations

import math

from engine.base.dtypes import float64, widened
from engine.base.errors import ShapeError
from engine.base.opcodes import Op
from engine.frontend.ops.creation import empty
from engine.frontend.ops.generator import Generator
from engine.frontend.tensor import Tensor
from engine.graph.node import Node, apply, iota
from engine.nn.functional.operands import one_of

__all__ = [
    "calculate_gain",
    "constant_",
    "dirac_",
    "eye_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "orthogonal_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

_LINEAR = ["linear", *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3))]
_GAINS = {
    **dict.fromkeys([*_LINEAR, "sigmoid"], 1.0),
    "tanh": 5 / 3,
    "relu": math.sqrt(2),
    "selu": 3 / 4,
}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    one_of(nonlinearity, (*_GAINS, "leaky_relu"), "nonlinearity")
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    return _GAINS[nonlinearity]


def constant_(tensor: Tensor, val: float) -> Tensor:
    tensor.detach().fill_(val)
    return tensor


def zeros_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 1)


def uniform_(
    tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Generator | None = None
) -> Tensor:
    tensor.detach().uniform_(a, b, generator=generator)
    return tensor


def normal_(
    tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None
) -> Tensor:
    tensor.detach().normal_(mean, std, generator=generator)
    return tensor


def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> Tensor:
    """A normal distribution cut off outside [a, b], which are values and not deviations."""
    if std <= 0 or a > b:
        raise ShapeError(f"trunc_normal_ needs std > 0 and a <= b, but got {std}, {a} and {b}")
    dtype = widened(tensor.dtype)
    low, high = (math.erf((bound - mean) / (std * math.sqrt(2))) for bound in (a, b))
    limit = 1 - 2.0 ** (-53 if dtype is float64 else -24)  # at 1 the inverse is infinite
    draws = empty(tensor.shape, dtype=dtype, device=tensor.device)
    draws = draws.uniform_(low, high, generator=generator).clamp(-limit, limit)
    tensor.detach().copy_((draws.erfinv() * (std * math.sqrt(2)) + mean).clamp(a, b))
    return tensor


def _coordinates(tensor: Tensor) -> list[Node]:
    return [iota(tensor.shape, dim, tensor._device) for dim in range(tensor.ndim)]


def eye_(tensor: Tensor) -> Tensor:
    if tensor.ndim != 2:
        raise ShapeError(f"eye_ expects a matrix, but got shape {list(tensor.shape)}")
    row, column = _coordinates(tensor)
    tensor.detach()._write(row.eq(column).cast(tensor.dtype))
    return tensor


def dirac_(tensor: Tensor, groups: int = 1) -> Tensor:
    """Filters that pass on as many of each group's input channels as they can, unchanged."""
    if tensor.ndim not in (3, 4, 5) or groups < 1 or tensor.shape[0] % groups:
        raise ShapeError(
            f"dirac_ expects a convolution's weight whose filters split into {groups} groups, "
            f"but got shape {list(tensor.shape)}"
        )
    output, channel, *taps = _coordinates(tensor)
    passes = apply(Op.REM, output, tensor.shape[0] // groups).eq(channel)
    for tap, size in zip(taps, tensor.shape[2:], strict=True):
        passes = passes & tap.eq(size // 2)
    tensor.detach()._write(passes.cast(tensor.dtype))
    return tensor


def orthogonal_(tensor: Tensor, gain: float = 1, generator: Generator | None = None) -> Tensor:
    """The orthogonal matrix nearest to a normal one, by Newton and Schulz. It computes at once."""
    if tensor.ndim < 2:
        raise ShapeError(f"orthogonal_ needs two or more dimensions, not {list(tensor.shape)}")
    rows, columns = tensor.shape[0], math.prod(tensor.shape[1:])
    x = empty(sorted((rows, columns)), dtype=float64, device=tensor.device)
    x = x.normal_(generator=generator) / max(x.norm().item(), 1e-300)
    while len(x) - x.square().sum().item() > 1e-9:  # the singular values rise to 1
        x = 1.5 * x - 0.5 * (x @ x.T) @ x
    tensor.detach().copy_(gain * (x if rows <= columns else x.T).reshape(tensor.shape))
    return tensor


def _fans(tensor: Tensor) -> dict[str, int]:
    """At least 1, so that an empty tensor needs no case of its own."""
    if tensor.ndim < 2:
        raise ShapeError(
            f"fan-in and fan-out need a weight [out, in, ...], but got shape {list(tensor.shape)}"
        )
    outputs, inputs, *kernel = tensor.shape
    taps = math.prod(kernel)
    return {"fan_in": max(inputs * taps, 1), "fan_out": max(outputs * taps, 1)}


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, ...]:
    """Private in PyTorch, but many layers of people's own call it."""
    return tuple(_fans(tensor).values())


def _xavier_deviation(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / sum(_fans(tensor).values()))


def _kaiming_deviation(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    fans = _fans(tensor)
    one_of(mode.lower(), fans, "mode")
    return calculate_gain(nonlinearity, a) / math.sqrt(fans[mode.lower()])


def xavier_uniform_(
    tensor: Tensor, gain: float = 1.0, generator: Generator | None = None
) -> Tensor:
    bound = math.sqrt(3) * _xavier_deviation(tensor, gain)
    return uniform_(tensor, -bound, bound, generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    return normal_(tensor, 0.0, _xavier_deviation(tensor, gain), generator)


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    bound = math.sqrt(3) * _kaiming_deviation(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound, generator)


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    return normal_(tensor, 0.0, _kaiming_deviation(tensor, a, mode, nonlinearity), generator)

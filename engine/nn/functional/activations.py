"""Activation functions. Each computes in float32 or wider, and rounds once."""

from __future__ import annotations

import math
from collections.abc import Callable

from engine.base.dtypes import DType, widened
from engine.base.errors import ShapeError
from engine.base.opcodes import Op
from engine.frontend.ops.operands import unwrap, wide_range, wrap, wrap_like
from engine.frontend.ops.precision import lower_precision
from engine.frontend.recorded import recorded
from engine.frontend.tensor import Tensor
from engine.graph.movement import reshape
from engine.graph.node import Node, apply, approximately, where
from engine.nn.functional.operands import (
    floating,
    one_of,
    result,
    spread,
    wide,
    with_gradient,
)

Formula = Callable[[Node], Node]

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772848, 1.0507009873554804934
_GELU_LINEAR = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def _with_slope(name: str, x: Node, value: Formula, slope: Formula) -> Node:
    """value(x), whose gradient needs only x."""
    return with_gradient(name, [x], value(x), lambda gradient: [gradient * slope(x)])


def _activate(
    name: str, input: Tensor, value: Formula, slope: Formula | None = None, inplace: bool = False
) -> Tensor:
    x = floating(input, name)
    y = _with_slope(name, wide(x), value, slope) if slope else value(wide(x))
    return result(input, y.cast(x.dtype), inplace)


def _logistic(x: Node) -> Node:
    def value(x: Node) -> Node:
        return approximately(Op.DIV, 1, 1 + approximately(Op.EXP, -x))

    def slope(x: Node) -> Node:
        y = _logistic(x)
        return y * (1 - y)

    return _with_slope("sigmoid", x, value, slope)


def log_logistic(x: Node) -> Node:
    """log(sigmoid(x)), which stays finite where the sigmoid rounds to zero."""

    def value(x: Node) -> Node:
        return apply(Op.MIN, x, 0) - apply(Op.LOG1P, apply(Op.EXP, -apply(Op.ABS, x)))

    return _with_slope("logsigmoid", x, value, lambda x: _logistic(-x))


def _clamped(x: Node, low: float, high: float) -> Node:
    """No gradient passes at the bounds themselves. It needs only the result."""
    y = apply(Op.MIN, apply(Op.MAX, x, low), high)
    return with_gradient("clamp", [x], y, lambda g: [where(y.eq(low) | y.eq(high), 0, g)])


def sigmoid(input: Tensor) -> Tensor:
    return input.sigmoid()


def tanh(input: Tensor) -> Tensor:
    return input.tanh()


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    return result(input, input.relu()._node, True) if inplace else input.relu()


def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    x = unwrap(input)
    return result(input, where(x <= threshold, value, x), inplace)


@recorded
def hardtanh(
    input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    if min_val > max_val:
        raise ShapeError(f"min_val, {min_val}, is above max_val, {max_val}; swap them")
    return result(input, _clamped(unwrap(input), min_val, max_val), inplace)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    return hardtanh(input, 0.0, 6.0, inplace)


@recorded
def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    def value(x: Node) -> Node:
        return where(x > 0, x, x * negative_slope)

    return _activate("leaky_relu", input, value, inplace=inplace)


@recorded
def prelu(input: Tensor, weight: Tensor) -> Tensor:
    narrow, slopes = lower_precision(floating(input, "prelu"), floating(weight, "prelu"))
    channels = narrow.shape[1] if narrow.ndim > 1 else 1
    if slopes.ndim > 1 or slopes.numel not in (1, channels):
        raise ShapeError(
            f"prelu expects one slope, or one for each of the {channels} channels, "
            f"but got shape {list(slopes.shape)}"
        )
    x, slopes = wide(narrow), wide(slopes)
    slopes = (
        spread(reshape(slopes, ()), 0, x.shape) if channels == 1 else spread(slopes, 1, x.shape)
    )
    return wrap_like(where(x > 0, x, x * slopes).cast(narrow.dtype), input)


def _exponential_unit(x: Node, alpha: float, rate: float = 1.0) -> Node:
    negative = where(x > 0, 0, x)  # so that the branch not taken cannot overflow
    return where(x > 0, x, apply(Op.EXPM1, negative * rate) * alpha)


@recorded
def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    return _activate("elu", input, lambda x: _exponential_unit(x, alpha), inplace=inplace)


@recorded
def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    if alpha == 0:
        raise ShapeError("celu divides by alpha, which is 0; use relu instead")
    return _activate(
        "celu", input, lambda x: _exponential_unit(x, alpha, 1 / alpha), inplace=inplace
    )


@recorded
def selu(input: Tensor, inplace: bool = False) -> Tensor:
    return _activate(
        "selu", input, lambda x: _exponential_unit(x, _SELU_ALPHA) * _SELU_SCALE, inplace=inplace
    )


def _normal_cdf(x: Node) -> Node:
    return apply(Op.FMA, approximately(Op.ERF, x * math.sqrt(0.5)), 0.5, 0.5)


def _gelu_slope(x: Node) -> Node:
    density = approximately(Op.EXP, apply(Op.FMA, x * x, -0.5, -math.log(math.tau) / 2))
    return apply(Op.FMA, x, density, _normal_cdf(x))


def _tanh_cdf(x: Node) -> Node:
    """(1 + tanh(u)) / 2 is the logistic function of 2u."""
    return _logistic(x * apply(Op.FMA, x * x, 2 * _GELU_CUBIC, 2 * _GELU_LINEAR))


def _tanh_gelu_slope(x: Node) -> Node:
    cdf, inner = _tanh_cdf(x), apply(Op.FMA, x * x, 6 * _GELU_CUBIC, 2 * _GELU_LINEAR)
    return apply(Op.FMA, apply(Op.FMA, -cdf, cdf, cdf) * x, inner, cdf)


_GELUS = {"none": (_normal_cdf, _gelu_slope), "tanh": (_tanh_cdf, _tanh_gelu_slope)}


@recorded
def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    one_of(approximate, _GELUS, "approximate")
    cdf, slope = _GELUS[approximate]
    return _activate("gelu", input, lambda x: x * cdf(x), slope)


@recorded
def silu(input: Tensor, inplace: bool = False) -> Tensor:
    def slope(x: Node) -> Node:
        gate = _logistic(x)
        return gate * (1 + x * (1 - gate))

    return _activate("silu", input, lambda x: x * _logistic(x), slope, inplace)


@recorded
def mish(input: Tensor, inplace: bool = False) -> Tensor:
    def gate(x: Node) -> Node:
        return apply(Op.TANH, -log_logistic(-x))

    def slope(x: Node) -> Node:
        y = gate(x)
        return y + x * _logistic(x) * (1 - y * y)

    return _activate("mish", input, lambda x: x * gate(x), slope, inplace)


@recorded
def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    def value(x: Node) -> Node:
        return where(x * beta > threshold, x, log_logistic(x * -beta) / -beta)

    return _activate("softplus", wide_range(input), value)


@recorded
def logsigmoid(input: Tensor) -> Tensor:
    return _activate("logsigmoid", input, log_logistic)


def softsign(input: Tensor) -> Tensor:
    input = input if input.is_floating_point() else input / 1
    return _activate("softsign", input, lambda x: x / (apply(Op.ABS, x) + 1))


@recorded
def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    return _activate("hardsigmoid", input, lambda x: _clamped(x + 3, 0, 6) / 6, inplace=inplace)


@recorded
def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    return _activate("hardswish", input, lambda x: x * _clamped(x + 3, 0, 6) / 6, inplace=inplace)


@recorded
def glu(input: Tensor, dim: int = -1) -> Tensor:
    dtype = floating(input, "glu").dtype
    if input.size(dim) % 2:
        raise ShapeError(f"glu halves dimension {dim}, but its size, {input.size(dim)}, is odd")
    values, gates = (wide(half._node) for half in input.chunk(2, dim))
    return wrap((values * _logistic(gates)).cast(dtype))


def _class_dim(input: Tensor, dim: int | None) -> int:
    """Without `dim`, PyTorch takes 1 and 3 dimensions for an unbatched input."""
    if dim is not None:
        return dim
    return 0 if input.ndim in (0, 1, 3) else 1


def softmax(input: Tensor, dim: int | None = None, *, dtype: DType | None = None) -> Tensor:
    return input.softmax(_class_dim(input, dim), dtype=dtype)


def softmin(input: Tensor, dim: int | None = None, *, dtype: DType | None = None) -> Tensor:
    return softmax(-input, dim, dtype=dtype)


def log_softmax(input: Tensor, dim: int | None = None, *, dtype: DType | None = None) -> Tensor:
    return input.log_softmax(_class_dim(input, dim), dtype=dtype)


def tanhshrink(input: Tensor) -> Tensor:
    return input - input.tanh()


def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    return input.masked_fill(input.abs() <= lambd, 0)


def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    if lambd < 0:
        raise ShapeError(f"lambd is {lambd}; use 0 or more")
    return (input - input.detach().sign() * lambd).masked_fill(input.abs() <= lambd, 0)


@recorded
def gumbel_softmax(logits: Tensor, tau: float = 1, hard: bool = False, *, dim: int = -1) -> Tensor:
    """With `hard`, the values are one-hot and the gradient is the soft sample's."""
    x = logits.to(widened(floating(logits, "gumbel_softmax").dtype))
    soft = ((x - x.new_empty(x.shape).exponential_().log()) / tau).softmax(dim).to(logits.dtype)
    if not hard:
        return soft
    chosen = soft.new_zeros(soft.shape).scatter(dim, soft.argmax(dim, keepdim=True), 1)
    return chosen + (soft - soft.detach())

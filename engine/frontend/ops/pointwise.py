"""Elementwise functions of one tensor."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from engine.base.dtypes import SIGNED, bool_, float64, widened
from engine.base.errors import ShapeError
from engine.base.opcodes import Op
from engine.frontend.attributes import finfo
from engine.frontend.ops.operands import (
    floating,
    unwrap,
    wide_range,
    with_gradient,
    wrap_like,
)
from engine.frontend.recorded import recorded
from engine.graph.node import Node, apply, where

if TYPE_CHECKING:
    from engine.frontend.tensor import Tensor

Formula = Callable[[Node], Node]


def _real(input: Tensor) -> Node:
    x = unwrap(input)
    return x.cast(floating(x.dtype))


def _function(op: Op, input: Tensor) -> Tensor:
    return wrap_like(apply(op, _real(input)), input)


def _formula(name: str, input: Tensor, value: Formula, slope: Formula) -> Tensor:
    """A function and its derivative, both of the input, so that only the input need be kept."""
    x = _real(input)
    wide = widened(x.dtype)

    def rule(g: Node, x: Node, y: Node) -> Node:
        return (g.cast(wide) * slope(x.cast(wide))).cast(x.dtype)

    return wrap_like(with_gradient(name, x, value(x.cast(wide)).cast(x.dtype), rule), input)


def _not_bool(name: str, input: Tensor) -> Node:
    if (x := unwrap(input)).dtype is bool_:
        raise ShapeError(f"{name} is not defined on bool; use ~ to invert a mask, or cast it")
    return x


def sign_bit(x: Node) -> Node:
    """True for negative numbers and for -0.0."""
    return x.bitcast(SIGNED[x.dtype.itemsize]) < 0


def with_sign_of(sign: Node, magnitude: Node) -> Node:
    return where(sign_bit(sign), -magnitude, magnitude)


def neg(input: Tensor) -> Tensor:
    return wrap_like(-_not_bool("negation", input), input)


def positive(input: Tensor) -> Tensor:
    return input


def abs(input: Tensor) -> Tensor:
    x = unwrap(input)
    return wrap_like(apply(Op.ABS, x) if x.dtype.is_signed else x, input)


@recorded
def sign(input: Tensor) -> Tensor:
    if (x := unwrap(input)).dtype is bool_:
        return wrap_like(x, input)
    value = (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)
    return wrap_like(with_gradient("sign", x, value, lambda g, x, y: g.full_like(0)), input)


def _rounded(op: Op, input: Tensor) -> Tensor:
    x = _not_bool(op, input)
    return wrap_like(apply(op, x) if x.dtype.is_floating_point else x, input)


def floor(input: Tensor) -> Tensor:
    return _rounded(Op.FLOOR, input)


def ceil(input: Tensor) -> Tensor:
    return _rounded(Op.CEIL, input)


def trunc(input: Tensor) -> Tensor:
    return _rounded(Op.TRUNC, input)


def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    if decimals == 0:
        return _rounded(Op.ROUND, input)
    if not (x := unwrap(input)).dtype.is_floating_point:
        raise ShapeError(f"rounding to decimals needs a floating-point tensor, not {x.dtype}")
    wide = x.cast(widened(x.dtype))
    if decimals > 0:
        return wrap_like((apply(Op.ROUND, wide * 10**decimals) / 10**decimals).cast(x.dtype), input)
    return wrap_like((apply(Op.ROUND, wide / 10**-decimals) * 10**-decimals).cast(x.dtype), input)


def frac(input: Tensor) -> Tensor:
    return input - trunc(input)


def square(input: Tensor) -> Tensor:
    return input**2


def sqrt(input: Tensor) -> Tensor:
    return _function(Op.SQRT, input)


def _inverse_root(x: Node) -> Node:
    return 1 / apply(Op.SQRT, x)


@recorded
def rsqrt(input: Tensor) -> Tensor:
    return _formula(
        "rsqrt", wide_range(input), _inverse_root, lambda x: _inverse_root(x) / x * -0.5
    )


def reciprocal(input: Tensor) -> Tensor:
    return wrap_like(1 / _real(wide_range(input)), input)


def exp(input: Tensor) -> Tensor:
    return _function(Op.EXP, wide_range(input))


def exp2(input: Tensor) -> Tensor:
    return _function(Op.EXP2, input)


def expm1(input: Tensor) -> Tensor:
    return _function(Op.EXPM1, wide_range(input))


def log(input: Tensor) -> Tensor:
    return _function(Op.LOG, wide_range(input))


def log2(input: Tensor) -> Tensor:
    return _function(Op.LOG2, wide_range(input))


@recorded
def log10(input: Tensor) -> Tensor:
    def value(x: Node) -> Node:
        estimate = apply(Op.LOG, x) * math.log10(math.e)
        if x.dtype is float64:
            return estimate
        return value(x.cast(float64)).cast(x.dtype)  # so that powers of ten come out whole

    return _formula("log10", wide_range(input), value, lambda x: math.log10(math.e) / x)


def log1p(input: Tensor) -> Tensor:
    return _function(Op.LOG1P, wide_range(input))


def sin(input: Tensor) -> Tensor:
    return _function(Op.SIN, input)


def cos(input: Tensor) -> Tensor:
    return _function(Op.COS, input)


@recorded
def tan(input: Tensor) -> Tensor:
    def slope(x: Node) -> Node:
        cosine = apply(Op.COS, x)
        return 1 / (cosine * cosine)

    return _formula("tan", wide_range(input), lambda x: apply(Op.SIN, x) / apply(Op.COS, x), slope)


def _other_leg(x: Node) -> Node:
    return apply(Op.SQRT, (1 - x) * (1 + x))


@recorded
def asin(input: Tensor) -> Tensor:
    return _formula(
        "asin",
        wide_range(input),
        lambda x: apply(Op.ATAN, x / _other_leg(x)),
        lambda x: 1 / _other_leg(x),
    )


@recorded
def acos(input: Tensor) -> Tensor:
    def value(x: Node) -> Node:
        return apply(Op.ATAN, apply(Op.SQRT, (1 - x) / (1 + x))) * 2

    return _formula("acos", wide_range(input), value, lambda x: -1 / _other_leg(x))


def atan(input: Tensor) -> Tensor:
    return _function(Op.ATAN, input)


def _cosh(x: Node) -> Node:
    root = apply(Op.EXP, x * 0.5)  # exp(x) itself overflows before cosh does
    return root * 0.5 * root + 0.5 / root / root


def _sinh(x: Node) -> Node:
    return apply(Op.TANH, x) * _cosh(x)


@recorded
def sinh(input: Tensor) -> Tensor:
    return _formula("sinh", wide_range(input), _sinh, _cosh)


@recorded
def cosh(input: Tensor) -> Tensor:
    return _formula("cosh", wide_range(input), _cosh, _sinh)


def tanh(input: Tensor) -> Tensor:
    return _function(Op.TANH, input)


_HUGE = 2.0**28  # from here on x² ± 1 is x², even in float64


@recorded
def asinh(input: Tensor) -> Tensor:
    def value(x: Node) -> Node:
        size = apply(Op.ABS, x)
        near = apply(Op.LOG1P, size + x * x / (1 + apply(Op.SQRT, x * x + 1)))
        return with_sign_of(x, where(size > _HUGE, apply(Op.LOG, size) + math.log(2), near))

    return _formula("asinh", input, value, lambda x: _inverse_root(x * x + 1))


@recorded
def acosh(input: Tensor) -> Tensor:
    def value(x: Node) -> Node:
        near = apply(Op.LOG1P, x - 1 + apply(Op.SQRT, x - 1) * apply(Op.SQRT, x + 1))
        return where(x > _HUGE, apply(Op.LOG, x) + math.log(2), near)

    return _formula("acosh", input, value, lambda x: _inverse_root((x - 1) * (x + 1)))


@recorded
def atanh(input: Tensor) -> Tensor:
    def value(x: Node) -> Node:
        return (apply(Op.LOG1P, x) - apply(Op.LOG1P, -x)) * 0.5

    return _formula("atanh", input, value, lambda x: 1 / ((1 - x) * (1 + x)))


def erf(input: Tensor) -> Tensor:
    return _function(Op.ERF, input)


def _erfc(x: Node) -> Node:
    """1 - erf(x) cancels in the tail, where Laplace's continued fraction takes over."""
    fraction = x
    for term in range(56 if x.dtype is float64 else 24, 0, -1):
        fraction = x + term / 2 / fraction
    tail = apply(Op.EXP, -x * x) / (fraction * math.sqrt(math.pi))
    return where(x > (2 if x.dtype is float64 else 1.4), tail, 1 - apply(Op.ERF, x))


def _erf_slope(x: Node) -> Node:
    return apply(Op.EXP, -x * x) * (2 / math.sqrt(math.pi))


@recorded
def erfc(input: Tensor) -> Tensor:
    return _formula("erfc", input, _erfc, lambda x: -_erf_slope(x))


def _erfinv(x: Node) -> Node:
    """Winitzki's closed form, good to 0.2%, then Halley's steps, each of which cubes the error."""
    size = apply(Op.ABS, x)
    logarithm = apply(Op.LOG1P, -size) + apply(Op.LOG1P, size)
    middle = logarithm * 0.5 + 2 / (math.pi * 0.147)
    y = apply(Op.SQRT, middle * middle - logarithm / 0.147) - middle
    y = where(size < 0.1, size * (math.sqrt(math.pi) / 2), apply(Op.SQRT, y))
    for _ in range(3 if x.dtype is float64 else 2):
        error = where(size > 0.9, 1 - size - _erfc(y), apply(Op.ERF, y) - size)
        y = y - error / (_erf_slope(y) + y * error)
    return with_sign_of(x, where(size.eq(1), math.inf, y))


@recorded
def erfinv(input: Tensor) -> Tensor:
    x = _real(wide_range(input))
    wide = widened(x.dtype)

    def rule(g: Node, x: Node, y: Node) -> Node:
        return (g.cast(wide) / _erf_slope(y.cast(wide))).cast(x.dtype)

    return wrap_like(with_gradient("erfinv", x, _erfinv(x.cast(wide)).cast(x.dtype), rule), input)


@recorded
def sigmoid(input: Tensor) -> Tensor:
    x = _real(input)
    wide = widened(x.dtype)

    def rule(g: Node, x: Node, y: Node) -> Node:
        return (g.cast(wide) * (1 - y.cast(wide)) * y.cast(wide)).cast(x.dtype)

    value = 1 / (1 + apply(Op.EXP, -x.cast(wide)))
    return wrap_like(with_gradient("sigmoid", x, value.cast(x.dtype), rule), input)


@recorded
def logit(input: Tensor, eps: float | None = None) -> Tensor:
    if eps is not None:
        input = wrap_like(_real(input), input).clamp(eps, 1 - eps)

    def slope(x: Node) -> Node:
        return where((x < 0) | (x > 1), math.nan, 1 / (x * (1 - x)))

    return _formula("logit", input, lambda x: apply(Op.LOG, x / (1 - x)), slope)


@recorded
def relu(input: Tensor) -> Tensor:
    """Its gradient reads the result, so a fused producer need not keep the input."""
    x = _not_bool("relu", input)
    return wrap_like(
        with_gradient("relu", x, apply(Op.MAX, x, 0), lambda g, x, y: where(y <= 0, 0, g)), input
    )


def deg2rad(input: Tensor) -> Tensor:
    return input * (math.pi / 180)


def rad2deg(input: Tensor) -> Tensor:
    return input * (180 / math.pi)


def nan_to_num(
    input: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    if not (x := unwrap(input)).dtype.is_floating_point:
        return wrap_like(x, input)
    largest = finfo(x.dtype).max
    result = where(x.ne(x), nan or 0.0, x)
    result = where(x.eq(math.inf), largest if posinf is None else posinf, result)
    return wrap_like(where(x.eq(-math.inf), -largest if neginf is None else neginf, result), input)

"""The gamma function's logarithm and derivatives. They compute in float64."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from engine.base.dtypes import float64
from engine.base.errors import ShapeError
from engine.frontend.ops import creation
from engine.frontend.ops.operands import (
    floating,
    with_gradient,
    wrap,
)
from engine.frontend.recorded import recorded
from engine.graph.node import Node

if TYPE_CHECKING:
    from engine.frontend.tensor import Tensor


_SHIFT = 10  # from here on, the asymptotic series are good to the last digit
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # B2, B4, …


def in_float64(
    name: str, input: Tensor, value: Callable[[Tensor], Tensor], slope: Callable[[Tensor], Tensor]
) -> Tensor:
    """A function of one tensor, with its derivative, which may have one of its own."""
    x = input.double()

    def rule(gradient: Node, x: Node, y: Node) -> Node:
        return gradient * slope(wrap(x))._node

    result = with_gradient(name, x._node, value(x.detach())._node, rule)
    return wrap(result).to(floating(input._dtype))


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """The constant term is the first."""
    total = x.new_zeros(())
    for coefficient in reversed(coefficients):
        total = total * x + coefficient
    return total


def _is_pole(x: Tensor) -> Tensor:
    return (x <= 0) & (x == x.floor())


def _lgamma(x: Tensor) -> Tensor:
    z = x.where(x > 0, 1 - x)
    small, product = z.where(z < _SHIFT, 1), x.new_ones(())
    for step in range(_SHIFT):
        product = product * (small + step)
    far = z.where(z >= _SHIFT, z + _SHIFT)
    terms = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]
    value = (far - 0.5) * far.log() - far + math.log(2 * math.pi) / 2
    value = value + polynomial(1 / (far * far), terms) / far - product.log().where(z < _SHIFT, 0)
    value = value.masked_fill((z == 1) | (z == 2), 0)
    reflected = math.log(math.pi) - ((x - x.round()) * math.pi).sin().abs().log() - value
    return value.where(x > 0, reflected).masked_fill(x.isinf(), math.inf)


def _digamma(x: Tensor) -> Tensor:
    z = x.where(x > 0, 1 - x)
    far, terms = z + _SHIFT, [b / (2 * k) for k, b in enumerate(_BERNOULLI, 1)]
    value = far.log() - 0.5 / far - polynomial(1 / (far * far), [0, *terms])
    for step in range(_SHIFT):
        value = value - 1 / (z + step)
    reflected = (value - math.pi / ((x - x.round()) * math.pi).tan()).masked_fill(
        _is_pole(x), math.nan
    )
    return value.where(x > 0, reflected).where(x != 0, -1 / x)


def _hurwitz(s: int, q: Tensor) -> Tensor:
    """Hurwitz's zeta function, by Euler and Maclaurin's formula, for q above 0."""
    far = q + _SHIFT
    term = far ** (-s)
    total = term * (far / (s - 1) + 0.5)
    for step in range(_SHIFT):
        total = total + (q + step) ** (-s)
    term = term * s / far
    for k, bernoulli in enumerate(_BERNOULLI, 1):
        total = total + term * (bernoulli / math.factorial(2 * k))
        term = term * (s + 2 * k - 1) * (s + 2 * k) / (far * far)
    return total


def _polygamma(n: int, x: Tensor) -> Tensor:
    """Below 0 it reflects, by the nth derivative of the cotangent, a polynomial in it."""
    value = _hurwitz(n + 1, x.where(x > 0, 1 - x)) * float(math.factorial(n))
    coefficients = [0.0, 1.0]
    for _ in range(n):
        slopes = [k * c for k, c in enumerate(coefficients)][1:]
        coefficients = [-a - b for a, b in zip([*slopes, 0, 0], [0, 0, *slopes], strict=True)]
    turn = polynomial(1 / ((x - x.round()) * math.pi).tan(), coefficients) * math.pi ** (n + 1)
    sign = (-1) ** (n + 1)
    return (value * sign).where(x > 0, -value - turn).masked_fill(_is_pole(x), sign * math.inf)


@recorded
def lgamma(input: Tensor) -> Tensor:
    return in_float64("lgamma", input, _lgamma, digamma)


@recorded
def digamma(input: Tensor) -> Tensor:
    return in_float64("digamma", input, _digamma, functools.partial(polygamma, 1))


@recorded
def polygamma(n: int, input: Tensor) -> Tensor:
    if n < 0:
        raise ShapeError(f"n is {n}; use 0 or more")
    value = functools.partial(_polygamma, n) if n else _digamma
    return in_float64("polygamma", input, value, functools.partial(polygamma, n + 1))


def mvlgamma(input: Tensor, p: int) -> Tensor:
    if p < 1:
        raise ShapeError(f"p is {p}; use 1 or more")
    halves = creation.arange(p, dtype=float64, device=input._device) / 2
    total = lgamma(input.double().unsqueeze(-1) - halves).sum(-1)
    return (total + p * (p - 1) / 4 * math.log(math.pi)).to(floating(input._dtype))

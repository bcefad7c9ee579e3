"""Elementwise functions that are short formulas over the basic ones."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from engine.base.dtypes import SIGNED, DType, bool_, float64, widened
from engine.base.errors import ShapeError
from engine.base.opcodes import Op
from engine.frontend.ops import arithmetic, creation
from engine.frontend.ops.operands import (
    Operand,
    aligned,
    floating,
    require_floating,
    result_type,
    with_gradient,
    wrap,
)
from engine.frontend.recorded import recorded
from engine.graph.node import apply, where

if TYPE_CHECKING:
    from engine.frontend.tensor import Tensor


_EUCLID_STEPS = {1: 13, 2: 24, 4: 47, 8: 93}  # the most that integers of so many bytes can need


class MantissaAndExponent(NamedTuple):
    mantissa: Tensor
    exponent: Tensor


def promoted(dtype: DType, *operands: Operand) -> list[Tensor]:
    return list(map(wrap, aligned(operands, dtype)))


def real(input: Tensor) -> Tensor:
    """No tensor is complex, so each is its own real part and its own conjugate."""
    return input


def isreal(input: Tensor) -> Tensor:
    return creation.ones_like(input, dtype=bool_)


def angle(input: Tensor) -> Tensor:
    x = input.to(floating(input._dtype))
    return x.where(x.isnan(), (x < 0).to(x._dtype) * math.pi)


def rsub(input: Tensor, other: Operand, *, alpha: float = 1) -> Tensor:
    return arithmetic.sub(other, input, alpha=alpha)


def float_power(input: Operand, exponent: Operand) -> Tensor:
    base, power = promoted(float64, input, exponent)
    return base**power


def heaviside(input: Tensor, values: Tensor) -> Tensor:
    return values.where(input == 0, (input > 0).to(input._dtype))


@recorded
def logaddexp2(input: Tensor, other: Tensor) -> Tensor:
    x, y = promoted(widened(dtype := floating(result_type(input, other))), input, other)
    return ((x * math.log(2)).logaddexp(y * math.log(2)) / math.log(2)).to(dtype)


@recorded
def sinc(input: Tensor) -> Tensor:
    x = input.to(widened(dtype := floating(input._dtype))) * math.pi
    safe = x.where(x != 0, 1)
    return (safe.sin() / safe).where(x != 0, 1 - x * x / 6).to(dtype)


def ldexp(input: Tensor, other: Tensor) -> Tensor:
    x, power = promoted(widened(dtype := floating(result_type(input, other))), input, other)
    half = (power.detach() / 2).trunc().nan_to_num(0, 0, 0)  # so that no factor overflows alone
    return (x * half.exp2() * (power - half).exp2()).to(dtype)


@recorded
def frexp(input: Tensor) -> MantissaAndExponent:
    require_floating("frexp", input._dtype)
    x = input.double()
    size = x.detach().abs()
    is_plain = size.isfinite() & (size != 0)
    guess = (size.log2().floor() + 1).where(is_plain, 0)
    scaled = ldexp(size, -guess).where(is_plain, 0.5)  # the logarithm may have rounded across
    exponent = guess + (scaled >= 1).double() - (scaled < 0.5).double()
    return MantissaAndExponent(ldexp(x, -exponent).to(input._dtype), exponent.int())


@recorded
def nextafter(input: Tensor, other: Tensor) -> Tensor:
    require_floating("nextafter", dtype := result_type(input, other))
    start, goal = promoted(dtype, input, other)
    x, y = start.detach(), goal.detach()
    bits = x.where(x != 0, x.copysign(y)).view(SIGNED[dtype.itemsize])
    moved = (bits + 1).where((x == 0) | ((x < y) == (x > 0)), bits - 1).view(dtype)
    value = y.where(x == y, moved).masked_fill(x.isnan() | y.isnan(), math.nan)
    stays = (x == y)._node
    return wrap(
        with_gradient("nextafter", start._node, value._node, lambda g, *_: where(stays, 0, g))
    )


def gcd(input: Tensor, other: Tensor) -> Tensor:
    if not (dtype := result_type(input, other)).is_integer:
        raise ShapeError(f"gcd and lcm take integers, not {dtype}")
    a, b = (x.abs()._node for x in promoted(dtype, input, other))
    for _ in range(_EUCLID_STEPS[dtype.itemsize]):
        is_done = b.eq(0)
        a, b = where(is_done, a, b).copy(), apply(Op.REM, a, where(is_done, 1, b)).copy()
    return wrap(a)


def lcm(input: Tensor, other: Tensor) -> Tensor:
    divisor = gcd(input, other)
    return (input // divisor.where(divisor != 0, 1) * other).abs()

"""The two binary formats, and the small steps that the functions share."""

from __future__ import annotations

from dataclasses import dataclass

from engine.base.dtypes import DType, float32, float64, int32, int64, uint32, uint64
from engine.ir.functions import coefficients
from engine.ir.program import Operand, Value


@dataclass(frozen=True)
class Format:
    unsigned: DType
    signed: DType
    fraction_bits: int
    bias: int
    tables: dict[str, tuple[float, ...]]

    @property
    def rounder(self) -> float:
        """Adding this rounds a small number to an integer, which the sum's low bits then hold."""
        return 1.5 * 2.0**self.fraction_bits

    @property
    def least_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def sign_mask(self) -> int:
        return 1 << self.unsigned.bits - 1

    @property
    def fraction_mask(self) -> int:
        return (1 << self.fraction_bits) - 1

    @property
    def exponent_mask(self) -> int:
        return self.sign_mask - 1 - self.fraction_mask


_FORMATS = {
    float32: Format(uint32, int32, 23, 127, coefficients.FLOAT32),
    float64: Format(uint64, int64, 52, 1023, coefficients.FLOAT64),
}


def format_of(x: Value) -> Format:
    return _FORMATS[x.dtype]


def bits_of(x: Value) -> Value:
    return x.bitcast(format_of(x).unsigned)


def number(value: float, like: Value) -> Value:
    return like.builder.const(value, like.dtype, like.lanes)


def polynomial(name: str, x: Value) -> Value:
    """A fitted polynomial, by Horner's rule."""
    *lower, highest = format_of(x).tables[name]
    total = number(highest, x)
    for coefficient in reversed(lower):
        total = x.builder.fma(total, x, coefficient)
    return total


def at_most(x: Value, bound: Operand) -> Value:
    """Keeps a NaN in `x`, and is one instruction on x86, where `minimum` is three."""
    return x.builder.where(x > bound, bound, x)


def at_least(x: Value, bound: Operand) -> Value:
    return x.builder.where(x < bound, bound, x)


def times_sign(value: Value, source: Value) -> Value:
    """`value`, negated where the sign bit of `source` is set."""
    return (bits_of(value) ^ (bits_of(source) & format_of(value).sign_mask)).bitcast(value.dtype)


def without_subnormals(x: Value) -> tuple[Value, Value]:
    """Where `x` is subnormal, and `x` with those lanes multiplied by 2 ** fraction_bits."""
    form = format_of(x)
    tiny = x < form.least_normal
    return tiny, x.builder.where(tiny, x * 2.0**form.fraction_bits, x)

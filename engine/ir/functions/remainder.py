"""The exact remainder of a floating-point division, as C's fmod."""

from engine.base.opcodes import Op
from engine.ir.functions.floats import (
    at_least,
    bits_of,
    format_of,
    number,
    times_sign,
    without_subnormals,
)
from engine.ir.program import Value

_SPARE_BITS = 5  # of a quotient, so that a division that is a few units off still finds it


def _short_remainder(a: Value, b: Value) -> Value:
    """For positive numbers whose quotient is short enough to be a float."""
    k = a.builder
    rest = k.fma(-k.apply(Op.ROUND, a / b), b, a)
    return k.where(rest < 0.0, rest + b, rest)


def fmod(x: Value, y: Value) -> Value:
    """A long quotient is taken off in steps, each by a multiple of y with a power of two."""
    k, form = x.builder, format_of(x)
    a, b = abs(x), abs(y)
    step = form.fraction_bits - _SPARE_BITS
    rest = k.variable(a)
    with k.when(k.fold(Op.OR, a > b * 2.0**step)):
        fraction = bits_of(without_subnormals(b)[1]) & form.fraction_mask
        ratio = (fraction | bits_of(number(2.0**-step, x))).bitcast(x.dtype)
        with k.loop(0, (2 * form.bias + form.fraction_bits) // step + 1):
            magnitude = (bits_of(rest.get()) & form.exponent_mask).bitcast(x.dtype)
            rest.set(_short_remainder(rest.get(), at_least(magnitude * ratio, b)))
    return k.where(a < b, x, times_sign(_short_remainder(rest.get(), b), x))

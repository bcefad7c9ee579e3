"""exp and the functions made from it. Each splits its argument as 2 ** n times a number near 1."""

import math

from engine.ir.functions.floats import at_least, at_most, bits_of, format_of, polynomial, times_sign
from engine.ir.program import Value

_LOG2_E = 1 / math.log(2)
ERF_IS_ONE = {4: 4.0, 8: 6.0}  # by the dtype's size; the fit ends here
_TANH_IS_ONE = 20.0
_EXPM1_IS_MINUS_ONE = -40.0


def _reduce(x: Value, bias: int) -> tuple[Value, Value]:
    """For x = n ln 2 + r with |r| <= ln 2 / 2: a float whose low bits hold n + bias, and r."""
    k, form = x.builder, format_of(x)
    high, low = form.tables["ln2"]
    holder = k.fma(x, _LOG2_E, form.rounder + bias)
    n = holder - (form.rounder + bias)
    return holder, k.fma(n, -low, k.fma(n, -high, x))


def _power_of_two(holder: Value) -> Value:
    """The float whose exponent field is the low bits of `holder`."""
    return (bits_of(holder) << format_of(holder).fraction_bits).bitcast(holder.dtype)


def _scale(value: Value, holder: Value) -> Value:
    """value × 2 ** n, given n + 2 × bias. Two steps let it overflow and underflow gradually."""
    form = format_of(value)
    first = (bits_of(holder) << form.fraction_bits - 1) & form.exponent_mask
    second = (bits_of(holder) << form.fraction_bits) - first
    return value * first.bitcast(value.dtype) * second.bitcast(value.dtype)


def exp(x: Value, correction: Value | None = None) -> Value:
    """`correction` holds digits of the argument that `x` is too short for."""
    k, bias = x.builder, format_of(x).bias
    holder, r = _reduce(at_least(at_most(x, 1.25 * bias), -1.25 * bias), 2 * bias)
    if correction is not None:
        r = r + k.where(abs(x) < 1.25 * bias, correction, 0.0)
    return _scale(k.fma(polynomial("exp", r), r, 1.0), holder)


def exp2(x: Value) -> Value:
    form = format_of(x)
    x = at_least(at_most(x, 1.75 * form.bias), -1.75 * form.bias)
    holder = x + (form.rounder + 2 * form.bias)
    r = x - (holder - (form.rounder + 2 * form.bias))
    return _scale(x.builder.fma(polynomial("exp2", r), r, 1.0), holder)


def _half_expm1(x: Value) -> Value:
    """Halved, as 2 ** n overflows a little before exp(x) does."""
    k = x.builder
    holder, r = _reduce(x, format_of(x).bias - 1)
    scale = _power_of_two(holder)
    return k.fma(scale, k.fma(polynomial("expm1", r), r * r, r), scale - 0.5)


def expm1(x: Value) -> Value:
    form = format_of(x)
    overflow = (form.bias + 1.25) * math.log(2)
    half = _half_expm1(at_least(at_most(x, overflow), _EXPM1_IS_MINUS_ONE))
    return x.builder.where(abs(x) < 2 * form.least_normal, x, half + half)


def tanh(x: Value) -> Value:
    size = at_most(abs(x), _TANH_IS_ONE)
    half = _half_expm1(size + size)
    return times_sign(half / (half + 1.0), x)


def erf(x: Value) -> Value:
    """1 - 2 ** (|x| P(|x|)). One formula serves the whole range, as the 1 is taken off exactly."""
    k, form = x.builder, format_of(x)
    size = at_most(abs(x), ERF_IS_ONE[x.dtype.itemsize])
    slope = polynomial("erf", size)
    holder = k.fma(size, slope, form.rounder + form.bias)
    r = k.fma(size, slope, (form.rounder + form.bias) - holder)
    scale = _power_of_two(holder)
    return times_sign(k.fma(-scale, polynomial("exp2m1", r) * r, 1.0 - scale), x)

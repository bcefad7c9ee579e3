"""sin, cos and atan."""

import math

from engine.base.opcodes import Op
from engine.ir.functions.coefficients import TWO_OVER_PI, TWO_OVER_PI_BITS
from engine.ir.functions.floats import bits_of, format_of, polynomial, times_sign
from engine.ir.program import Value

_HUGE = {4: 2.0**17, 8: 2.0**40}  # by the dtype's size: three floats of π/2 suffice below this
_WINDOW = 3  # words of 2/π that a huge argument is multiplied by


def _high_product(a: Value, b: Value) -> Value:
    """The upper word of the product of two unsigned words."""
    half = a.dtype.bits // 2
    mask = (1 << half) - 1
    a_low, a_high, b_low, b_high = a & mask, a >> half, b & mask, b >> half
    first = a_high * b_low + (a_low * b_low >> half)
    second = a_low * b_high + (first & mask)
    return a_high * b_high + (first >> half) + (second >> half)


def _bits_of_two_over_pi(start: Value, last_start: int) -> list[Value]:
    """A window of 2/π from bit `start`, counted from one word before the binary point."""
    k, width = start.builder, start.dtype.bits
    choices = last_start // width + 1
    words = [
        k.const(TWO_OVER_PI >> TWO_OVER_PI_BITS - width * n & (1 << width) - 1, start.dtype)
        for n in range(choices + _WINDOW)
    ]
    for level in reversed(range((choices - 1).bit_length())):  # a barrel shifter needs no memory
        step = 1 << level
        moved = (start & step * width).ne(0)
        words = [
            k.where(moved, words[n + step], word) if n + step < len(words) else word
            for n, word in enumerate(words[: step + _WINDOW])
        ]
    return [words[n] << start | words[n + 1] >> 1 >> ~start for n in range(_WINDOW)]


def _reduce_huge(x: Value) -> tuple[Value, Value]:
    """Payne and Hanek's reduction: x × 2/π modulo 4, in fixed point with two integer bits."""
    k, form, width = x.builder, format_of(x), x.dtype.bits
    mantissa = bits_of(x) & form.fraction_mask | form.fraction_mask + 1
    shift = width - 2 - form.fraction_bits
    start = (bits_of(x) >> form.fraction_bits) - (form.bias - shift)
    first, second, third = _bits_of_two_over_pi(start, form.bias + shift)
    partial = mantissa * second
    lower = partial + _high_product(mantissa, third)
    upper = mantissa * first + _high_product(mantissa, second) + (lower < partial).cast(start.dtype)
    upper = upper + (lower >> width - 1)  # as `lower` is read as signed
    quadrant = upper + (1 << width - 3) >> width - 2
    fraction = (upper << 2).bitcast(form.signed) >> 2
    high = fraction.cast(x.dtype)
    rest = (fraction - high.cast(form.signed)).cast(x.dtype)
    low = k.fma(lower.bitcast(form.signed).cast(x.dtype), 2.0**-width, rest)
    unit, unit_low, _ = (part * 2.0 ** (2 - width) for part in form.tables["half_pi"])
    return quadrant, k.fma(high, unit, k.fma(low, unit, high * unit_low))


def _reduce(x: Value) -> tuple[Value, Value]:
    """For x = n π/2 + r, not negative: an integer with the low bits of n, and r."""
    k, form = x.builder, format_of(x)
    holder = k.fma(x, 2 / math.pi, form.rounder)
    n, r = holder - form.rounder, x
    for part in form.tables["half_pi"]:
        r = k.fma(n, -part, r)
    reduced = k.variable(bits_of(holder)), k.variable(r)
    huge = (x > _HUGE[x.dtype.itemsize]) & (x < math.inf)
    with k.when(k.fold(Op.OR, huge)):
        for variable, value in zip(reduced, _reduce_huge(x), strict=True):
            variable.set(k.where(huge, value, variable.get()))
    return reduced[0].get(), reduced[1].get()


def _sine(quadrant: Value, r: Value) -> Value:
    k, square = r.builder, r * r
    sine = k.fma(polynomial("sin", square), square * r, r)
    cosine = k.fma(polynomial("cos", square), square, 1.0)
    value = k.where((quadrant & 1).eq(0), sine, cosine)
    return times_sign(value, (quadrant << r.dtype.bits - 2).bitcast(r.dtype))


def sin(x: Value) -> Value:
    return times_sign(_sine(*_reduce(abs(x))), x)


def cos(x: Value) -> Value:
    quadrant, r = _reduce(abs(x))
    return _sine(quadrant + 1, r)


def atan(x: Value) -> Value:
    k, size = x.builder, abs(x)
    steep = size > 1.0
    slope = k.where(steep, 1.0 / size, size)
    square = slope * slope
    angle = k.fma(polynomial("atan", square), square * slope, slope)
    return times_sign(k.where(steep, math.pi / 2 - angle, angle), x)

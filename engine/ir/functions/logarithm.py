"""Logarithms, and powers through a logarithm of twice the usual precision."""

import math

from engine.base.dtypes import int32, represent
from engine.base.opcodes import Op
from engine.ir.functions.exponential import exp
from engine.ir.functions.floats import (
    format_of,
    number,
    polynomial,
    times_sign,
    without_subnormals,
)
from engine.ir.program import Value


def _split(x: Value) -> tuple[Value, Value]:
    """n and m for a positive x = 2 ** n × m, with m between √½ and √2."""
    k, form = x.builder, format_of(x)
    tiny, normal = without_subnormals(x)
    bits = normal.bitcast(form.unsigned)
    above = bits - number(math.sqrt(0.5), x).bitcast(form.unsigned)
    n = (above.bitcast(form.signed) >> form.fraction_bits).cast(int32).cast(x.dtype)
    m = bits - (above & (form.sign_mask | form.exponent_mask))
    return k.where(tiny, n - form.fraction_bits, n), m.bitcast(x.dtype)


def _log_near_one(m: Value) -> Value:
    f = m - 1.0
    return m.builder.fma(polynomial("log", f), f * f, f)


def _with_special_values(x: Value, logarithm: Value) -> Value:
    k = x.builder
    not_positive = k.where(x.eq(0.0), number(-math.inf, x), math.nan)
    return k.where(x > 0.0, k.where(x < math.inf, logarithm, x), not_positive)


def log(x: Value) -> Value:
    n, m = _split(x)
    return _with_special_values(x, x.builder.fma(n, math.log(2), _log_near_one(m)))


def log2(x: Value) -> Value:
    n, m = _split(x)
    return _with_special_values(x, x.builder.fma(_log_near_one(m), 1 / math.log(2), n))


def log1p(x: Value) -> Value:
    k, rounded = x.builder, x + 1.0
    n, m = _split(rounded)
    lost = (x - (rounded - 1.0)) / rounded
    logarithm = k.fma(n, math.log(2), _log_near_one(m) + lost)
    return k.where(x.eq(0.0), x, _with_special_values(rounded, logarithm))


def _exact_sum(larger: Value, smaller: Value) -> tuple[Value, Value]:
    """The rounded sum and its rounding error."""
    total = larger + smaller
    return total, smaller - (total - larger)


def _exact_product(a: Value, b: Value) -> tuple[Value, Value]:
    product = a * b
    return product, a.builder.fma(a, b, -product)


def _long_log(x: Value) -> tuple[Value, Value]:
    """log x as a sum of two floats: n ln 2 + 2s + ⅔s³ + s⁵P(s²), with s = (m - 1) / (m + 1)."""
    k = x.builder
    n, m = _split(x)
    divisor, divisor_error = _exact_sum(number(1.0, x), m)
    inverse, f = 1.0 / divisor, m - 1.0
    s = f * inverse
    s_error = k.fma(-s, divisor_error, k.fma(-s, divisor, f)) * inverse
    square, square_error = _exact_product(s, s)
    cube, cube_error = _exact_product(square, s)
    two_thirds = float(represent(2 / 3, x.dtype))
    term, low = _exact_product(cube, number(two_thirds, x))
    low = k.fma(k.fma(square_error, s, cube_error), two_thirds, low)
    low = k.fma(s_error, k.fma(square, 2.0, 2.0), low)
    low = k.fma(cube, polynomial("long_log", square), low)
    ln2_high, ln2_low = format_of(x).tables["ln2"]
    high, first_error = _exact_sum(n * ln2_high, s + s)
    high, second_error = _exact_sum(high, term)
    return _exact_sum(high, k.fma(n, ln2_low, low + (first_error + second_error)))


def power(x: Value, y: Value) -> Value:
    k, size = x.builder, abs(x)
    high, low = _long_log(size)
    product, error = _exact_product(y, _with_special_values(size, high))
    result = exp(product, k.fma(y, low, error))
    result = k.where(size.eq(1.0) & abs(y).eq(math.inf), 1.0, result)
    fractional, half = k.apply(Op.TRUNC, y).ne(y), y * 0.5
    signed = k.where(k.apply(Op.TRUNC, half).ne(half), times_sign(result, x), result)
    unsigned = k.where((x < 0.0) & (x > -math.inf), math.nan, result)
    return k.where(x.eq(1.0) | y.eq(0.0), 1.0, k.where(fractional, unsigned, signed))

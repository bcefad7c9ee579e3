"""Between float32 and the bytes of an 8-bit float: by the target's instructions, or bit by bit."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from engine.base.dtypes import DType, float8_e4m3fn, float32, int32, uint8
from engine.base.opcodes import Op
from engine.ir.program import Value

_NAN, _SIGN = 0x7F, 0x80
_FRACTION, _BIAS, _INFINITY = 23, 127, 0x7F800000  # of float32


class Conversions(NamedTuple):
    """A target's own, with the results of `encode` and `decode`."""

    encode: Callable[[Value, DType], Value]
    decode: Callable[[Value, DType], Value]

    def __repr__(self) -> str:
        return "converts"


def _format(dtype: DType) -> tuple[int, int, int]:
    """The bits of its fraction, its exponent's bias, and what too large a number becomes."""
    return (3, 7, 0x7E) if dtype is float8_e4m3fn else (2, 15, 0x7C)  # 448, and infinity


def decode(byte: Value, dtype: DType) -> Value:
    """The float32 that each uint8 stands for."""
    k, (fraction, bias, top) = byte.builder, _format(dtype)
    if k.target.float8:
        return k.target.float8.decode(byte, dtype)
    bits = byte.cast(int32)
    size = bits & _NAN
    normal = (size << _FRACTION - fraction) + (_BIAS - bias << _FRACTION)
    small = (size.cast(float32) * 2.0 ** (1 - bias - fraction)).bitcast(int32)
    value = k.where(size < 1 << fraction, small, normal)
    value = k.where(size > top, _INFINITY | 1 << _FRACTION - 1, value)
    if dtype is not float8_e4m3fn:
        value = k.where(size.eq(top), _INFINITY, value)
    return (value | (bits & _SIGN) << 24).bitcast(float32)


def encode(x: Value, dtype: DType) -> Value:
    """To the nearest, and of two to the even one."""
    k, (fraction, bias, top) = x.builder, _format(dtype)
    if k.target.float8:
        return k.target.float8.encode(x, dtype)
    bits, dropped = x.bitcast(int32), _FRACTION - fraction
    size = k.minimum(bits & 0x7FFFFFFF, _INFINITY)
    rounded = size + (size >> dropped & 1) + ((1 << dropped - 1) - 1) >> dropped
    normal = k.minimum(rounded - (_BIAS - bias << fraction), top)
    small = k.apply(Op.ROUND, size.bitcast(float32) * 2.0 ** (bias + fraction - 1)).cast(int32)
    code = k.where(size < _BIAS + 1 - bias << _FRACTION, small, normal)
    return (k.where(x.ne(x), _NAN, code) | bits >> 24 & _SIGN).cast(uint8)

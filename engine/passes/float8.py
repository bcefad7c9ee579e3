"""8-bit floats as bytes, so that no kernel knows of them: they are widened for any arithmetic."""

from __future__ import annotations

from collections.abc import Sequence

from engine.base.dtypes import DType, bfloat16, encode, float8_e4m3fn, float32, int32, uint8
from engine.base.opcodes import ELEMENTWISE, MOVEMENT, Op
from engine.graph.node import Node, apply, const, where

_ON_BYTES = MOVEMENT | {Op.GATHER, Op.SCATTER, Op.WHERE, Op.DENSE, Op.BITCAST, Op.COLLECTIVE}
_NAN, _SIGN = 0x7F, 0x80
_FRACTION, _BIAS, _INFINITY = 23, 127, 0x7F800000  # of float32


def carrier(dtype: DType) -> DType:
    """What the passes and the kernels see in its place."""
    return uint8 if dtype.is_float8 else dtype


def on_bytes(like: Node, dtypes: Sequence[DType]) -> Node:
    """The node in carriers alone. Its sources are so already, and stand for values of `dtypes`."""
    op, arg, shape, dtype = like.op, like.arg, like.shape, like.dtype

    def made(sources: Sequence[Node], dtype: DType) -> Node:
        return Node(op, tuple(sources), arg, shape, dtype, like.device)

    if op is Op.CONST:
        return const(int(encode(arg, dtype)), shape, uint8, like.device)
    if op is Op.BITCAST and like.sources[0].dtype is carrier(dtype):
        return like.sources[0]
    if op in _ON_BYTES or (op is Op.RESULT and like.sources[0].op is Op.COLLECTIVE):
        return made(like.sources, carrier(dtype))
    wide = float32 if op in ELEMENTWISE else bfloat16  # which holds each of them exactly
    pairs = zip(like.sources, dtypes, strict=True)
    sources = [_widened(x, kind).cast(wide) if kind.is_float8 else x for x, kind in pairs]
    if op is Op.CAST:
        result = sources[0].cast(float32 if dtype.is_float8 else dtype)
    else:
        result = made(sources, wide if dtype.is_float8 else dtype)
    return _narrowed(result.cast(float32), dtype) if dtype.is_float8 else result


def _format(dtype: DType) -> tuple[int, int, int]:
    """The bits of its fraction, its exponent's bias, and what too large a number becomes."""
    return (3, 7, 0x7E) if dtype is float8_e4m3fn else (2, 15, 0x7C)  # 448, and infinity


def _widened(byte: Node, dtype: DType) -> Node:
    fraction, bias, top = _format(dtype)
    bits = byte.cast(int32)
    size = bits & _NAN
    normal = (size << _FRACTION - fraction) + (_BIAS - bias << _FRACTION)
    small = (size.cast(float32) * 2.0 ** (1 - bias - fraction)).bitcast(int32)
    value = where(
        size > top, _INFINITY | 1 << _FRACTION - 1, where(size < 1 << fraction, small, normal)
    )
    if dtype is not float8_e4m3fn:
        value = where(size.eq(top), _INFINITY, value)
    return (value | (bits & _SIGN) << 24).bitcast(float32)


def _narrowed(x: Node, dtype: DType) -> Node:
    """To the nearest, and of two to the even one."""
    fraction, bias, top = _format(dtype)
    bits, dropped = x.bitcast(int32), _FRACTION - fraction
    size = apply(Op.MIN, bits & 0x7FFFFFFF, _INFINITY)
    rounded = size + (size >> dropped & 1) + ((1 << dropped - 1) - 1) >> dropped
    normal = apply(Op.MIN, rounded - (_BIAS - bias << fraction), top)
    small = apply(Op.ROUND, size.bitcast(float32) * 2.0 ** (bias + fraction - 1)).cast(int32)
    code = where(size < _BIAS + 1 - bias << _FRACTION, small, normal)
    return (where(x.ne(x), _NAN, code) | bits >> 24 & _SIGN).cast(uint8)

"""What Vulkan lacks, or leaves inexact, from the instructions that it does get right."""

from __future__ import annotations

import math
from collections.abc import Callable

from engine.base.dtypes import DType, bfloat16, float16, float32, float64, uint16, uint32
from engine.base.opcodes import Op
from engine.ir.functions.floats import bits_of, format_of, number
from engine.ir.program import Instruction, Value
from engine.ir.target import Target

_NATIVE = "native"  # the detail of an instruction that is printed as it is
_REBIAS = 127 - 15 << 23  # from float16's exponent to float32's


def _native(op: Op, *args: Value) -> Value:
    return args[0].builder.emit(op, args, args[0].dtype, args[0].lanes, _NATIVE)


def _corrected(first: Value, residual: Value, slope: Value) -> Value:
    """One of Newton's steps, which zeros and infinities do without."""
    k = first.builder
    better = k.fma(residual, slope, first)
    return k.where(abs(better) > 0.0, better, first)


def _divide(a: Value, b: Value) -> Value:
    """Vulkan's may be off by 2.5 units, so that 6 / 3 floors to 1, and fails for a huge divisor."""
    k, large = a.builder, 2.0 ** (format_of(b).bias // 2)
    scale = k.where(abs(b) < 1 / large, large, number(1, b))
    scale = k.where(abs(b) > large, 1 / large, scale)
    a, b = a * scale, b * scale
    inverse = _native(Op.DIV, number(1, b), b)
    quotient = a * inverse
    return _corrected(quotient, k.fma(-quotient, b, a), inverse)


def _square_root(x: Value) -> Value:
    root = _native(Op.SQRT, x)
    return _corrected(root, x.builder.fma(-root, root, x), _native(Op.DIV, number(0.5, x), root))


def _fused_in_float64(a: Value, b: Value, c: Value) -> Value:
    """The product is exact. Rounding the sum twice changes one result in some 2 ** 29."""
    return (a.cast(float64) * b.cast(float64) + c.cast(float64)).cast(float32)


def _fused_in_halves(a: Value, b: Value, c: Value) -> Value:
    """Dekker's product and Knuth's sum, whose rounding errors are then added."""

    def halves(x: Value) -> tuple[Value, Value]:
        low_bits = format_of(x).fraction_bits // 2 + 1
        high = (bits_of(x) + (1 << low_bits - 1) & -(1 << low_bits)).bitcast(x.dtype)
        return high, x - high

    k = a.builder
    scale = k.where(
        abs(a * b) > 2.0 ** (format_of(a).bias - 8), 0.25, number(1, a)
    )  # or it overflows
    a, b, c = a * scale, b * scale, c * (scale * scale)
    (a_high, a_low), (b_high, b_low), product = halves(a), halves(b), a * b
    error = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    total = product + c
    error += (product - (total - (total - product))) + (c - (total - product))
    total = k.where((abs(error) > 0.0) & (abs(error) < math.inf), total + error, total)
    return total * k.where(scale.eq(1.0), scale, 16.0)


def _from_bfloat16(x: Value) -> Value:
    return (x.bitcast(uint16).cast(uint32) << 16).bitcast(float32)


def _to_bfloat16(x: Value) -> Value:
    bits = x.bitcast(uint32)
    rounded = x.builder.where(x.ne(x), 0x7FC00000, bits + 0x7FFF + (bits >> 16 & 1))
    return rounded.bitcast(bfloat16)[1::2]


def _from_float16(x: Value) -> Value:
    k, bits = x.builder, x.bitcast(uint16).cast(uint32)
    size = bits & 0x7FFF
    normal = (size << 13) + k.where(size < 0x7C00, k.const(_REBIAS, uint32), 2 * _REBIAS)
    tiny = (size.cast(float32) * 2.0**-24).bitcast(uint32)
    return (k.where(size < 0x400, tiny, normal) | (bits & 0x8000) << 16).bitcast(float32)


def _to_float16(x: Value) -> Value:
    k, bits = x.builder, abs(x).bitcast(uint32)
    tiny = (abs(x) + 0.5).bitcast(uint32)  # whose last place is that of a subnormal float16
    normal = bits + (0xFFF - _REBIAS) + (bits >> 13 & 1) >> 13
    size = k.where(abs(x) < 2.0**-14, tiny & 0x7FF, k.minimum(normal, 0x7C00))
    size = k.where(x.ne(x), 0x7E00, size)
    return (size | x.bitcast(uint32) >> 16 & 0x8000).bitcast(float16)[::2]


_CORRECTED: dict[str, Callable[..., Value]] = {Op.DIV: _divide, Op.SQRT: _square_root}
_CASTS: dict[tuple[DType, DType], Callable[[Value], Value]] = {
    (bfloat16, float32): _from_bfloat16,
    (float32, bfloat16): _to_bfloat16,
    (float16, float32): _from_float16,
    (float32, float16): _to_float16,
}


def replacement(instruction: Instruction, target: Target) -> Callable[..., Value] | None:
    """The function of its arguments that stands in for an arithmetic instruction, if one must."""
    op, old, new = instruction.op, instruction.args[0].dtype, instruction.results[0].dtype
    if op is Op.CAST:
        return None if float16 in (old, new) and target.has("fp16") else _CASTS.get((old, new))
    if not new.is_floating_point or instruction.detail is _NATIVE:
        return None
    if op is Op.FMA:
        can_widen = new is float32 and target.has("fp64")
        fused = _fused_in_float64 if can_widen else _fused_in_halves
        return fused if target.has("unfused") else None
    return _CORRECTED.get(op)

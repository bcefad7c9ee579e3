"""Comparisons, logic and tests of single elements, all with results of bool."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from engine.base.dtypes import bool_, float64, uint8, widened
from engine.base.errors import ShapeError
from engine.base.opcodes import Op
from engine.frontend.cell import Cell
from engine.frontend.ops import pointwise
from engine.frontend.ops.operands import Operand, aligned, result_type, unwrap, wrap_like
from engine.graph.node import apply, same_device

if TYPE_CHECKING:
    from engine.frontend.tensor import Tensor


def _compare(op: Op, left: Operand, right: Operand) -> Tensor:
    dtype = result_type(left, right)
    return wrap_like(
        apply(op, *aligned((left, right), uint8 if dtype is bool_ else dtype)), left, right
    )


def eq(input: Tensor, other: Operand) -> Tensor:
    return _compare(Op.EQ, input, other)


def ne(input: Tensor, other: Operand) -> Tensor:
    return _compare(Op.NE, input, other)


def lt(input: Tensor, other: Operand) -> Tensor:
    return _compare(Op.LT, input, other)


def le(input: Tensor, other: Operand) -> Tensor:
    return _compare(Op.LE, input, other)


def gt(input: Tensor, other: Operand) -> Tensor:
    return _compare(Op.LT, other, input)


def ge(input: Tensor, other: Operand) -> Tensor:
    return _compare(Op.LE, other, input)


def logical_and(input: Tensor, other: Tensor) -> Tensor:
    return wrap_like(apply(Op.AND, *aligned((input, other), bool_)), input, other)


def logical_or(input: Tensor, other: Tensor) -> Tensor:
    return wrap_like(apply(Op.OR, *aligned((input, other), bool_)), input, other)


def logical_xor(input: Tensor, other: Tensor) -> Tensor:
    return wrap_like(apply(Op.XOR, *aligned((input, other), bool_)), input, other)


def logical_not(input: Tensor) -> Tensor:
    return wrap_like(~unwrap(input).cast(bool_), input)


def isnan(input: Tensor) -> Tensor:
    return ne(input, input)


def isposinf(input: Tensor) -> Tensor:
    return eq(input, math.inf)


def isneginf(input: Tensor) -> Tensor:
    return eq(input, -math.inf)


def isinf(input: Tensor) -> Tensor:
    return isposinf(pointwise.abs(input))


def isfinite(input: Tensor) -> Tensor:
    return lt(pointwise.abs(input), math.inf)


def signbit(input: Tensor) -> Tensor:
    x = unwrap(input)
    return wrap_like(pointwise.sign_bit(x), input) if x.dtype.is_signed else lt(input, 0)


def isclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    dtype = unwrap(input).dtype
    if dtype is not unwrap(other).dtype:
        raise ShapeError(f"expected tensors of one dtype, but got {dtype} and {other._dtype}")
    if rtol < 0 or atol < 0:
        raise ShapeError(f"rtol and atol cannot be negative, but got {rtol} and {atol}")
    a, b = aligned((input, other), widened(dtype) if dtype.is_floating_point else float64)
    gap = apply(Op.ABS, a - b)
    close = a.eq(b) | ((gap < math.inf) & (gap <= apply(Op.ABS, b) * rtol + atol))
    return wrap_like(close | (a.ne(a) & b.ne(b)) if equal_nan else close, input, other)


def allclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    return bool(isclose(input, other, rtol, atol, equal_nan).all())


def equal(input: Tensor, other: Tensor) -> bool:
    same_device(unwrap(input), unwrap(other))
    return input._shape == other._shape and bool(eq(input, other).all())


def isin(elements: Tensor, test_elements: Operand, *, invert: bool = False) -> Tensor:
    if isinstance(test_elements, Cell):
        found = eq(elements.unsqueeze(-1), test_elements.flatten()).any(-1)
    else:
        found = eq(elements, test_elements)
    return ~found if invert else found

"""Elementwise operations on several operands, which broadcast and promote."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from engine.base.dtypes import DType, bool_, int64, uint8
from engine.base.errors import ShapeError
from engine.base.opcodes import Op
from engine.base.requirements import Requirement
from engine.frontend.cell import Cell
from engine.frontend.checks import required
from engine.frontend.ops import creation, indexing, pointwise
from engine.frontend.ops.operands import (
    Operand,
    aligned,
    common_frame,
    composite,
    fitted,
    floating,
    number,
    primitive,
    require_floating,
    require_in_range,
    result_type,
    unwrap,
    wide_range,
    wrap,
    wrap_like,
)
from engine.frontend.recorded import recorded
from engine.graph import node as nodes
from engine.graph.node import Node, apply
from engine.graph.primitives import call

if TYPE_CHECKING:
    from engine.frontend.tensor import Tensor

_ON_BOOL = {Op.ADD: Op.OR, Op.MUL: Op.AND, Op.MAX: Op.OR, Op.MIN: Op.AND}
_MAX_MULTIPLIED_POWER = 64  # above it, the rounding errors of repeated squaring outgrow pow's


def _binary(op: Op, left: Operand, right: Operand) -> Tensor:
    dtype = result_type(left, right)
    if dtype is bool_ and op not in _ON_BOOL:
        raise ShapeError(f"{op} is not defined on bool; use ^ or ~ on masks, or cast them")
    return primitive(_ON_BOOL[op] if dtype is bool_ else op, dtype, left, right)


def _scaled(op: Op, input: Operand, other: Operand, alpha: Operand) -> Tensor:
    if not isinstance(alpha, Cell) and alpha == 1:
        return _binary(op, input, other)
    dtype = result_type(input, other)
    if result_type(alpha).is_floating_point and not dtype.is_floating_point:
        raise ShapeError(f"alpha must be whole for {dtype} operands; cast them to a float")
    if dtype is bool_:
        return _binary(op, input, mul(other, alpha != 0))
    return composite(lambda a, b, scale: apply(op, a, b * scale), dtype, input, other, alpha)


def add(input: Operand, other: Operand, *, alpha: Operand = 1) -> Tensor:
    return _scaled(Op.ADD, input, other, alpha)


def sub(input: Operand, other: Operand, *, alpha: Operand = 1) -> Tensor:
    return _scaled(Op.SUB, input, other, alpha)


def mul(input: Operand, other: Operand) -> Tensor:
    return _binary(Op.MUL, input, other)


def _signs_differ(remainder: Node, divisor: Node) -> Node:
    return remainder.ne(0) & ((remainder < 0) ^ (divisor < 0))


def _divisor(b: Node) -> Node:
    if b.dtype.is_floating_point or (b.op is Op.CONST and b.arg):
        return b
    given = b.sources[0] if b.op is Op.EXPAND else b
    return required(b, given.ne(0), Requirement.DIVISOR)


def _floor_quotient(a: Node, b: Node) -> Node:
    """As Python's //, which is exact where floor(a / b) would round up first."""
    rest = apply(Op.REM, a, b := _divisor(b))
    borrow = _signs_differ(rest, b).cast(a.dtype)
    if not a.dtype.is_floating_point:
        return a / b - borrow
    whole = apply(Op.ROUND, (a - rest) / b - borrow)
    return nodes.where(b.eq(0) | whole.eq(0), apply(Op.FLOOR, a / b) * b.eq(0).cast(a.dtype), whole)


def _numeric(name: str, *operands: Operand) -> DType:
    if (dtype := result_type(*operands)) is bool_:
        raise ShapeError(f"{name} is not defined on bool; cast the operands")
    return dtype


def div(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return primitive(Op.DIV, floating(result_type(input, other)), input, other)
    dtype = _numeric("rounded division", input, other)
    if rounding_mode == "floor":
        return composite(_floor_quotient, dtype, input, other)
    if rounding_mode != "trunc":
        raise ShapeError(f'rounding_mode is {rounding_mode!r}; use None, "trunc" or "floor"')
    if dtype.is_integer:
        return composite(lambda a, b: a / _divisor(b), dtype, input, other)
    return pointwise.trunc(primitive(Op.DIV, dtype, input, other))


def true_divide(input: Operand, other: Operand) -> Tensor:
    return div(input, other)


def floor_divide(input: Operand, other: Operand) -> Tensor:
    return div(input, other, rounding_mode="floor")


def fmod(input: Operand, other: Operand) -> Tensor:
    a, b = aligned((input, other), _numeric("fmod", input, other))
    return wrap_like(apply(Op.REM, a, _divisor(b)), input, other)


def remainder(input: Operand, other: Operand) -> Tensor:
    a, b = aligned((input, other), _numeric("remainder", input, other))
    rest = apply(Op.REM, a, b := _divisor(b))
    return wrap_like(nodes.where(_signs_differ(rest, b), rest + b, rest), input, other)


def _multiplied(x: Node, count: int) -> Node:
    """x to a positive whole power, by repeated squaring."""
    if count == 1:
        return x
    root = _multiplied(x, count // 2)
    return root * root * x if count % 2 else root * root


def _integer_power(base: Node, exponent: Node) -> Node:
    result, square = base.full_like(1), base
    for bit in range(base.dtype.bits - base.dtype.is_signed):
        result = nodes.where((exponent & 1 << bit).ne(0), result * square, result)
        square = square * square
    if not base.dtype.is_signed:
        return result
    return nodes.where((exponent < 0) & base.ne(1) & base.ne(-1), 0, result)


def pow(input: Operand, exponent: Operand) -> Tensor:
    input, exponent = (wide_range(x) if isinstance(x, Cell) else x for x in (input, exponent))
    dtype = _numeric("pow", input, exponent)
    if isinstance(exponent, Cell) or not isinstance(input, Cell):
        if dtype.is_floating_point:
            return primitive(Op.POW, dtype, input, exponent)
        return composite(_integer_power, dtype, input, exponent)
    power = number(exponent)
    if power < 0 and not dtype.is_floating_point:
        raise ShapeError(f"integers have no power {power}; cast the base to a float")
    if power == 0:  # ones that are still part of the gradient's graph
        return composite(lambda x: nodes.where(x.full_like(0).ne(0), x, 1), dtype, input)
    if abs(power) == 0.5:  # a clone, as a power's result may be written in place, unlike a root's
        return (pointwise.sqrt if power > 0 else pointwise.rsqrt)(input).clone()
    if dtype.is_floating_point and (power % 1 or abs(power) > _MAX_MULTIPLIED_POWER):
        return primitive(Op.POW, dtype, input, power)
    count = abs(int(power))
    return composite(lambda x: _multiplied(x if power > 0 else 1 / x, count), dtype, input)


def maximum(input: Tensor, other: Tensor) -> Tensor:
    return _binary(Op.MAX, input, other)


def minimum(input: Tensor, other: Tensor) -> Tensor:
    return _binary(Op.MIN, input, other)


def fmax(input: Tensor, other: Tensor) -> Tensor:
    return where((input >= other) | (other != other), input, other)


def fmin(input: Tensor, other: Tensor) -> Tensor:
    return where((input <= other) | (other != other), input, other)


def clamp(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """At a bound the gradient is 0, or is shared with the bound if that is a tensor."""
    bounds = [(op, bound) for op, bound in ((Op.MAX, min), (Op.MIN, max)) if bound is not None]
    if not bounds:
        raise ShapeError("clamp needs min, max or both")
    operands = [input, *(bound for _, bound in bounds)]
    x, *limits = aligned(operands, _numeric("clamp", *operands))
    for (op, bound), limit in zip(bounds, limits, strict=True):
        require_in_range(bound, x.dtype)
        if not isinstance(bound, Cell) and x.dtype.is_integer:
            loose = bound < x.dtype.lowest if op is Op.MAX else bound > x.dtype.highest
            if loose:
                continue
        if x.requires_grad and not isinstance(bound, Cell):
            beyond = x <= limit if op is Op.MAX else x >= limit
            x = nodes.where(beyond | limit.ne(limit), limit, x)
        else:
            x = apply(op, x, limit)
    return wrap_like(x, input)


def clamp_min(input: Tensor, min: Operand) -> Tensor:
    return clamp(input, min=min)


def clamp_max(input: Tensor, max: Operand) -> Tensor:
    return clamp(input, max=max)


def where(condition: Tensor, input: Operand | None = None, other: Operand | None = None) -> Any:
    if input is None and other is None:
        return indexing.nonzero(condition, as_tuple=True)
    if input is None or other is None:
        raise TypeError("where takes a condition alone, or with both of its branches")
    if unwrap(condition).dtype is uint8:  # as masks were before PyTorch had bool
        condition = condition != 0
    if unwrap(condition).dtype is not bool_:
        raise ShapeError(f"the condition must be bool, not {condition._dtype}; compare it with 0")
    shape, device = common_frame((condition, input, other))
    dtype = result_type(input, other)
    then, otherwise = (fitted(branch, shape, dtype, device) for branch in (input, other))
    chosen = nodes.where(fitted(condition, shape, bool_, device), then, otherwise)
    return wrap_like(chosen, condition, input, other)


@recorded
def masked_fill(input: Tensor, mask: Tensor, value: Operand) -> Tensor:
    require_in_range(value, input._dtype)
    result: Tensor = where(
        mask, wrap(creation.filled(value, (), input._dtype, input._device)), input
    )
    return result.contiguous()


def lerp(input: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """Measured from the nearer end, so that weights 0 and 1 are exact."""
    require_floating("lerp", dtype := result_type(input, end, weight))

    def formula(a: Node, b: Node, w: Node) -> Node:
        if w.op is Op.CONST:
            return a + w * (b - a) if abs(w.arg) < 0.5 else b - (b - a) * (1 - w)
        return nodes.where(apply(Op.ABS, w) < 0.5, a + w * (b - a), b - (b - a) * (1 - w))

    return composite(formula, dtype, input, end, weight)


def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Operand = 1) -> Tensor:
    dtype = _numeric("addcmul", input, tensor1, tensor2)
    return composite(lambda x, a, b, v: x + v * a * b, dtype, input, tensor1, tensor2, value)


def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Operand = 1) -> Tensor:
    require_floating("addcdiv", dtype := result_type(input, tensor1, tensor2))
    return composite(lambda x, a, b, v: x + v * a / b, dtype, input, tensor1, tensor2, value)


def _with_slopes(
    name: str, a: Node, b: Node, value: Node, slopes: Callable[[Node, Node], Sequence[Node]]
) -> Node:
    """`value`, whose partial derivatives are `slopes(a, b)`."""

    def backward(gradients: list[Node | None]) -> list[Node | None]:
        assert gradients[0] is not None
        return [gradients[0] * slope for slope in slopes(a, b)]

    return call(name, [a, b], [value], backward)[0]


@recorded
def atan2(input: Tensor, other: Tensor) -> Tensor:
    def slopes(y: Node, x: Node) -> tuple[Node, Node]:
        square = x * x + y * y
        square = nodes.where(square.eq(0), 1, square)
        return x / square, -y / square

    def formula(y: Node, x: Node) -> Node:
        rise, run = apply(Op.ABS, y), apply(Op.ABS, x)
        ratio = nodes.where(rise.eq(run), rise.ne(0).cast(y.dtype), rise / run)  # 0/0 and inf/inf
        angle = apply(Op.ATAN, ratio)
        angle = nodes.where(pointwise.sign_bit(x), math.pi - angle, angle)
        return _with_slopes("atan2", y, x, pointwise.with_sign_of(y, angle), slopes)

    return composite(formula, floating(result_type(input, other)), input, other)


def hypot(input: Tensor, other: Tensor) -> Tensor:
    def formula(a: Node, b: Node) -> Node:
        sizes = apply(Op.ABS, a), apply(Op.ABS, b)
        scale = apply(Op.MAX, *sizes).detach()  # so that the squares cannot overflow
        scale = nodes.where(scale.eq(0), 1, scale)
        length = apply(Op.SQRT, a / scale * (a / scale) + b / scale * (b / scale)) * scale
        return nodes.where(sizes[0].eq(math.inf) | sizes[1].eq(math.inf), math.inf, length)

    return composite(formula, floating(result_type(input, other)), input, other)


def logaddexp(input: Tensor, other: Tensor) -> Tensor:
    def slopes(a: Node, b: Node) -> list[Node]:
        return [pointwise.sigmoid(wrap(gap))._node for gap in (a - b, b - a)]

    def formula(a: Node, b: Node) -> Node:
        gap = nodes.where(a.eq(b), 0, apply(Op.ABS, a - b))  # equal infinities differ by NaN
        value = apply(Op.MAX, a, b) + apply(Op.LOG1P, apply(Op.EXP, -gap))
        return _with_slopes("logaddexp", a, b, value, slopes)

    return composite(formula, floating(result_type(input, other)), input, other)


def xlogy(input: Operand, other: Operand) -> Tensor:
    def formula(x: Node, y: Node) -> Node:
        return x * apply(Op.LOG, nodes.where(x.eq(0) & ((y <= 0) | y.eq(math.inf)), 1, y))

    return composite(formula, floating(result_type(input, other)), input, other)


def copysign(input: Tensor, other: Operand) -> Tensor:
    magnitude, sign = aligned((input, other), floating(result_type(input, other)))
    return wrap_like(pointwise.with_sign_of(sign, apply(Op.ABS, magnitude)), input, other)


def _whole(name: str, *operands: Operand) -> list[Node]:
    if (dtype := result_type(*operands)).is_floating_point:
        raise ShapeError(f"{name} takes integers or bool, not {dtype}; cast, or view the bits")
    return aligned(operands, dtype)


def bitwise_and(input: Operand, other: Operand) -> Tensor:
    return wrap_like(apply(Op.AND, *_whole("&", input, other)), input, other)


def bitwise_or(input: Operand, other: Operand) -> Tensor:
    return wrap_like(apply(Op.OR, *_whole("|", input, other)), input, other)


def bitwise_xor(input: Operand, other: Operand) -> Tensor:
    return wrap_like(apply(Op.XOR, *_whole("^", input, other)), input, other)


def bitwise_not(input: Tensor) -> Tensor:
    return wrap_like(~_whole("~", input)[0], input)


def _shift(op: Op, input: Operand, other: Operand) -> Tensor:
    """A count that is negative, or the width or more, shifts every bit out."""
    _numeric("shifting", input, other)
    x, count = _whole("shifting", input, other)
    bits = x.dtype.bits
    if count.op is Op.CONST and 0 <= count.arg < bits:
        return wrap_like(apply(op, x, count), input, other)
    emptied = x >> bits - 1 if op is Op.SHR and x.dtype.is_signed else 0
    wide = count.cast(int64)
    return wrap_like(
        nodes.where((wide < 0) | (wide >= bits), emptied, apply(op, x, count)), input, other
    )


def bitwise_left_shift(input: Operand, other: Operand) -> Tensor:
    return _shift(Op.SHL, input, other)


def bitwise_right_shift(input: Operand, other: Operand) -> Tensor:
    return _shift(Op.SHR, input, other)

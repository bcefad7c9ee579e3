"""The numbers of a custom kernel: one element each, with PyTorch's operators and promotion."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from engine.base.dtypes import DType, Scalar, bool_, float32, int64, promote_types
from engine.base.errors import CompileError
from engine.base.expr import Expr
from engine.base.opcodes import BITWISE, TRANSCENDENTAL, Op
from engine.ir.program import Value

if TYPE_CHECKING:
    from engine.custom.loops import Loops

_NEEDS_FLOATS = TRANSCENDENTAL | {Op.DIV, Op.SQRT}
_ARITHMETIC = {Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.POW}
_ON_INDICES: dict[Op, Callable[[Any, Any], Expr]] = {
    Op.ADD: Expr.__add__,
    Op.SUB: Expr.__sub__,
    Op.MUL: Expr.__mul__,
}


def _operator(op: Op, reflected: bool = False) -> Callable[[Element, Operand], Element]:
    if reflected:
        return lambda self, other: apply(op, other, self)
    return lambda self, other: apply(op, self, other)


def _lifted(function: Callable[..., Element]) -> Callable[..., Element]:
    """The function of elements, which also takes tiles and then applies to each of theirs."""

    @functools.wraps(function)
    def on_any(*operands: Any) -> Element:
        tiles = [x for x in operands if isinstance(x, Element) and x.shape]
        return tiles[0]._each(function, operands) if tiles else function(*operands)

    return on_any


def _method(op: Op) -> Callable[[Element], Element]:
    return lambda self: apply(op, self)


class Element:
    """A number that is known only when the kernel runs.

    Arithmetic on loop indices stays symbolic, which is how accesses become vectors and how their
    ranges are proved.
    """

    shape: tuple[int, ...] = ()

    def __init__(self, loops: Loops, content: Value | Expr) -> None:
        self._loops, self._content, self._block = loops, content, loops.block

    @property
    def dtype(self) -> DType:
        return int64 if isinstance(self._content, Expr) else self._content.dtype

    def _visible(self) -> Value | Expr:
        if not self._loops.is_open(self._block):
            raise CompileError(
                "this value was made inside a loop that has ended; carry it out with k.variable, "
                "k.sum, k.max or k.min"
            )
        return self._content

    def _value(self) -> Value:
        content = self._visible()
        if isinstance(content, Expr):
            return self._loops.addressing().index(content).cast(int64)
        return content

    def _each(self, function: Callable[..., Element], operands: Sequence[Any]) -> Element:
        return function(*operands)

    def to(self, dtype: DType) -> Element:
        dtype = require_dtype(dtype)
        return self._each(lambda x: Element(self._loops, x._value().cast(dtype)), [self])

    def float(self) -> Element:
        return self.to(float32)

    def rsqrt(self) -> Element:
        return 1 / self.sqrt()

    def sigmoid(self) -> Element:
        return 1 / (1 + (-self).exp())

    def __bool__(self) -> NoReturn:
        raise CompileError(
            "`if`, `while`, `and` and `or` cannot test a value of the kernel, which is known only "
            "when it runs; use k.where, & and |"
        )

    def __index__(self) -> NoReturn:
        raise CompileError(
            "a value of the kernel is no Python number; use its own methods, and k.range for loops"
        )

    def __neg__(self) -> Element:
        return self * -1 if isinstance(self._content, Expr) else apply(Op.NEG, self)

    def __invert__(self) -> Element:
        return apply(Op.XOR, self, True if self.dtype is bool_ else -1)

    @_lifted
    def __floordiv__(self, other: Operand) -> Element:
        content = self._visible()
        if isinstance(content, Expr) and type(other) is int and other > 0:
            return Element(self._loops, content // other)
        a, b = _promoted([self, other])
        k = self._loops.k
        rest = k.apply(Op.REM, a, b)
        quotient = k.apply(Op.ROUND, k.apply(Op.DIV, k.apply(Op.SUB, a, rest), b))
        return Element(self._loops, k.apply(Op.SUB, quotient, _rounded_up(rest, b).cast(a.dtype)))

    @_lifted
    def __mod__(self, other: Operand) -> Element:
        content = self._visible()
        if isinstance(content, Expr) and type(other) is int and other > 0:
            return Element(self._loops, content % other)
        a, b = _promoted([self, other])
        k = self._loops.k
        rest = k.apply(Op.REM, a, b)
        return Element(self._loops, k.where(_rounded_up(rest, b), k.apply(Op.ADD, rest, b), rest))

    def __rfloordiv__(self, other: Scalar) -> Element:
        return self._constant(other) // self

    def __rmod__(self, other: Scalar) -> Element:
        return self._constant(other) % self

    def _constant(self, number: Scalar) -> Element:
        return Element(self._loops, as_value(self._loops, number, _common_dtype([self, number])))

    def __pow__(self, other: Operand) -> Element:
        return self * self if isinstance(other, int) and other == 2 else apply(Op.POW, self, other)

    __float__, __rpow__ = __index__, _operator(Op.POW, reflected=True)
    __add__, __radd__ = _operator(Op.ADD), _operator(Op.ADD, reflected=True)
    __sub__, __rsub__ = _operator(Op.SUB), _operator(Op.SUB, reflected=True)
    __mul__, __rmul__ = _operator(Op.MUL), _operator(Op.MUL, reflected=True)
    __truediv__, __rtruediv__ = _operator(Op.DIV), _operator(Op.DIV, reflected=True)
    __and__, __or__, __xor__ = _operator(Op.AND), _operator(Op.OR), _operator(Op.XOR)
    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__
    __lshift__, __rlshift__ = _operator(Op.SHL), _operator(Op.SHL, reflected=True)
    __rshift__, __rrshift__ = _operator(Op.SHR), _operator(Op.SHR, reflected=True)
    __lt__, __gt__ = _operator(Op.LT), _operator(Op.LT, reflected=True)
    __le__, __ge__ = _operator(Op.LE), _operator(Op.LE, reflected=True)
    __eq__, __ne__ = _operator(Op.EQ), _operator(Op.NE)  # type: ignore[assignment]
    maximum, minimum = _operator(Op.MAX), _operator(Op.MIN)
    __abs__ = abs = _method(Op.ABS)
    floor, ceil, round, trunc = map(_method, (Op.FLOOR, Op.CEIL, Op.ROUND, Op.TRUNC))
    sqrt, exp, exp2, expm1 = map(_method, (Op.SQRT, Op.EXP, Op.EXP2, Op.EXPM1))
    log, log2, log1p, erf = map(_method, (Op.LOG, Op.LOG2, Op.LOG1P, Op.ERF))
    sin, cos, tanh, atan = map(_method, (Op.SIN, Op.COS, Op.TANH, Op.ATAN))


Operand = Element | Scalar


def _rounded_up(rest: Value, divisor: Value) -> Value:
    """Whether a division towards zero that left `rest` differs from one that rounds down."""
    return rest.ne(0) & (rest < 0).ne(divisor < 0)


def _common_dtype(operands: list[Operand]) -> DType:
    """A Python number counts only where its kind is higher than that of all elements."""
    dtype = bool_
    for operand in operands:
        if isinstance(operand, Element):
            dtype = promote_types(dtype, operand.dtype)
        elif not isinstance(operand, Scalar):
            raise CompileError(
                f"expected an element or a number, but got a {type(operand).__name__}; "
                "pass tensors as arguments and index them, as in x[i], and take a variable's .value"
            )
    if not dtype.is_floating_point and any(isinstance(x, float) for x in operands):
        return float32
    return int64 if dtype is bool_ and any(type(x) is int for x in operands) else dtype


def require_dtype(dtype: object) -> DType:
    if not isinstance(dtype, DType):
        raise CompileError(f"expected a dtype such as engine.float32, but got {dtype!r}")
    return dtype


def as_value(loops: Loops, operand: Operand, dtype: DType | None = None) -> Value:
    natural = _common_dtype([operand])
    dtype = require_dtype(dtype or natural)
    if isinstance(operand, Element):
        return operand._value().cast(dtype)
    return loops.k.const(operand, dtype)


def _promoted(operands: list[Operand], floats: bool = False) -> list[Value]:
    loops = next(x._loops for x in operands if isinstance(x, Element))
    dtype = _common_dtype(operands)
    dtype = float32 if floats and not dtype.is_floating_point else dtype
    return [as_value(loops, operand, dtype) for operand in operands]


def _symbolic(op: Op, a: Any, b: Any) -> Expr | None:
    a, b = (x._visible() if isinstance(x, Element) else x for x in (a, b))
    if type(a) is int and isinstance(b, Expr):
        return b * -1 + a if op is Op.SUB else _ON_INDICES[op](b, a)
    if isinstance(a, Expr) and (type(b) is int or (isinstance(b, Expr) and op is not Op.MUL)):
        return _ON_INDICES[op](a, b)
    return None


@_lifted
def apply(op: Op, *operands: Operand) -> Element:
    loops = next(x._loops for x in operands if isinstance(x, Element))
    index = _symbolic(op, *operands) if op in _ON_INDICES else None
    if index is not None and max(-index.low, index.high) <= int(loops.k.index.highest) // 2:
        return Element(loops, index)
    dtype = _common_dtype(list(operands))
    if dtype.is_half and op in _ARITHMETIC:  # as with tensors, a Python number is not rounded
        wide = (x.to(dtype).float() if isinstance(x, Element) else x for x in operands)
        return apply(op, *wide).to(dtype)
    values = _promoted(list(operands), floats=op in _NEEDS_FLOATS)
    if op in BITWISE and values[0].dtype.is_floating_point:
        raise CompileError(f"`{op}` takes integers or booleans, not {values[0].dtype}")
    return Element(loops, loops.k.apply(op, *values))


@_lifted
def where(loops: Loops, condition: Operand, then: Operand, otherwise: Operand) -> Element:
    dtype = _common_dtype([then, otherwise])
    branches = (as_value(loops, branch, dtype) for branch in (then, otherwise))
    return Element(loops, loops.k.where(as_value(loops, condition, bool_), *branches))

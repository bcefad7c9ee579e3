"""Running sums, products and extremes along a dimension, and differences."""

from __future__ import annotations

from typing import TYPE_CHECKING

from engine.base.dtypes import DType, bool_, int64, uint8, widened
from engine.base.errors import ShapeError
from engine.base.opcodes import Op
from engine.frontend.ops import joining
from engine.frontend.ops.operands import (
    ValuesAndIndices,
    along,
    numpy_spellings,
    positions,
    with_gradient,
    wrap,
)
from engine.frontend.ops.reductions import accumulated
from engine.frontend.ops.selection import gather_along
from engine.frontend.recorded import recorded
from engine.graph.movement import flip, reshape
from engine.graph.node import Node, where
from engine.graph.primitives import scan

if TYPE_CHECKING:
    from engine.frontend.tensor import Tensor


@numpy_spellings
def cumsum(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    x, dim = along(wrap(accumulated(input, dtype)), dim)
    return wrap(reshape(scan(x, Op.ADD, dim), input._shape))


def _running_product(x: Node, dim: int) -> Node:
    def from_the_end(values: Node) -> Node:
        return flip(scan(flip(values, dim), Op.ADD, dim), dim)

    def rule(g: Node, x: Node, y: Node) -> Node:
        """Dividing by x fails from the first zero on, where only that zero has a gradient."""
        zeros = scan(x.eq(0).cast(int64), Op.ADD, dim)
        first_zero = x.eq(0) & zeros.eq(1)
        before = from_the_end(g * y) / where(zeros.eq(0), x, 1)
        at_zero = from_the_end(g * _running_product(where(first_zero, 1, x), dim))
        return where(zeros.eq(0), before, where(first_zero, at_zero, 0))

    return with_gradient("cumprod", x, scan(x.detach(), Op.MUL, dim), rule)


@numpy_spellings
@recorded
def cumprod(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    x, dim = along(wrap(accumulated(input, dtype)), dim)
    result = _running_product(x.cast(widened(x.dtype)), dim)
    return wrap(reshape(result.cast(x.dtype), input._shape))


def _running_extreme(combine: Op, input: Tensor, dim: int) -> ValuesAndIndices:
    x, dim = along(input, dim)
    plain = x.detach().cast(uint8 if x.dtype is bool_ else x.dtype)
    best = scan(plain, combine, dim)
    latest = scan(where(plain.eq(best) | plain.ne(plain), positions(x, dim), 0), Op.MAX, dim)
    values = gather_along(x, dim, latest) if x.requires_grad else best.cast(x.dtype)
    return ValuesAndIndices(*(wrap(reshape(part, input._shape)) for part in (values, latest)))


def cummax(input: Tensor, dim: int) -> ValuesAndIndices:
    return _running_extreme(Op.MAX, input, dim)


def cummin(input: Tensor, dim: int) -> ValuesAndIndices:
    return _running_extreme(Op.MIN, input, dim)


def diff(
    input: Tensor,
    n: int = 1,
    dim: int = -1,
    prepend: Tensor | None = None,
    append: Tensor | None = None,
) -> Tensor:
    if n < 0:
        raise ShapeError(f"the order n must not be negative, but got {n}")
    if n == 0:
        return input.clone()
    result = joining.cat([part for part in (prepend, input, append) if part is not None], dim)
    for _ in range(min(n, result.shape[dim])):
        length = result.shape[dim] - 1
        later, earlier = result.narrow(dim, 1, length), result.narrow(dim, 0, length)
        result = later ^ earlier if result._dtype is bool_ else later - earlier
    return result

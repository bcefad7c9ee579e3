"""Sums, products, extremes and their positions, and the softmax family."""

from __future__ import annotations

import builtins
import math
from typing import TYPE_CHECKING, Any, NamedTuple

from engine.base.dtypes import DType, bool_, int32, int64, uint8, widened
from engine.base.errors import OutOfRangeError
from engine.base.opcodes import Op
from engine.frontend.cell import Cell
from engine.frontend.ops import arithmetic
from engine.frontend.ops.operands import (
    Dims,
    ValuesAndIndices,
    axes,
    floating,
    full_under_autocast,
    numpy_spellings,
    positions,
    require_floating,
    unwrap,
    wide_range,
    with_gradient,
    wrap,
)
from engine.frontend.recorded import recorded
from engine.graph.movement import expand, reshape
from engine.graph.node import Node, Shape, apply, where
from engine.graph.primitives import reduce
from engine.graph.softmax import less_maximum, normalized, softmax_gradient, spread

if TYPE_CHECKING:
    from engine.frontend.tensor import Tensor


class MinAndMax(NamedTuple):
    min: Tensor
    max: Tensor


def reduced(x: Node, dims: Shape, keepdim: bool) -> Tensor:
    """The result of a reduction, without the reduced dimensions unless they are to be kept."""
    return wrap(x if keepdim else reshape(x, [n for d, n in enumerate(x.shape) if d not in dims]))


def accumulated(input: Tensor, dtype: DType | None) -> Node:
    """The input in the dtype of its sums: integers and bool add up in int64."""
    x = unwrap(input if dtype else wide_range(input))
    return x.cast(dtype or (x.dtype if x.dtype.is_floating_point else int64))


def _combined(x: Node, combine: Op, dims: Shape) -> Node:
    if x.dtype is bool_:
        logical = Op.MAX if combine in (Op.ADD, Op.MAX) else Op.MIN
        return reduce(x.cast(uint8), logical, dims).cast(bool_)
    return reduce(x, combine, dims)


@numpy_spellings
def sum(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    x = accumulated(input, dtype)
    dims = axes(dim, x.ndim)
    return reduced(_combined(x, Op.ADD, dims), dims, keepdim)


@numpy_spellings
def prod(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    x = accumulated(full_under_autocast(input), dtype)
    dims = axes(dim, x.ndim)
    return reduced(_combined(x, Op.MUL, dims), dims, keepdim)


def average(x: Node, dims: Shape) -> Node:
    return reduce(x, Op.ADD, dims) / math.prod(x.shape[dim] for dim in dims)


@numpy_spellings
def mean(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    x = unwrap(input)
    dims, dtype = axes(dim, x.ndim), dtype or x.dtype
    require_floating("mean", dtype)
    return reduced(average(x.cast(widened(dtype)), dims).cast(dtype), dims, keepdim)


def nansum(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    return sum(input.masked_fill(input.isnan(), 0), dim, keepdim, dtype=dtype)


def nanmean(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    require_floating("nanmean", dtype := dtype or input._dtype)
    total = nansum(input, dim, keepdim, dtype=widened(dtype))
    return (total / sum(~input.isnan(), dim, keepdim)).to(dtype)


def count_nonzero(input: Tensor, dim: Dims = None) -> Tensor:
    return sum(input != 0, dim)


def _logical(combine: Op, input: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    x = unwrap(input)
    dims = () if dim in ((), []) else axes(dim, x.ndim)
    result = _combined(x.cast(bool_), combine, dims)
    return reduced(result.cast(uint8) if x.dtype is uint8 else result, dims, keepdim)


@numpy_spellings
def any(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return _logical(Op.MAX, input, dim, keepdim)


@numpy_spellings
def all(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return _logical(Op.MIN, input, dim, keepdim)


def _extreme(x: Node, combine: Op, dims: Shape) -> Node:
    if builtins.any(x.shape[dim] == 0 for dim in dims):
        raise OutOfRangeError(
            f"there is no {combine} of no elements: the shape is {list(x.shape)} "
            f"and the dimensions are {list(dims)}"
        )
    return _combined(x, combine, dims)


@numpy_spellings
def amax(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    dims = axes(dim, input.ndim)
    return reduced(_extreme(unwrap(input), Op.MAX, dims), dims, keepdim)


@numpy_spellings
def amin(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    dims = axes(dim, input.ndim)
    return reduced(_extreme(unwrap(input), Op.MIN, dims), dims, keepdim)


def aminmax(input: Tensor, *, dim: int | None = None, keepdim: bool = False) -> MinAndMax:
    return MinAndMax(amin(input, dim, keepdim), amax(input, dim, keepdim))


def extreme_with_position(x: Node, combine: Op, dim: int) -> tuple[Node, Node]:
    """The extreme along `dim` and its first position, which alone gets the gradient."""
    plain = x.detach().cast(uint8 if x.dtype is bool_ else x.dtype)
    best = _extreme(plain, combine, (dim,))
    hits = plain.eq(expand(best, x.shape))
    if x.dtype.is_floating_point:
        hits = hits | plain.ne(plain)
    index = positions(x, dim, int32 if x.shape[dim] <= int32.highest else int64)
    first = reduce(where(hits, index, x.shape[dim] - 1), Op.MIN, (dim,))

    def rule(g: Node, x: Node, y: Node) -> Node:
        return where(index.eq(expand(first, x.shape)), expand(g, x.shape), 0)

    return with_gradient(combine, x, best.cast(x.dtype), rule), first.cast(int64)


@recorded
def _located(combine: Op, input: Tensor, dim: int | None, keepdim: bool) -> ValuesAndIndices:
    x, dims = unwrap(input), axes(dim, input.ndim)
    kept = [1 if d in dims else size for d, size in enumerate(x.shape)]
    if dim is None or not dims:
        found = extreme_with_position(reshape(x, (x.numel,)), combine, 0)
    else:
        found = extreme_with_position(x, combine, dims[0])
    return ValuesAndIndices(*(reduced(reshape(part, kept), dims, keepdim) for part in found))


@numpy_spellings
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _located(Op.MAX, input, dim, keepdim).indices


@numpy_spellings
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _located(Op.MIN, input, dim, keepdim).indices


@numpy_spellings
def max(
    input: Tensor,
    dim: int | Tensor | None = None,
    keepdim: bool = False,
    *,
    other: Tensor | None = None,
) -> Any:
    """Of all elements; along `dim`, with indices; or, given a tensor, elementwise."""
    dim = dim if other is None else other
    if isinstance(dim, Cell):
        return arithmetic.maximum(input, dim)
    return amax(input, None, keepdim) if dim is None else _located(Op.MAX, input, dim, keepdim)


@numpy_spellings
def min(
    input: Tensor,
    dim: int | Tensor | None = None,
    keepdim: bool = False,
    *,
    other: Tensor | None = None,
) -> Any:
    """Of all elements; along `dim`, with indices; or, given a tensor, elementwise."""
    dim = dim if other is None else other
    if isinstance(dim, Cell):
        return arithmetic.minimum(input, dim)
    return amin(input, None, keepdim) if dim is None else _located(Op.MIN, input, dim, keepdim)


@numpy_spellings
@recorded
def logsumexp(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    input = wide_range(input)
    dtype, dims = floating(input._dtype), axes(dim, input.ndim)
    x = unwrap(input).cast(widened(dtype))
    peak = reduce(x.detach(), Op.MAX, dims)
    peak = where(apply(Op.ABS, peak).eq(math.inf), 0, peak)
    total = reduce(apply(Op.EXP, x - expand(peak, x.shape)), Op.ADD, dims)
    return reduced((apply(Op.LOG, total) + peak).cast(dtype), dims, keepdim)


def _logits(name: str, input: Tensor, dim: int, dtype: DType | None) -> tuple[Node, Node, Shape]:
    """The input, the same widened and less its maximum, and the dimensions."""
    x = unwrap(input).cast(dtype or wide_range(input)._dtype)
    require_floating(name, x.dtype)
    dims, wide = axes(dim, x.ndim), x.detach().cast(widened(x.dtype))
    return x, less_maximum(wide, dims), dims


@numpy_spellings
@recorded
def softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    x, shifted, dims = _logits("softmax", input, dim, dtype)

    def rule(g: Node, x: Node, y: Node) -> Node:
        g, y = g.cast(widened(x.dtype)), y.cast(widened(x.dtype))
        return softmax_gradient(g, y, dims).cast(x.dtype)

    value = normalized(shifted, dims)
    return wrap(with_gradient("softmax", x, value.cast(x.dtype), rule))


@numpy_spellings
@recorded
def log_softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    x, shifted, dims = _logits("log_softmax", input, dim, dtype)

    def rule(g: Node, x: Node, y: Node) -> Node:
        g, y = g.cast(widened(x.dtype)), y.cast(widened(x.dtype))
        return (g - apply(Op.EXP, y) * spread(g, Op.ADD, dims)).cast(x.dtype)

    total = reduce(apply(Op.EXP, shifted), Op.ADD, dims)
    value = shifted - expand(apply(Op.LOG, total), x.shape)
    return wrap(with_gradient("log_softmax", x, value.cast(x.dtype), rule))

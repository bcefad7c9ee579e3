"""Variances, norms and order statistics."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from engine.base.dtypes import DType, widened
from engine.base.errors import OutOfRangeError, ShapeError
from engine.base.opcodes import Op
from engine.base.requirements import Requirement
from engine.frontend.cell import Cell
from engine.frontend.checks import within
from engine.frontend.ops import creation, reductions, shape, sorting
from engine.frontend.ops.operands import (
    Dims,
    ValuesAndIndices,
    axes,
    axis,
    full_under_autocast,
    numpy_spellings,
    require_floating,
    unwrap,
    wide_range,
    with_gradient,
    wrap,
)
from engine.frontend.ops.reductions import average, reduced
from engine.frontend.recorded import recorded
from engine.graph.movement import expand
from engine.graph.node import Node, Shape, apply, where
from engine.graph.primitives import reduce

if TYPE_CHECKING:
    from engine.frontend.tensor import Tensor


def _root(x: Node) -> Node:
    """A square root whose gradient at 0 is 0: the subgradient of a norm or a deviation."""

    def rule(g: Node, x: Node, y: Node) -> Node:
        return where(y.eq(0), 0, g / (where(y.eq(0), 1, y) * 2))

    return with_gradient("root", x, apply(Op.SQRT, x), rule)


def _moments(
    input: Tensor, dim: Dims, unbiased: bool | None, correction: float | None
) -> tuple[Node, Node, Shape]:
    """The widened variance and mean, in two passes so that a large mean cancels nothing."""
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    if unbiased is not None and correction is not None:
        raise TypeError("give unbiased or correction, not both")
    if correction is None:
        correction = 1 if unbiased is None else int(unbiased)
    require_floating("a variance", unwrap(input).dtype)
    x, dims = input._node.cast(widened(input._dtype)), axes(dim, input.ndim)
    mean = average(x, dims)
    centred = x - expand(mean, x.shape)
    freedom = max(math.prod(x.shape[d] for d in dims) - correction, 0)
    return reduce(centred * centred, Op.ADD, dims) / freedom, mean, dims


@recorded
def var_mean(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    variance, mean, dims = _moments(input, dim, unbiased, correction)
    dtype = input._dtype
    return reduced(variance.cast(dtype), dims, keepdim), reduced(mean.cast(dtype), dims, keepdim)


@recorded
def std_mean(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    variance, mean, dims = _moments(input, dim, unbiased, correction)
    deviation, mean = _root(variance).cast(input._dtype), mean.cast(input._dtype)
    return reduced(deviation, dims, keepdim), reduced(mean, dims, keepdim)


@numpy_spellings
def var(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    return var_mean(input, dim, unbiased, keepdim, correction=correction)[0]


@numpy_spellings
def std(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    return std_mean(input, dim, unbiased, keepdim, correction=correction)[0]


@numpy_spellings
@recorded
def vector_norm(
    x: Tensor,
    ord: float = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    require_floating("a norm", dtype := dtype or unwrap(wide_range(x)).dtype)
    wide, dims = x._node.cast(widened(dtype)), axes(dim, x.ndim)
    sizes = wrap(wide).abs()
    if ord == 2:
        result = _root(reduce(wide * wide, Op.ADD, dims))
    elif abs(ord) == math.inf:
        result = (sizes.amax if ord > 0 else sizes.amin)(dims, keepdim=True)._node
    elif ord in (0, 1):
        result = (sizes if ord else sizes.sign()).sum(dims, keepdim=True)._node
    else:
        total = _power(sizes, ord).sum(dims, keepdim=True)
        result = _power(total, 1 / ord)._node
    return reduced(result.cast(dtype), dims, keepdim)


def _power(sizes: Tensor, exponent: float) -> Tensor:
    """A power with no gradient at 0, where it may be infinite."""
    zero = sizes == 0
    return (sizes.masked_fill(zero, 1) ** exponent).masked_fill(
        zero, 0 if exponent > 0 else math.inf
    )


def norm(
    input: Tensor,
    p: float | str | None = "fro",
    dim: Dims = None,
    keepdim: bool = False,
    dtype: DType | None = None,
) -> Tensor:
    if isinstance(p, str) and p != "fro":
        raise ShapeError(f"the {p!r} norm is not one of vectors; use linalg.matrix_norm")
    order = 2 if p is None or isinstance(p, str) else p
    return vector_norm(input, order, dim, keepdim, dtype=dtype)


def dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    return vector_norm(input - other, p)


def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str | None = None) -> Tensor:
    """It sums the differences themselves, whatever the `compute_mode`."""
    if min(x1.ndim, x2.ndim) < 2 or x1._shape[-1] != x2._shape[-1]:
        shapes = f"{list(x1._shape)} and {list(x2._shape)}"
        raise ShapeError(f"cdist takes matrices with rows of one length, but got {shapes}")
    if not p >= 0:
        raise ShapeError(f"cdist needs a p of 0 or more, but got {p}")
    x1, x2 = full_under_autocast(x1), full_under_autocast(x2)
    return vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)


def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> ValuesAndIndices:
    rows, dim = shape.atleast_1d(input), axis(dim, input.ndim)
    if not 1 <= k <= rows._shape[dim]:
        raise OutOfRangeError(f"k is {k}; expected one from 1 to {rows._shape[dim]}")
    return _picked(input, dim, sorting.argsort(rows, dim).narrow(dim, k - 1, 1), keepdim)


def _picked(input: Tensor, dim: int, indices: Tensor, keepdim: bool) -> ValuesAndIndices:
    parts = shape.atleast_1d(input).gather(dim, indices), indices
    keepdim = keepdim and input.ndim > 0
    return ValuesAndIndices(*(reduced(part._node, (dim,), keepdim) for part in parts))


def _median_of_all(input: Tensor) -> Tensor:
    """The elements that equal it share its gradient."""
    if not input.numel():
        return input.new_full((), math.nan if input.is_floating_point() else 0)
    middle: Tensor = median(input.detach().flatten(), 0).values
    if not input.requires_grad:
        return middle
    ties = (input == middle).to(widened(input._dtype))
    shares = (ties / ties.sum()).to(input._dtype)._node

    def rule(g: Node, x: Node, y: Node) -> Node:
        return shares * expand(g, x.shape)

    return wrap(with_gradient("median", input._node, middle._node, rule))


@numpy_spellings
def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The lower of two middle values, and NaN where there is any."""
    if dim is None:
        return _median_of_all(input)
    rows, dim = shape.atleast_1d(input), axis(dim, input.ndim)
    indices = kthvalue(rows, (rows._shape[dim] + 1) // 2, dim, keepdim=True).indices
    if input.is_floating_point():
        has_nan, first_nan = reductions.max(rows.isnan(), dim, keepdim=True)
        indices = first_nan.where(has_nan, indices)
    return _picked(input, dim, indices, keepdim)


def quantile(
    input: Tensor,
    q: float | Tensor,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Tensor:
    require_floating("quantile", (input := full_under_autocast(input))._dtype)
    if not isinstance(q, Cell) and not 0 <= q <= 1:
        raise OutOfRangeError(f"q is {q}; expected a fraction from 0 to 1")
    fractions = creation.as_tensor(q, input._dtype, input._device)
    fractions = wrap(within(fractions._node, 0, 1, Requirement.QUANTILE))
    if not input.numel() or fractions.ndim > 1:
        raise ShapeError("quantile needs one or more elements, and a number or a vector for q")
    rows = input.flatten() if dim is None else shape.atleast_1d(input).movedim(dim, -1)
    ordered = sorting.sort(rows).values
    ranks = fractions.flatten() * (rows._shape[-1] - 1)
    below, above = ordered[..., ranks.floor().long()], ordered[..., ranks.ceil().long()]
    weights = {
        "linear": ranks.frac(),
        "midpoint": 0.5,
        "lower": 0.0,
        "higher": 1.0,
        "nearest": ranks.round() - ranks.floor(),
    }
    if interpolation not in weights:
        raise ShapeError(f"interpolation is {interpolation!r}; use one of {', '.join(weights)}")
    weight: Any = weights[interpolation]
    result = below.lerp(above, weight).masked_fill(ordered[..., -1:].isnan(), math.nan)
    dims = axes(dim, input.ndim)
    kept = [1 if d in dims else n for d, n in enumerate(input._shape) if keepdim or d not in dims]
    return result.movedim(-1, 0).reshape((*fractions._shape, *kept))

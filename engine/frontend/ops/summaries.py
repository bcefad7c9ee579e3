"""Statistics beyond the moments: covariance, modes, histograms, and calculus on samples."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from engine.base.dtypes import bool_, widened
from engine.base.errors import ShapeError
from engine.frontend.ops import creation, joining, shape, sorting
from engine.frontend.ops.operands import (
    Dims,
    ValuesAndIndices,
    axes,
    axis,
    floating,
    require_floating,
    with_gradient,
    wrap,
)
from engine.frontend.recorded import recorded

if TYPE_CHECKING:
    from engine.frontend.tensor import Tensor


def msort(input: Tensor) -> Tensor:
    return sorting.sort(input, 0).values


def cov(
    input: Tensor,
    *,
    correction: int = 1,
    fweights: Tensor | None = None,
    aweights: Tensor | None = None,
) -> Tensor:
    if input.ndim > 2:
        raise ShapeError(f"cov takes [variables, observations], not {list(input._shape)}")
    x = shape.atleast_2d(input).to(floating(input._dtype))
    weights = x.new_ones(x._shape[1])
    for given in (fweights, aweights):
        if given is not None and (given.ndim > 1 or given.numel() != len(weights)):
            raise ShapeError(f"{len(weights)} observations need a vector of as many weights")
        weights = weights if given is None else weights * given
    total = weights.sum()
    lost = 1 if aweights is None else (weights * aweights).sum() / total
    centred = x - (x * weights).sum(1, keepdim=True) / total
    return ((centred * weights) @ centred.t() / (total - correction * lost).clamp_min(0)).squeeze()


def corrcoef(input: Tensor) -> Tensor:
    if not (covariance := cov(input)).ndim:
        return covariance / covariance
    deviations = covariance.diagonal().sqrt()
    ratios = covariance / deviations.unsqueeze(1) / deviations
    return ratios + (ratios.clamp(-1, 1) - ratios).detach()  # beyond them only by rounding


def _taken(input: Tensor, dim: int, indices: Tensor, keepdim: bool) -> ValuesAndIndices:
    parts = shape.atleast_1d(input).gather(dim, indices), indices
    return ValuesAndIndices(*(x if keepdim and input.ndim else x.squeeze(dim) for x in parts))


def mode(input: Tensor, dim: int = -1, keepdim: bool = False) -> ValuesAndIndices:
    """The least of the commonest values, and its last place."""
    rows, dim = shape.atleast_1d(input), axis(dim, input.ndim)
    values, order = sorting.sort(rows.detach().movedim(dim, -1))
    places = creation.arange(values._shape[-1], device=input._device)
    starts = places.where(values != values.roll(1, -1), 0).cummax(-1).values
    last = order.gather(-1, (places - starts).argmax(-1, keepdim=True))
    return _taken(input, dim, last.movedim(-1, dim), keepdim)


def nanmedian(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        if not input.numel():
            return input.median()
        middle = nanmedian(input.detach().flatten(), 0).values
        if not input.requires_grad:
            return middle
        ties = (input == middle) | (input.isnan() & middle.isnan())
        shared = input.where(ties, 0).sum() / ties.sum()  # those that equal it share its gradient
        return wrap(with_gradient("nanmedian", shared._node, middle._node, lambda g, x, y: g))
    rows, dim = shape.atleast_1d(input), axis(dim, input.ndim)
    ranks = ((~rows.isnan()).sum(dim, keepdim=True) - 1).clamp_min(0) // 2
    return _taken(input, dim, sorting.argsort(rows, dim).gather(dim, ranks), keepdim)


def histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """With equal bounds, it takes the input's own."""
    require_floating("histc", input._dtype)
    if bins < 1 or not -math.inf < min <= max < math.inf:
        raise ShapeError(
            f"histc needs 1 or more bins and finite, rising bounds, not {bins}, {min}, {max}"
        )
    x = input.detach().flatten().to(widened(input._dtype))
    low, high = x.aminmax() if min == max and len(x) else (x.new_full((), min), x.new_full((), max))
    low, high = low.where(low < high, low - 1), high.where(low < high, high + 1)
    inside = (x >= low) & (x <= high)
    places = ((x - low) * bins / (high - low)).where(inside, 0).long().clamp(0, bins - 1)
    return places.new_zeros(bins).index_add(0, places, inside.long()).to(input._dtype)


def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    """It reads how many runs there are, so `jit` refuses it."""
    rows = (
        input.detach().flatten()
        if dim is None
        else shape.atleast_1d(input.detach()).movedim(dim, 0)
    )
    starts = rows.new_ones(len(rows), dtype=bool_)
    starts[1:] = (rows[1:] != rows[:-1]).unsqueeze(-1).flatten(1).any(1)
    (firsts,) = starts.nonzero(as_tuple=True)
    results = [rows[firsts].movedim(0, dim or 0)]
    if return_inverse:
        results.append((starts.cumsum(0) - 1).reshape(input._shape if dim is None else len(rows)))
    if return_counts:
        results.append(firsts.diff(append=firsts.new_full((1,), len(rows))))
    return results[0] if len(results) == 1 else tuple(results)


@recorded
def renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    if input.ndim < 2 or p <= 0 or maxnorm < 0:
        raise ShapeError("renorm needs two or more dimensions, p above 0 and maxnorm of 0 or more")
    others = [n for n in range(input.ndim) if n != axis(dim, input.ndim)]
    norms = input.norm(p, others, keepdim=True)
    return input * (maxnorm / (norms + 1e-7)).where(norms > maxnorm, 1)


@recorded
def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    """Each round doubles the span that a sum covers, so none overflows or vanishes."""
    require_floating("logcumsumexp", input._dtype)
    x, span = shape.atleast_1d(input).to(widened(input._dtype)).movedim(dim, 0), 1
    while span < len(x):
        earlier, later = x[:-span], x[span:]
        is_empty = (earlier == -math.inf) & (later == -math.inf)  # its slope would be NaN
        sums = earlier.masked_fill(is_empty, 0).logaddexp(later).masked_fill(is_empty, -math.inf)
        x, span = joining.cat([x[:span], sums]), 2 * span
    return x.movedim(0, dim).reshape(input._shape).to(input._dtype).clone()


def _strips(y: Tensor, x: Tensor | None, dx: float | None, dim: int) -> Tensor:
    """The trapezoids' areas."""
    if x is not None and dx is not None:
        raise ShapeError("give the points as x or their spacing as dx, not both")
    dim = axis(dim, y.ndim)
    count = max(y._shape[dim] - 1, 0)
    heights = (y.narrow(dim, 0, count) + y.narrow(dim, y._shape[dim] - count, count)) / 2
    if x is None:
        return heights * (1 if dx is None else dx)
    if x.ndim == 1:
        x = x.reshape(len(x), *[1] * (y.ndim - dim - 1))
    widths = x.reshape((1,) * (y.ndim - x.ndim) + x._shape).diff(dim=dim)
    if x.ndim and widths._shape[dim] != count:
        raise ShapeError(f"x needs {y._shape[dim]} points along dimension {dim}, as y has")
    return heights * widths


def trapezoid(
    y: Tensor, x: Tensor | None = None, *, dx: float | None = None, dim: int = -1
) -> Tensor:
    return _strips(y, x, dx, dim).sum(dim)


def cumulative_trapezoid(
    y: Tensor, x: Tensor | None = None, *, dx: float | None = None, dim: int = -1
) -> Tensor:
    return _strips(y, x, dx, dim).cumsum(dim)


def _derivative(input: Tensor, spacing: Any, dim: int, edge_order: int) -> Tensor:
    """The slope of the parabola through each point and its neighbours."""
    y = input.to(floating(input._dtype)).movedim(dim, -1)
    if y._shape[-1] <= edge_order:
        raise ShapeError(f"dimension {dim} needs {edge_order + 1} or more points")
    gaps = spacing.diff() if getattr(spacing, "ndim", 0) else y.new_ones(y._shape[-1] - 1) * spacing
    slopes = y.diff() / gaps
    bends = slopes.diff() / (gaps[:-1] + gaps[1:])
    first, last = slopes[..., :1], slopes[..., -1:]
    if edge_order == 2:
        first, last = first - bends[..., :1] * gaps[0], last + bends[..., -1:] * gaps[-1]
    return joining.cat([first, slopes[..., :-1] + bends * gaps[:-1], last], -1).movedim(-1, dim)


def gradient(
    input: Tensor, *, spacing: Any = None, dim: Dims = None, edge_order: int = 1
) -> tuple[Tensor, ...]:
    dims, spacing = axes(dim, input.ndim), 1 if spacing is None else spacing
    spacings = spacing if isinstance(spacing, list | tuple) else [spacing] * len(dims)
    if edge_order not in (1, 2) or len(spacings) != len(dims):
        raise ShapeError(f"gradient needs an edge_order of 1 or 2, and {len(dims)} spacings")
    return tuple(_derivative(input, *pair, edge_order) for pair in zip(spacings, dims, strict=True))

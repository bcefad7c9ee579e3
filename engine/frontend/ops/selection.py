"""Reads and writes along one dimension, at positions that a tensor gives."""

from __future__ import annotations

from typing import TYPE_CHECKING

from engine.base.dtypes import bool_, float32, float64, int32, int64, uint8
from engine.base.errors import GradientError, ShapeError
from engine.base.opcodes import Op, neutral
from engine.frontend import arrays, checks
from engine.frontend.cell import Cell
from engine.frontend.ops import creation, shape
from engine.frontend.ops.operands import (
    Operand,
    along,
    axis,
    broadcast_shapes,
    require_in_range,
    unwrap,
    with_gradient,
    wrap,
    wrap_like,
)
from engine.graph import movement, primitives
from engine.graph.movement import expand, replaced, reshape
from engine.graph.node import Node, const, grad_mode, iota, where
from engine.graph.primitives import call

if TYPE_CHECKING:
    from engine.frontend.tensor import Tensor

_COMBINATIONS = {"sum": Op.ADD, "mean": Op.ADD, "prod": Op.MUL, "amax": Op.MAX, "amin": Op.MIN}


def _indices(dim: int, index: Node) -> list[Node | int]:
    return [index if d == dim else d for d in range(index.ndim)]


def gather_along(x: Node, dim: int, index: Node) -> Node:
    """`index` is in range, and has the shape of `x` outside `dim`."""
    return primitives.gather(x, _indices(dim, index))


def scatter_along(base: Node, dim: int, index: Node, values: Node, combine: Op | None) -> Node:
    """`index` is in range, and has the shape of `values`, which outside `dim` fits in `base`."""
    if base.dtype is bool_ and combine:
        logical = Op.MAX if combine in (Op.ADD, Op.MAX) else Op.MIN
        return scatter_along(base.cast(uint8), dim, index, values.cast(uint8), logical).cast(bool_)
    indices = _indices(dim, index)
    for d, size in enumerate(index.shape):
        if d != dim and size != base.shape[d]:
            indices[d] = iota(index.shape, d, index.device)
    return primitives.scatter(base, indices, values, combine)


def checked(index: Tensor, size: int, wrap: bool = False) -> Node:
    """An index tensor as a node in range, with one dimension if it has none."""
    node = along(index, 0)[0]
    if node.dtype not in (int32, int64) and node.numel:
        raise ShapeError(f"indices must be int64 or int32, not {node.dtype}; use .long()")
    return checks.checked(node, size, wrap)


def _require_fit(index: Node, x: Node, name: str, free: int | None = None) -> None:
    sizes = enumerate(zip(index.shape, x.shape, strict=False))
    if index.ndim != x.ndim or any(mine > its for dim, (mine, its) in sizes if dim != free):
        outside = "" if free is None else f" outside dimension {free}"
        raise ShapeError(
            f"the index {list(index.shape)} needs as many dimensions as {name} {list(x.shape)}, "
            f"and none larger{outside}"
        )


def _cropped(x: Node, like: Node, free: int | None = None) -> Node:
    for dim, size in enumerate(like.shape):
        x = x if dim == free else movement.take(x, dim, 0, size)
    return x


def gather(input: Tensor, dim: int, index: Tensor) -> Tensor:
    x, dim = along(input, dim)
    if not unwrap(index).numel:  # PyTorch then asks nothing more of it
        return input.flatten()[:0].reshape(index._shape).clone()
    where_from = checked(index, x.shape[dim])
    _require_fit(where_from, x, "the input", dim)
    return wrap(reshape(gather_along(_cropped(x, where_from, dim), dim, where_from), index._shape))


def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        return gather(input.flatten(), 0, indices.flatten())
    x, dim = along(input, dim)
    index = checked(indices, x.shape[dim], wrap=True)
    if index.ndim != x.ndim:
        raise ShapeError(
            f"the indices need {x.ndim} dimensions, as the input has, not {index.ndim}"
        )
    common = broadcast_shapes(replaced(x.shape, dim, 1), index.shape)
    x = expand(x, replaced(common, dim, x.shape[dim]))
    return wrap(gather_along(x, dim, expand(index, common)))


def take(input: Tensor, index: Tensor) -> Tensor:
    x = unwrap(shape.flatten(input))
    return wrap(reshape(primitives.gather(x, [checked(index, x.numel, wrap=True)]), index._shape))


def _rows(x: Node, dim: int, index: Tensor, wrap: bool = False) -> Node:
    """A vector of positions along `dim`, repeated over the other dimensions of `x`."""
    if index.ndim > 1:
        raise ShapeError(f"the index must be a vector, but its shape is {list(index._shape)}")
    vector = checked(index, x.shape[dim], wrap)
    line = reshape(vector, replaced((1,) * x.ndim, dim, vector.numel))
    return expand(line, replaced(x.shape, dim, vector.numel))


def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    if isinstance(input, Cell) and input.ndim and (input._link or input._root is not None):
        input, index = map(wrap, arrays.rows_of(input, axis(dim, input.ndim), unwrap(index)))
    x, dim = along(input, dim)
    result = gather_along(x, dim, _rows(x, dim, index))
    return wrap(result if input.ndim else reshape(result, ()))


def _scattered(
    input: Tensor, dim: int, index: Tensor, src: Operand
) -> tuple[Node, int, Node, Node]:
    """The base, the dimension, the index, and values of the index's shape."""
    x, dim = along(input, dim)
    where_to = checked(index, x.shape[dim])
    _require_fit(where_to, x, "the input", dim)
    if not isinstance(src, Cell):
        require_in_range(src, x.dtype)
        return x, dim, where_to, creation.filled(src, where_to.shape, x.dtype, x.device)
    values = along(src, 0)[0]
    _require_fit(where_to, values, "the source")
    return x, dim, where_to, _cropped(values, where_to)


def scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Operand | None = None,
    *,
    value: Operand | None = None,
    reduce: str | None = None,
) -> Tensor:
    source = value if src is None else src
    if source is None or (src is not None and value is not None):
        raise TypeError("scatter takes either src or value")
    combinations = {None: None, "add": Op.ADD, "multiply": Op.MUL}
    if reduce not in combinations:
        raise ShapeError(f'reduce is {reduce!r}; use "add" or "multiply", or scatter_reduce')
    result = scatter_along(*_scattered(input, dim, index, source), combinations[reduce])
    return wrap(reshape(result, input._shape))


def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return scatter(input, dim, index, src, reduce="add")


def _scatter_extreme(x: Node, dim: int, index: Node, values: Node, combine: Op) -> Node:
    """The gradient is shared evenly among the values that tie for an extreme."""
    best = scatter_along(x.detach(), dim, index, values.detach(), combine)
    if not (x.requires_grad or values.requires_grad):
        return best
    kept = x.eq(best)
    won = values.eq(gather_along(_cropped(best, index, dim), dim, index))
    ties = scatter_along(kept.cast(x.dtype), dim, index, won.cast(x.dtype), Op.ADD)
    shared = scatter_along(where(kept, x, 0), dim, index, where(won, values, 0), Op.ADD) / ties
    return with_gradient("scatter_reduce", shared, best, lambda g, x, y: g)


def _scatter_product(x: Node, dim: int, index: Node, values: Node, combine: Op) -> Node:
    """Each factor's slope is the product of the others, which holds at zeros too."""
    product = scatter_along(x.detach(), dim, index, values.detach(), combine)

    def backward(gradients: list[Node | None]) -> list[Node | None]:
        if grad_mode.enabled:
            raise GradientError("a scattered product has first-order gradients only")
        counts = [each.eq(0).cast(int64) for each in (x, values)]
        factors = [where(each.eq(0), 1, each) for each in (x, values)]
        zeros = scatter_along(counts[0], dim, index, counts[1], Op.ADD)
        assert gradients[0] is not None
        scaled = gradients[0] * scatter_along(factors[0], dim, index, factors[1], combine)
        met, share = (gather_along(_cropped(y, index, dim), dim, index) for y in (zeros, scaled))
        return [
            where(zeros.eq(counts[0]), scaled / factors[0], 0),
            where(met.eq(counts[1]), share / factors[1], 0),
        ]

    is_tracked = x.requires_grad or values.requires_grad
    return call("scatter_reduce", [x, values], [product], backward)[0] if is_tracked else product


def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    if reduce not in _COMBINATIONS:
        raise ShapeError(f"reduce is {reduce!r}; use one of {', '.join(_COMBINATIONS)}")
    combine = _COMBINATIONS[reduce]
    x, dim, where_to, values = _scattered(input, dim, index, src)
    if not include_self:
        x = scatter_along(x, dim, where_to, values.full_like(neutral(combine, x.dtype)), None)
    others = _scatter_product if combine is Op.MUL else _scatter_extreme
    scatterer = scatter_along if combine is Op.ADD else others
    result = wrap(reshape(scatterer(x, dim, where_to, values, combine), input._shape))
    if reduce != "mean":
        return result
    own = const(include_self, x.shape, int64, x.device)
    counts = scatter_along(own, dim, where_to, where_to.full_like(1), Op.ADD)
    divisor = wrap(reshape(counts, input._shape)).clamp(min=1)
    return result / divisor if result.is_floating_point() else (result // divisor).to(input._dtype)


def _write_rows(
    input: Tensor, dim: int, index: Tensor, source: Tensor, combine: Op | None
) -> Tensor:
    x, dim = along(input, dim)
    rows, values = _rows(x, dim, index), along(source, 0)[0]
    if values.shape != rows.shape:
        raise ShapeError(f"the source must have shape {list(rows.shape)}, not {list(values.shape)}")
    return wrap(reshape(scatter_along(x, dim, rows, values, combine), input._shape))


def index_add(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1
) -> Tensor:
    return _write_rows(input, dim, index, source if alpha == 1 else source * alpha, Op.ADD)


def index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _write_rows(input, dim, index, source, None)


def index_fill(input: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    x, dim = along(input, axis(dim, input.ndim))
    hits = checked(index.flatten(), x.shape[dim], wrap=True)
    none = const(False, (x.shape[dim],), bool_, x.device)
    chosen = primitives.scatter(none, [hits], const(True, hits.shape, bool_, hits.device))
    mask = expand(reshape(chosen, replaced((1,) * x.ndim, dim, x.shape[dim])), x.shape)
    filling = creation.filled(value, x.shape, x.dtype, x.device)
    return wrap_like(reshape(where(mask, filling, x), input._shape), input)


def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """It reads the largest value, so `jit` refuses it; there, use `index_add` on zeros."""
    if input.ndim != 1 or not input._dtype.is_integer or minlength < 0:
        raise ShapeError("bincount takes a vector of integers, and a minlength of 0 or more")
    size = max(int(input.max()) + 1 if input.numel() else 0, minlength)
    if weights is None:
        weights = creation.ones_like(input, dtype=int64)
    elif weights._dtype is not float32:
        weights = weights.to(float64)
    return index_add(weights.new_zeros(size), 0, input.long(), weights)

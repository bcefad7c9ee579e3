"""New tensors made by joining, repeating, rotating or masking others, with no arithmetic."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from engine.base.dtypes import int64, promote_types
from engine.base.errors import ShapeError
from engine.base.requirements import Requirement
from engine.frontend import strides
from engine.frontend.cell import Cell
from engine.frontend.checks import required
from engine.frontend.ops import selection, shape, sorting
from engine.frontend.ops.operands import (
    axes,
    axis,
    integers,
    numpy_spellings,
    positions,
    unwrap,
    wrap,
    wrap_like,
)
from engine.frontend.ops.runs import gathered_runs
from engine.frontend.recorded import recorded
from engine.graph import movement
from engine.graph.movement import concatenate, expand, replaced, reshape, take
from engine.graph.node import Node, iota, same_device, where

if TYPE_CHECKING:
    from engine.frontend.tensor import Tensor

_MANY = 16  # parts, from which one gather is cheaper than a choice among them


def _joined(name: str, parts: Sequence[Node], dim: int) -> Tensor:
    if not parts or not all(part.ndim for part in parts):
        raise ShapeError(f"{name} needs one or more tensors, none of them 0-d; stack joins those")
    same_device(*parts)
    dtype = functools.reduce(promote_types, (part.dtype for part in parts))
    first = next((part for part in parts if part.shape != (0,)), parts[0])
    empty = replaced(first.shape, dim := axis(dim, first.ndim), 0)  # [] joins with any shape
    parts = [reshape(part, empty) if part.shape == (0,) else part for part in parts]
    for part in parts:
        if part.ndim != first.ndim or replaced(part.shape, dim) != replaced(first.shape, dim):
            raise ShapeError(
                f"{name} needs sizes that match outside dimension {dim}, "
                f"but got {list(first.shape)} and {list(part.shape)}"
            )
    parts = [part for part in parts if part.shape[dim] or part.requires_grad] or [first]
    return wrap(concatenate([part.cast(dtype) for part in parts], dim))


@numpy_spellings
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    result = _joined("cat", [unwrap(tensor) for tensor in tensors], dim)
    if all(strides.is_channels_last(tensor._shape, tensor._strides) for tensor in tensors):
        result._strides = strides.channels_last(result._shape)
    return result


@numpy_spellings
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    parts = [unwrap(tensor) for tensor in tensors]
    shapes = list(dict.fromkeys(part.shape for part in parts))
    if len(shapes) != 1:
        raise ShapeError(f"stack needs tensors of one shape, but got {[list(s) for s in shapes]}")
    dim = axis(dim, parts[0].ndim + 1)
    if len(parts) >= _MANY and (runs := gathered_runs(parts)):
        return wrap(movement.move_dim(runs, 0, dim))
    layer = (*shapes[0][:dim], 1, *shapes[0][dim:])
    return _joined("stack", [reshape(part, layer) for part in parts], dim)


def hstack(tensors: Sequence[Tensor]) -> Tensor:
    parts = [shape.atleast_1d(tensor) for tensor in tensors]
    return cat(parts, 1 if parts and parts[0].ndim > 1 else 0)


def vstack(tensors: Sequence[Tensor]) -> Tensor:
    return cat([shape.atleast_2d(tensor) for tensor in tensors])


def flip(input: Tensor, *dimensions: Any, dims: Sequence[int] | None = None) -> Tensor:
    x, given = unwrap(input), integers(dimensions if dims is None else [dims])
    flipped = functools.reduce(movement.flip, axes(given, x.ndim) if given else (), x)
    return wrap_like(flipped, input)


def fliplr(input: Tensor) -> Tensor:
    return flip(input, 1)


def flipud(input: Tensor) -> Tensor:
    return flip(input, 0)


def rot90(input: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    first, second = axes(dims, input.ndim)
    flipped = flip(input, ((), (second,), (first, second), (first,))[k % 4])
    return shape.transpose(flipped, first, second) if k % 2 else flipped


@recorded
def roll(
    input: Tensor, shifts: int | Sequence[int], dims: int | Sequence[int] | None = None
) -> Tensor:
    x, amounts = unwrap(input), integers([shifts])
    chosen = () if dims is None else integers([dims])
    if not chosen:
        x, chosen = reshape(x, (x.numel,)), (0,)
    if len(amounts) != len(chosen):
        raise ShapeError(f"roll needs one shift for each dimension, but got {shifts} and {dims}")
    for amount, given in zip(amounts, chosen, strict=True):
        dim = axis(given, x.ndim)
        if x.numel > 1 and (shift := amount % x.shape[dim]):
            rest = x.shape[dim] - shift
            x = concatenate([take(x, dim, rest, shift), take(x, dim, 0, rest)], dim)
    return wrap(reshape(x, input._shape))


def repeat(input: Tensor, *repeats: Any) -> Tensor:
    x, counts = unwrap(input), integers(repeats)
    if len(counts) < x.ndim or min(counts, default=0) < 0:
        raise ShapeError(f"repeat needs {x.ndim} or more counts, none negative, not {list(counts)}")
    pairs = list(zip(counts, (1,) * (len(counts) - x.ndim) + x.shape, strict=True))
    x = reshape(x, [n for _, size in pairs for n in (1, size)])
    x = expand(x, [n for pair in pairs for n in pair])
    return wrap(reshape(x, [math.prod(pair) for pair in pairs]))


def tile(input: Tensor, *counts: Any, dims: Sequence[int] | None = None) -> Tensor:
    given = integers(counts if dims is None else dims)
    return repeat(input, (1,) * (input.ndim - len(given)) + given)


def repeat_interleave(
    input: Tensor, repeats: int | Tensor, dim: int | None = None, *, output_size: int | None = None
) -> Tensor:
    """With a tensor of counts it reads their sum, unless `output_size` gives it."""
    if dim is None:
        input, dim = shape.flatten(input), 0
    x, dim = unwrap(input), axis(dim, input.ndim)
    size = x.shape[dim]
    if isinstance(repeats, Cell):
        counts = wrap(expand(repeats._node.cast(int64), (size,)))
        if output_size is None:
            if (counts < 0).any():
                raise ShapeError("repeat_interleave cannot repeat a negative number of times")
            output_size = int(counts.sum())
        else:
            is_sound = (counts >= 0) & (counts.sum() == output_size)
            counts = wrap(required(counts._node, is_sound._node, Requirement.REPEATS))
        slots = wrap(iota((output_size,), 0, x.device))
        sources = sorting.searchsorted(counts.cumsum(0), slots, right=True)
        return selection.index_select(input, dim, sources)
    copies = expand(
        reshape(x, replaced(x.shape, dim, size, 1)), replaced(x.shape, dim, size, repeats)
    )
    return wrap(reshape(copies, replaced(x.shape, dim, size * repeats)))


def _above_diagonal(x: Node) -> Node:
    """How far above the main diagonal of its matrix each element lies."""
    if x.ndim < 2:
        raise ShapeError(f"expected a matrix or a batch of them, but the shape is {list(x.shape)}")
    return positions(x, x.ndim - 1) - positions(x, x.ndim - 2)


def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    x = unwrap(input)
    return wrap(where(_above_diagonal(x) <= diagonal, x, 0))


def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    x = unwrap(input)
    return wrap(where(_above_diagonal(x) >= diagonal, x, 0))


def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    x = unwrap(shape.atleast_1d(input))
    x = movement.pad(x, x.ndim - 1, max(-offset, 0), max(offset, 0))
    rows = expand(reshape(x, (*x.shape, 1)), (*x.shape, x.shape[-1]))
    matrices = wrap(where(_above_diagonal(rows).eq(offset), rows, 0))
    return shape.movedim(matrices, (-2, -1), (dim1, dim2))


def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    if input.ndim not in (1, 2):
        raise ShapeError(f"diag takes a vector or a matrix, but the shape is {list(input._shape)}")
    if input.ndim == 1:
        return diag_embed(input, diagonal)
    return shape.diagonal(input, diagonal).clone()

"""Tensors that are put together from others, or cut from them, by the basic views and joins."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from engine.base.dtypes import int64
from engine.base.errors import ShapeError
from engine.frontend.attributes import memory_format
from engine.frontend.cell import Cell
from engine.frontend.ops import creation, joining, shape
from engine.frontend.ops.operands import (
    Operand,
    axis,
    broadcast_shapes,
    integers,
)

if TYPE_CHECKING:
    from engine.frontend.tensor import Tensor


def atleast_3d(*tensors: Any) -> Any:
    if len(tensors) > 1 or not isinstance(input := tensors[0], Cell):
        return tuple(map(atleast_3d, tensors if len(tensors) > 1 else tensors[0]))
    return input if tensors[0].ndim > 2 else shape.atleast_2d(tensors[0]).unsqueeze(2)


def dstack(tensors: Sequence[Tensor]) -> Tensor:
    return joining.cat([atleast_3d(x) for x in tensors], 2)


def column_stack(tensors: Sequence[Tensor]) -> Tensor:
    return joining.hstack([x if x.ndim > 1 else x.reshape(x.numel(), 1) for x in tensors])


def _split_evenly(
    input: Tensor, parts: int | Sequence[int], dim: int, least: int
) -> tuple[Tensor, ...]:
    if input.ndim < least or (isinstance(parts, int) and (parts < 1 or input._shape[dim] % parts)):
        raise ShapeError(f"cannot split {list(input._shape)} evenly by {parts} at dimension {dim}")
    return shape.tensor_split(input, parts, dim)


def hsplit(input: Tensor, indices_or_sections: int | Sequence[int]) -> tuple[Tensor, ...]:
    return _split_evenly(input, indices_or_sections, int(input.ndim > 1), 1)


def vsplit(input: Tensor, indices_or_sections: int | Sequence[int]) -> tuple[Tensor, ...]:
    return _split_evenly(input, indices_or_sections, 0, 2)


def dsplit(input: Tensor, indices_or_sections: int | Sequence[int]) -> tuple[Tensor, ...]:
    return _split_evenly(input, indices_or_sections, 2, 3)


def split_with_sizes(input: Tensor, split_sizes: Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    return shape.split(input, split_sizes, dim)


def block_diag(*tensors: Tensor) -> Tensor:
    blocks = [shape.atleast_2d(x) for x in tensors]
    if not blocks or any(x.ndim > 2 for x in blocks):
        raise ShapeError("block_diag takes one or more tensors of up to two dimensions")
    width, before, rows = sum(x._shape[1] for x in blocks), 0, []
    for x in blocks:
        height, after = x._shape[0], width - before - x._shape[1]
        rows.append(joining.cat([x.new_zeros(height, before), x, x.new_zeros(height, after)], 1))
        before += x._shape[1]
    return joining.cat(rows)


def diagflat(input: Tensor, offset: int = 0) -> Tensor:
    return joining.diag(input.flatten(), offset)


def cartesian_prod(*tensors: Tensor) -> Tensor:
    if any(x.ndim != 1 for x in tensors):
        raise ShapeError(f"cartesian_prod takes vectors, not {[list(x._shape) for x in tensors]}")
    grids = [x.flatten() for x in shape.meshgrid(*tensors)]
    return joining.stack(grids, 1) if len(grids) > 1 else tensors[0]


def combinations(input: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor:
    if input.ndim != 1 or r < 0:
        raise ShapeError(f"combinations takes a vector and r >= 0, not {list(input._shape)}, {r}")
    choose = itertools.combinations_with_replacement if with_replacement else itertools.combinations
    places = creation.tensor(list(choose(range(len(input)), r)), dtype=int64, device=input._device)
    return input[places.reshape(len(places), r)] if r else input.new_empty(0)


def _replaced(input: Tensor, src: Tensor, part: Callable[[Tensor], Tensor]) -> Tensor:
    if (target := part(result := input.clone()))._shape != src._shape:
        raise ShapeError(f"src must have shape {list(target._shape)}, not {list(src._shape)}")
    target.copy_(src)
    return result


def select_scatter(input: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    return _replaced(input, src, lambda x: x.select(dim, index))


def slice_scatter(
    input: Tensor,
    src: Tensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Tensor:
    key = (*[slice(None)] * axis(dim, input.ndim), slice(start, end, step))
    return _replaced(input, src, lambda x: x[key])


def diagonal_scatter(
    input: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    return _replaced(input, src, lambda x: x.diagonal(offset, dim1, dim2))


def fill(input: Tensor, value: Operand) -> Tensor:
    return input.clone().fill_(value)


def sum_to_size(input: Tensor, *size: Any) -> Tensor:
    """The sum over the dimensions along which `size` broadcasts to the input's shape."""
    if broadcast_shapes(sizes := integers(size), input._shape) != input._shape:
        raise ShapeError(f"{list(sizes)} does not broadcast to {list(input._shape)}")
    padded = (1,) * (input.ndim - len(sizes)) + sizes
    dims = [
        dim
        for dim, n in enumerate(padded)
        if n != input._shape[dim] or dim < input.ndim - len(sizes)
    ]
    return input.sum(dims, keepdim=True).reshape(sizes) if dims else input


def _copying(view: Callable[..., Any]) -> Callable[..., Any]:
    def copy(*args: Any, **kwargs: Any) -> Any:
        result = view(*args, **kwargs)
        return tuple(map(_dense, result)) if isinstance(result, tuple) else _dense(result)

    return copy


def _dense(input: Tensor) -> Tensor:
    return input.clone(memory_format=memory_format.contiguous_format)


expand_copy, narrow_copy = _copying(shape.expand), _copying(shape.narrow)
permute_copy, transpose_copy = _copying(shape.permute), _copying(shape.transpose)
squeeze_copy, unsqueeze_copy = _copying(shape.squeeze), _copying(shape.unsqueeze)
diagonal_copy, unfold_copy = _copying(shape.diagonal), _copying(shape.unfold)
view_copy, unbind_copy, t_copy = _copying(shape.view), _copying(shape.unbind), _copying(shape.t)
split_with_sizes_copy = _copying(split_with_sizes)

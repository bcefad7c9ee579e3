"""Tensors of indices, and writes at indices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from engine.base.dtypes import DType, int64
from engine.base.errors import ShapeError
from engine.frontend.attributes import DeviceLike
from engine.frontend.ops import creation, joining, shape, sorting
from engine.frontend.ops.operands import (
    axis,
)

if TYPE_CHECKING:
    from engine.frontend.tensor import Tensor


def _triangle(
    row: int,
    col: int,
    first: Sequence[int],
    counts: Sequence[int],
    dtype: DType,
    device: DeviceLike,
) -> Tensor:
    """Row r has `counts[r]` columns from `first[r]` on."""
    if min(row, col) < 0:
        raise ShapeError(f"a matrix cannot have {row} rows and {col} columns")
    total, sizes = sum(counts), creation.tensor(counts, dtype=int64, device=device)
    places, ends = creation.arange(total, device=device), sizes.cumsum(0)
    rows = sorting.searchsorted(ends, places, right=True)
    shifts = creation.tensor(first, dtype=int64, device=device) - ends + sizes
    return joining.stack([rows, places + shifts[rows]]).to(dtype)


def tril_indices(
    row: int, col: int, offset: int = 0, *, dtype: DType = int64, device: DeviceLike = None
) -> Tensor:
    counts = [min(max(r + offset + 1, 0), col) for r in range(row)]
    return _triangle(row, col, [0] * row, counts, dtype, device)


def triu_indices(
    row: int, col: int, offset: int = 0, *, dtype: DType = int64, device: DeviceLike = None
) -> Tensor:
    first = [min(max(r + offset, 0), col) for r in range(row)]
    return _triangle(row, col, first, [col - n for n in first], dtype, device)


def unravel_index(indices: Tensor, shape: int | Sequence[int]) -> tuple[Tensor, ...]:
    sizes = (shape,) if isinstance(shape, int) else tuple(shape)
    if not indices._dtype.is_integer:
        raise ShapeError(f"unravel_index expects integers, but got {indices._dtype}")
    return tuple(indices.long() // math.prod(sizes[n + 1 :]) % size for n, size in enumerate(sizes))


def put(input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    """Write at indices into the flattened input."""
    if index.numel() != source.numel():
        raise ShapeError(f"{index.numel()} indices need as many values, not {source.numel()}")
    flat = input.flatten().index_put((index.flatten(),), source.flatten(), accumulate)
    return flat.reshape(input._shape)


def index_reduce(
    input: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: str,
    *,
    include_self: bool = True,
) -> Tensor:
    rows, dim = shape.atleast_1d(source), axis(dim, input.ndim)
    if index.numel() != rows._shape[dim]:
        raise ShapeError(f"{rows._shape[dim]} slices need as many indices, not {index.numel()}")
    spread = index.reshape(index.numel(), *[1] * (rows.ndim - dim - 1)).expand(rows._shape)
    return input.scatter_reduce(dim, spread, rows, reduce, include_self=include_self)


def nonzero_static(input: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    """As `nonzero`, cut or filled to `size` rows. It reads no count, so `jit` takes it."""
    ends = (input != 0).flatten().cumsum(0)
    found = sorting.searchsorted(ends, creation.arange(size, device=input._device), right=True)
    if not input.ndim or not input.numel():
        return found.new_full((size, input.ndim), fill_value)
    places = joining.stack(unravel_index(found, input._shape), 1)
    return places.where((found < input.numel()).unsqueeze(1), fill_value)

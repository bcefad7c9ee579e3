"""Sorting, and what builds on it: top-k, search and unique values. Every sort is stable."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from engine.base.dtypes import bool_, int32, int64, uint8
from engine.base.errors import OutOfRangeError, ShapeError
from engine.base.opcodes import Op
from engine.frontend.cell import Cell
from engine.frontend.ops import creation, indexing
from engine.frontend.ops.operands import (
    Operand,
    ValuesAndIndices,
    along,
    numpy_spellings,
    result_type,
    unwrap,
    wrap,
    wrap_like,
)
from engine.frontend.ops.selection import gather_along
from engine.graph import primitives
from engine.graph.movement import reshape, take
from engine.graph.node import Node, apply, const, where

if TYPE_CHECKING:
    from engine.frontend.tensor import Tensor


def _order(x: Node, dim: int, descending: bool) -> Node:
    keys = x.cast(uint8) if x.dtype is bool_ else x.detach()
    return primitives.argsort(keys, dim, descending)


def _arranged(input: Tensor, x: Node, dim: int, order: Node, *model: Tensor) -> ValuesAndIndices:
    shape = order.shape if input.ndim else ()
    parts = gather_along(x, dim, order), order
    return ValuesAndIndices(*(wrap_like(reshape(part, shape), *model) for part in parts))


@numpy_spellings
def sort(
    input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False
) -> ValuesAndIndices:
    x, dim = along(input, dim)
    return _arranged(input, x, dim, _order(x, dim, descending), input)


@numpy_spellings
def argsort(
    input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False
) -> Tensor:
    x, dim = along(input, dim)
    return wrap(reshape(_order(x, dim, descending), input._shape))


def topk(
    input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> ValuesAndIndices:
    x, dim = along(input, dim)
    if not 0 <= k <= x.shape[dim]:
        raise OutOfRangeError(f"k is {k}; expected one from 0 to {x.shape[dim]}")
    if k == 1 and largest:  # for the smallest, NaN would win the reduction but lose the sort
        best: ValuesAndIndices = input.max(dim, keepdim=True)
        return best
    return _arranged(input, x, dim, take(_order(x, dim, largest), dim, 0, k))


def searchsorted(
    sorted_sequence: Tensor,
    input: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """A binary search, which settles one bit of each position at a time."""
    if sorter is not None:
        sorted_sequence = sorted_sequence.gather(-1, sorter)
    if side not in (None, "left", "right") or (right and side == "left"):
        raise ShapeError(f'side is {side!r} and right is {right}; use side="left" or "right"')
    dtype = result_type(sorted_sequence, input)
    if not isinstance(input, Cell):
        input = creation.full((), input, dtype=dtype, device=sorted_sequence._device)
    edges, values = (unwrap(part).detach().cast(dtype) for part in (sorted_sequence, input))
    if edges.ndim == 1:
        values = reshape(values, (values.numel,))
    elif not edges.ndim or edges.shape[:-1] != values.shape[:-1]:
        raise ShapeError(
            f"the sorted sequence {list(edges.shape)} must be a vector, or match the values "
            f"{list(values.shape)} in all but the last dimension"
        )
    size = edges.shape[-1]
    passed = const(0, values.shape, int64, values.device)
    for bit in reversed(range(size.bit_length())):
        further = apply(Op.MIN, passed + (1 << bit), size)
        edge = gather_along(edges, edges.ndim - 1, further - 1)
        stops = edge > values if right or side == "right" else edge >= values
        passed = where(stops, passed, further)
    return wrap(reshape(passed.cast(int32 if out_int32 else int64), input._shape))


def bucketize(
    input: Operand, boundaries: Tensor, *, out_int32: bool = False, right: bool = False
) -> Tensor:
    return searchsorted(boundaries, input, out_int32=out_int32, right=right)


def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """The distinct values, or slices along `dim`, in order. It reads how many there are, so `jit`
    refuses it."""
    items = input.detach().flatten() if dim is None else input.detach().movedim(dim, 0)
    rows = items.reshape(len(items), math.prod(items._shape[1:]))
    order = creation.arange(len(rows), device=input._device)
    for column in reversed(range(rows._shape[1])):  # stable sorts, from the last key to the first
        order = order[argsort(rows[:, column][order])]
    rows, starts = rows[order], creation.ones_like(order, dtype=bool_)
    starts[1:] = (rows[1:] != rows[:-1]).any(1)
    (firsts,) = indexing.nonzero(starts, as_tuple=True)
    results = [items[order[firsts]].movedim(0, dim or 0)]
    if return_inverse:
        inverse = order.scatter(0, order, starts.cumsum(0) - 1)
        results.append(inverse.reshape(input._shape) if dim is None else inverse)
    if return_counts:
        results.append(firsts.diff(append=firsts.new_full((1,), len(rows))))
    return results[0] if len(results) == 1 else tuple(results)

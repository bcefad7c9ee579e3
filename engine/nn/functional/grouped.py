"""The grouped product of a mixture of experts, as PyTorch's `grouped_mm`."""

from __future__ import annotations

from engine.base.dtypes import DType, int32, int64, promote_types
from engine.base.errors import ShapeError
from engine.base.opcodes import Op
from engine.base.requirements import Requirement
from engine.frontend.checks import required
from engine.frontend.ops.operands import wrap
from engine.frontend.ops.precision import lower_precision
from engine.frontend.tensor import Tensor
from engine.graph.grouped import by_rows, over_rows
from engine.graph.movement import expand, permute, reshape, take
from engine.graph.node import Node, apply, iota, same_device, where
from engine.graph.primitives import reduce
from engine.nn.functional.dense import integer_indices
from engine.nn.functional.operands import floating, select, spread

_NAME = "grouped_mm"


def group_bounds(offs: Tensor, groups: int | None, rows: Node) -> Node:
    """See `graph.grouped`. Whatever the check finds, no kernel is led outside the rows."""
    ends, count = integer_indices(offs, f"{_NAME}'s offs").cast(int64), rows.shape[0]
    same_device(rows, ends)
    if ends.ndim != 1 or groups not in (None, ends.numel):
        raise ShapeError(
            f"offs has shape {list(ends.shape)}; give the end of each of the "
            f"{'' if groups is None else f'{groups} '}groups, as counts.cumsum(0) does"
        )
    rises = (take(ends, 0, -1, ends.numel) <= ends) & (ends <= count)
    bounds = take(required(ends, rises, Requirement.OFFSETS), 0, -1, ends.numel + 1)
    return apply(Op.MIN, apply(Op.MAX, bounds, 0), count).cast(int32)


def add_group_bias(y: Node, bias: Tensor | None, bounds: Node) -> Node:
    """To each row [rows, columns] that has a group, that group's row of the bias."""
    if bias is None:
        return y
    rows, groups = y.shape[0], bounds.numel - 1
    table = expand(floating(bias, _NAME).cast(y.dtype), (groups, y.shape[1]))
    ends = expand(take(bounds, 0, 1, groups), (rows, groups))
    passed = (ends <= iota(ends.shape, 0, y.device, int32)).cast(int64)
    group = reshape(reduce(passed, Op.ADD, [1]), (rows,))
    own = select(table, 0, apply(Op.MIN, group, groups - 1))
    return y + where(spread(group < groups, 0, y.shape), own, 0)


def grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    *,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: DType | None = None,
) -> Tensor:
    """A product for each group. `offs` has where each ends, and may change with no new compile.

    | mat_a | mat_b | `offs` cuts | result | bias |
    | [M, K] | [G, K, N] | M | [M, N] | [G, N] |
    | [G, M, K] | [K, N] | N | [M, N] | [G, M] |
    | [M, K] | [K, N] | K | [G, M, N] | [G, N] |
    | [G, M, K] | [G, K, N] | nothing | [G, M, N] | [G, N] |

    What lies past the last group is never read, and gives zeros.
    """
    a, b = lower_precision(*(floating(x, _NAME) for x in (mat_a, mat_b)))
    same_device(a, b)
    ranks = a.ndim, b.ndim
    fits = set(ranks) <= {2, 3} and a.dtype is b.dtype and a.shape[-1] == b.shape[-2]
    if (
        not fits
        or (offs is None) != (ranks == (3, 3))
        or (offs is None and a.shape[0] != b.shape[0])
    ):
        raise ShapeError(
            f"{_NAME} expects two operands of one dtype that can be multiplied, each one matrix or "
            "one for each group, and offs unless both are the latter; but got "
            f"{a.dtype} {list(a.shape)}, {b.dtype} {list(b.shape)} and "
            f"{'no offs' if offs is None else 'offs'}"
        )
    dtype = out_dtype or a.dtype
    a, b = (x.cast(promote_types(x.dtype, dtype)) for x in (a, b))
    if offs is not None and 3 in ranks:
        rows, matrices = (a, b) if a.ndim == 2 else (permute(b, (1, 0)), permute(a, (0, 2, 1)))
        bounds = group_bounds(offs, matrices.shape[0], rows)
        y = add_group_bias(by_rows(rows, matrices, bounds), bias, bounds)
        return wrap((y if a.ndim == 2 else permute(y, (1, 0))).cast(dtype))
    if offs is None:
        y = (wrap(a) @ wrap(b))._node
    else:
        y = over_rows(permute(a, (1, 0)), b, group_bounds(offs, None, b))
    if bias is not None:
        table = expand(floating(bias, _NAME).cast(y.dtype), (y.shape[0], y.shape[2]))
        y += expand(reshape(table, (y.shape[0], 1, y.shape[2])), y.shape)
    return wrap(y.cast(dtype))

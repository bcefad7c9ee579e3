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


def in_parts(rows: Node) -> Node:
    return rows if rows.ndim == 3 else reshape(rows, (1, *rows.shape))


def for_each_part(matrices: Node, bounds: Node) -> Node:
    return expand(matrices, (bounds.shape[0], *matrices.shape))


def group_bounds(offs: Tensor, groups: int | None, rows: Node) -> Node:
    """See `graph.grouped`. Whatever the check finds, no kernel is led outside the rows."""
    ends, (*parts, count, _) = integer_indices(offs, f"{_NAME}'s offs").cast(int64), rows.shape
    same_device(rows, ends)
    if (
        not ends.ndim
        or list(ends.shape) != [*parts, groups or ends.shape[-1]]
        or not ends.shape[-1]
    ):
        raise ShapeError(
            f"offs has shape {list(ends.shape)}; give the end of each of the "
            f"{f'{groups} ' * bool(groups)}groups{' in each part' * len(parts)}, as "
            "counts.cumsum(-1) does"
        )
    ends = ends if parts else reshape(ends, (1, ends.numel))
    rises = (take(ends, 1, -1, ends.shape[1]) <= ends) & (ends <= count)
    bounds = take(required(ends, rises, Requirement.OFFSETS), 1, -1, ends.shape[1] + 1)
    return apply(Op.MIN, apply(Op.MAX, bounds, 0), count).cast(int32)


def add_group_bias(y: Node, bias: Tensor | None, bounds: Node) -> Node:
    """To each row of [parts, rows, columns] that has a group, that group's row of the bias."""
    if bias is None:
        return y
    (parts, rows, columns), groups = y.shape, bounds.shape[1] - 1
    table = floating(bias, _NAME).cast(y.dtype)
    ends = expand(reshape(take(bounds, 1, 1, groups), (parts, 1, groups)), (parts, rows, groups))
    passed = (ends <= iota(ends.shape, 1, y.device, int32)).cast(int64)
    group = reshape(reduce(passed, Op.ADD, [2]), (parts, rows))
    last = apply(Op.MIN, group, groups - 1)
    if table.ndim == 3:  # each part has its own
        own = wrap(table).take_along_dim(wrap(last)[..., None], 1)._node
    else:
        own = select(expand(table, (groups, columns)), 0, last)
    return y + where(spread(group < groups, 0, y.shape), own, 0)


# Not `recorded`: the gradient's rule must see whether the matrices are a transposed view.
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

    What lies past the last group is never read, and gives zeros. Beyond PyTorch, `mat_a` [P, M, K]
    with `offs` [P, G] is P parts of the first form, which a group of devices can share out.
    Each part may have its own `mat_b` [P, G, K, N] and `bias` [P, G, N].
    """
    a, b = lower_precision(*(floating(x, _NAME) for x in (mat_a, mat_b)))
    same_device(a, b)
    ranks = a.ndim, b.ndim
    if ranks == (3, 4) and offs is not None and (a.shape[::2], a.dtype) == (b.shape[::2], b.dtype):
        bounds = group_bounds(offs, b.shape[1], a)
        wide = promote_types(a.dtype, out_dtype or a.dtype)
        y = by_rows(a.cast(wide), b.cast(wide), bounds)
        return wrap(add_group_bias(y, bias, bounds).cast(out_dtype or a.dtype))
    has_parts = ranks == (3, 3) and offs is not None and offs.ndim == 2
    is_batch = ranks == (3, 3) and not has_parts
    fits = set(ranks) <= {2, 3} and a.dtype is b.dtype and a.shape[-1] == b.shape[-2]
    if not fits or (offs is None) != is_batch or (is_batch and a.shape[0] != b.shape[0]):
        raise ShapeError(
            f"{_NAME} expects two operands of one dtype that can be multiplied, each one matrix or "
            "one for each group, and offs unless both are the latter; but got "
            f"{a.dtype} {list(a.shape)}, {b.dtype} {list(b.shape)} and "
            f"{'no offs' if offs is None else 'offs'}"
        )
    dtype = out_dtype or a.dtype
    a, b = (x.cast(promote_types(x.dtype, dtype)) for x in (a, b))
    if offs is not None and 3 in ranks:
        rows, matrices = (a, b) if b.ndim == 3 else (permute(b, (1, 0)), permute(a, (0, 2, 1)))
        bounds = group_bounds(offs, matrices.shape[0], rows)
        y = by_rows(in_parts(rows), for_each_part(matrices, bounds), bounds)
        y = reshape(add_group_bias(y, bias, bounds), (*rows.shape[:-1], y.shape[2]))
        return wrap((y if b.ndim == 3 else permute(y, (1, 0))).cast(dtype))
    if offs is None:
        y = (wrap(a) @ wrap(b))._node
    else:
        y = over_rows(in_parts(permute(a, (1, 0))), in_parts(b), group_bounds(offs, None, b))
        y = reshape(y, y.shape[1:])
    if bias is not None:
        table = expand(floating(bias, _NAME).cast(y.dtype), (y.shape[0], y.shape[2]))
        y += expand(reshape(table, (y.shape[0], 1, y.shape[2])), y.shape)
    return wrap(y.cast(dtype))

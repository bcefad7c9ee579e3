"""Scaled dot-product attention: flash kernels where they suit, or else a plain composition."""

from __future__ import annotations

import math
from collections.abc import Sequence

from engine.base.dtypes import DType, bool_, float64, widened
from engine.base.errors import ShapeError
from engine.base.opcodes import Op
from engine.frontend.ops.operands import broadcast_shapes, unwrap, wrap
from engine.frontend.ops.precision import lower_precision
from engine.frontend.tensor import Tensor
from engine.graph.attention import attend, attend_backward
from engine.graph.contraction import contract
from engine.graph.gradients import differentiate
from engine.graph.movement import expand, replaced, reshape
from engine.graph.node import Node, Shape, apply, const, grad_mode, iota, same_device, where
from engine.graph.primitives import call, reduce
from engine.kernels.attention.problem import MAX_FEATURES
from engine.nn.functional.dropouts import dropout
from engine.nn.functional.operands import floating, wide

_NAME = "scaled_dot_product_attention"


def _shared_heads(x: Node, heads: int) -> Node:
    """Keys or values with each head repeated for the query heads of its group."""
    shared = x.shape[1]
    single = reshape(x, replaced(x.shape, 1, shared, 1))
    repeated = expand(single, replaced(x.shape, 1, shared, heads // max(shared, 1)))
    return reshape(repeated, replaced(x.shape, 1, heads))


def _four_dimensional(x: Node) -> Node:
    return reshape(x, (math.prod(x.shape[:-3]), *(1, *x.shape)[-3:]))


def _batch_shape(operands: Sequence[Node], grouped: bool) -> tuple[Shape, Shape]:
    """The leading sizes of the query, and those of the key and the value."""
    query, key, value = operands
    error = ShapeError(
        f"{_NAME} expects a query [..., L, E], a key [..., S, E] and a value [..., S, V] of one "
        f"dtype, but got {', '.join(f'{x.dtype} {list(x.shape)}' for x in (query, key, value))}"
    )
    if min(query.ndim, key.ndim, value.ndim) < 2 or not query.dtype is key.dtype is value.dtype:
        raise error
    if query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise error
    shared = broadcast_shapes(key.shape[:-2], value.shape[:-2])
    if not grouped:
        return (shape := broadcast_shapes(query.shape[:-2], shared)), shape
    if query.ndim < 3 or not shared or not shared[-1] or query.shape[-3] % shared[-1]:
        raise ShapeError(
            "enable_gqa expects [..., heads, length, features] with the query's heads a multiple "
            f"of the others', but got {list(query.shape)} and {list(key.shape)}"
        )
    batch = broadcast_shapes(query.shape[:-3], shared[:-1])
    return (*batch, query.shape[-3]), (*batch, shared[-1])


def _bias(attn_mask: Tensor, shape: Shape, dtype: DType) -> Node:
    """The mask as numbers to add to the scores."""
    mask = unwrap(attn_mask)
    if mask.dtype is bool_:
        return expand(where(mask, const(0, mask.shape, dtype, mask.device), -math.inf), shape)
    if not mask.dtype.is_floating_point:
        raise ShapeError(f"attn_mask is {mask.dtype}; use bool (True attends) or floats to add")
    return expand(mask.cast(dtype), shape)


def _softmax(scores: Node) -> Node:
    """Along the last dimension. A row that is all -inf gives zeros, and no NaN in any gradient."""
    last = [scores.ndim - 1]
    peak = reduce(scores.detach(), Op.MAX, last)
    masked = peak.eq(-math.inf)
    weights = apply(Op.EXP, scores - expand(where(masked, 0, peak), scores.shape))
    return weights / expand(where(masked, 1, reduce(weights, Op.ADD, last)), scores.shape)


def _composed(operands: Sequence[Node], scale: float, causal: bool, dropout_p: float) -> Node:
    """Two contractions around a softmax, in float32 or wider. Operands are as for `attend`."""
    queries, keys, values, *bias = operands
    keys, values = (wide(_shared_heads(x, queries.shape[1])) for x in (keys, values))
    rows = dict(zip(("batch", "head", "query"), queries.shape, strict=False))
    pairs = {**rows, "key": keys.shape[2]}
    scores = contract(wide(queries), [*rows, "in"], keys, ["batch", "head", "key", "in"], pairs)
    scores = sum(bias, scores * scale)
    if causal:
        row, column = (iota(scores.shape, dim, scores.device) for dim in (2, 3))
        scores = where(column <= row, scores, -math.inf)
    weights = dropout(wrap(_softmax(scores)), dropout_p)._node
    result = {**rows, "out": values.shape[3]}
    y = contract(weights, list(pairs), values, ["batch", "head", "key", "out"], result)
    return y.cast(queries.dtype)


def _flash(operands: Sequence[Node], scale: float, causal: bool) -> Node:
    results, inputs = attend(operands, scale, causal), operands[:3]

    def backward(gradients: list[Node | None]) -> Sequence[Node | None]:
        (gradient,) = gradients
        assert gradient
        if not grad_mode.enabled:
            return attend_backward(results, gradient, operands, scale, causal)
        # A higher order is wanted. Aliases keep the paths apart where the inputs are one tensor.
        aliases = [x.derive(Op.RESHAPE, None, x.shape) for x in inputs]
        output = _composed([*aliases, *operands[3:]], scale, causal, 0.0)
        found = differentiate([output], [gradient], aliases)
        return [found.get(alias) for alias in aliases]

    return call("attention", inputs, results[:1], backward)[0]


def _suits_flash(queries: Node, keys: Node, values: Node, *bias: Node) -> bool:
    """One query has just one row of scores, which the general kernels compute well."""
    return (
        queries.dtype is not float64
        and queries.shape[2] > 1
        and queries.shape[3] == values.shape[3] <= MAX_FEATURES
        and all((queries.numel, keys.numel))
        and not any(node.requires_grad for node in bias)
    )


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Memory is linear in the length, unless there is dropout or a mask that requires grad."""
    nodes = lower_precision(*(floating(x, _NAME) for x in (query, key, value)))
    shape, shared = _batch_shape(nodes, enable_gqa)
    operands = [
        _four_dimensional(expand(x, (*leading, *x.shape[-2:])))
        for x, leading in zip(nodes, (shape, shared, shared), strict=True)
    ]
    if attn_mask is not None:
        pairs = (*shape, nodes[0].shape[-2], nodes[1].shape[-2])
        operands.append(_four_dimensional(_bias(attn_mask, pairs, widened(nodes[0].dtype))))
    same_device(*operands)
    scale = max(nodes[0].shape[-1], 1) ** -0.5 if scale is None else float(scale)
    if dropout_p == 0 and _suits_flash(*operands):
        y = _flash(operands, scale, is_causal)
    else:
        y = _composed(operands, scale, is_causal, dropout_p)
    return wrap(reshape(y, (*shape, *y.shape[2:])))

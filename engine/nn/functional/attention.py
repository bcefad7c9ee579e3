"""Scaled dot-product attention, as two contractions around a softmax in float32 or wider."""

from __future__ import annotations

import math

from engine.amp import lower_precision
from engine.core.tensor import Tensor
from engine.dtypes import bool_
from engine.errors import ShapeError
from engine.graph.contraction import contract
from engine.graph.movement import expand, replaced, reshape
from engine.graph.node import Node, Shape, apply, iota, where
from engine.graph.primitives import reduce
from engine.nn.functional.dropouts import dropout
from engine.nn.functional.operands import floating, wide
from engine.opcodes import Op
from engine.ops.operands import broadcast_shapes, unwrap, wrap

_NAME = "scaled_dot_product_attention"


def _shared_heads(x: Node, query: Node) -> Node:
    """Keys or values with each head repeated for the query heads of its group."""
    if min(x.ndim, query.ndim) < 3 or not x.shape[-3] or query.shape[-3] % x.shape[-3]:
        raise ShapeError(
            "enable_gqa expects [..., heads, length, features] with the query's heads a multiple "
            f"of the others', but got {list(query.shape)} and {list(x.shape)}"
        )
    dim, shared, heads = x.ndim - 3, x.shape[-3], query.shape[-3]
    single = reshape(x, replaced(x.shape, dim, shared, 1))
    repeated = expand(single, replaced(x.shape, dim, shared, heads // shared))
    return reshape(repeated, replaced(x.shape, dim, heads))


def _batch_shape(query: Node, key: Node, value: Node) -> Shape:
    error = ShapeError(
        f"{_NAME} expects a query [..., L, E], a key [..., S, E] and a value [..., S, V] of one "
        f"dtype, but got {', '.join(f'{x.dtype} {list(x.shape)}' for x in (query, key, value))}"
    )
    if min(query.ndim, key.ndim, value.ndim) < 2 or not query.dtype is key.dtype is value.dtype:
        raise error
    if query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise error
    return broadcast_shapes(query.shape[:-2], key.shape[:-2], value.shape[:-2])


def _masked(scores: Node, attn_mask: Tensor | None, is_causal: bool) -> Node:
    if is_causal:
        row, column = (iota(scores.shape, scores.ndim - back, scores.device) for back in (2, 1))
        scores = where(column <= row, scores, -math.inf)
    if attn_mask is None:
        return scores
    mask = unwrap(attn_mask)
    if mask.dtype is bool_:
        return where(expand(mask, scores.shape), scores, -math.inf)
    if not mask.dtype.is_floating_point:
        raise ShapeError(f"attn_mask is {mask.dtype}; use bool (True attends) or floats to add")
    return scores + expand(mask.cast(scores.dtype), scores.shape)


def _softmax(scores: Node) -> Node:
    """Along the last dimension. A row that is all -inf gives zeros, and no NaN in any gradient."""
    last = [scores.ndim - 1]
    peak = reduce(scores.detach(), Op.MAX, last)
    masked = peak.eq(-math.inf)
    weights = apply(Op.EXP, scores - expand(where(masked, 0, peak), scores.shape))
    return weights / expand(where(masked, 1, reduce(weights, Op.ADD, last)), scores.shape)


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
    queries, keys, values = lower_precision(*(floating(x, _NAME) for x in (query, key, value)))
    if enable_gqa:
        keys, values = _shared_heads(keys, queries), _shared_heads(values, queries)
    shape, dtype = _batch_shape(queries, keys, values), queries.dtype
    queries, keys, values = (expand(wide(x), shape + x.shape[-2:]) for x in (queries, keys, values))
    batch = {f"batch{dim}": size for dim, size in enumerate(shape)}
    rows = {**batch, "query": queries.shape[-2]}
    pairs = {**rows, "key": keys.shape[-2]}
    scores = contract(queries, [*rows, "feature"], keys, [*batch, "key", "feature"], pairs)
    scores = scores * (max(queries.shape[-1], 1) ** -0.5 if scale is None else scale)
    weights = dropout(wrap(_softmax(_masked(scores, attn_mask, is_causal))), dropout_p)._node
    result = {**rows, "value": values.shape[-1]}
    y = contract(weights, list(pairs), values, [*batch, "key", "value"], result)
    return wrap(y.cast(dtype))

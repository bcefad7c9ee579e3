"""Attention between the heads of projected sequences, with the masks of `MultiheadAttention`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from engine.base.dtypes import DType, bool_
from engine.base.errors import ShapeError
from engine.frontend.ops.creation import zeros_like
from engine.frontend.ops.joining import cat
from engine.frontend.recorded import recorded
from engine.frontend.tensor import Tensor
from engine.nn.functional.attention import scaled_dot_product_attention
from engine.nn.functional.dense import linear
from engine.nn.functional.dropouts import dropout
from engine.nn.functional.padding import pad


def _additive(mask: Tensor, name: str, shapes: Sequence[Sequence[int]], dtype: DType) -> Tensor:
    if tuple(mask.shape) not in shapes:
        wanted = " or ".join(str(list(shape)) for shape in shapes)
        raise ShapeError(f"{name} has shape {list(mask.shape)}, but should have {wanted}")
    if mask.dtype is bool_:
        return zeros_like(mask, dtype=dtype).masked_fill(mask, -math.inf)
    if not mask.dtype.is_floating_point:
        raise ShapeError(f"{name} is {mask.dtype}; use bool (True hides) or floats to add")
    return mask.to(dtype)


def _joint_mask(
    attn_mask: Tensor | None, padding: Tensor | None, scores: Sequence[int], dtype: DType
) -> Tensor | None:
    """What to add to scores of shape [batch, heads, queries, keys]."""
    (batch, heads, queries, keys), mask = scores, None
    if attn_mask is not None:
        shapes = [(queries, keys), (batch * heads, queries, keys)]
        mask = _additive(attn_mask, "attn_mask", shapes, dtype)
        mask = mask.unflatten(0, (batch, heads)) if mask.ndim == 3 else mask
    if padding is not None:
        hidden = _additive(padding, "key_padding_mask", [(batch, keys)], dtype)[:, None, None]
        mask = hidden if mask is None else mask + hidden
    return mask


def _attend_heads(
    heads: Sequence[Tensor], mask: Tensor | None, dropout_p: float, causal: bool, weighed: bool
) -> tuple[Tensor, Tensor | None]:
    """The result for a query, a key and a value, and if `weighed` the weights."""
    query, key, value = heads
    if not weighed:
        return scaled_dot_product_attention(query, key, value, mask, dropout_p, causal), None
    scores = (query * query.shape[-1] ** -0.5) @ key.transpose(-2, -1)
    weights = dropout((scores if mask is None else scores + mask).softmax(-1), dropout_p)
    return weights @ value, weights


def _extended(x: Tensor, learned: Tensor | None, add_zero: bool) -> Tensor:
    if learned is not None:
        x = cat([x, learned.to(x.dtype).expand(len(x), 1, -1)], 1)
    return pad(x, (0, 0, 0, int(add_zero)))


@recorded
def multi_head(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    joined: Tensor | None,
    query_weight: Tensor | None,
    key_weight: Tensor | None,
    value_weight: Tensor | None,
    bias: Tensor | None,
    learned_key: Tensor | None,
    learned_value: Tensor | None,
    padding: Tensor | None,
    attn_mask: Tensor | None,
    *,
    heads: int,
    batch_first: bool,
    add_zero: bool,
    dropout_p: float,
    is_causal: bool,
    weighed: bool,
    averaged: bool,
) -> tuple[Tensor, Tensor | None]:
    """All but the last projection. The first three have one `joined` weight, or else one each."""
    if is_causal and attn_mask is None:
        raise ShapeError(
            "is_causal only says that attn_mask is causal, so give the mask too; "
            "nn.Transformer.generate_square_subsequent_mask makes one"
        )

    def rows_first(x: Tensor) -> Tensor:
        """Of three dimensions, it is its own inverse."""
        return x[None] if x.ndim == 2 else x if batch_first else x.transpose(0, 1)

    projected: Iterable[Tensor]
    if joined is not None and query is key is value:
        projected = linear(query, joined, bias).chunk(3, -1)
    else:
        matrices: Any = (
            (query_weight, key_weight, value_weight) if joined is None else joined.chunk(3)
        )
        biases = [None] * 3 if bias is None else bias.chunk(3)
        projected = list(map(linear, (query, key, value), matrices, biases))
    (q, k, v), batched = map(rows_first, projected), query.ndim == 3
    if padding is not None and not batched:
        padding = padding[None]
    added = (learned_key is not None) + add_zero
    causal = is_causal and padding is None and not (weighed or added)
    scores = (len(q), heads, q.shape[1], k.shape[1])
    mask = _joint_mask(None if causal else attn_mask, padding, scores, query.dtype)
    if added:
        k, v = _extended(k, learned_key, add_zero), _extended(v, learned_value, add_zero)
        mask = None if mask is None else pad(mask, (0, added))
    split = [x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (q, k, v)]
    mixed, weights = _attend_heads(split, mask, dropout_p, causal, weighed)
    mixed = mixed.transpose(1, 2).flatten(2)
    if weights is not None:
        weights = weights.mean(1) if averaged else weights
        weights = weights if batched else weights[0]
    return rows_first(mixed) if batched else mixed[0], weights


def multi_head_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    static_k: None = None,
    static_v: None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    if static_k is not None or static_v is not None:
        raise ShapeError("static_k and static_v are not taken; use scaled_dot_product_attention")
    if query.shape[-1] != embed_dim_to_check:
        raise ShapeError(f"the query has {query.shape[-1]} features, not {embed_dim_to_check}")
    joined = None if use_separate_proj_weight else in_proj_weight
    mixed, weights = multi_head(
        *(query, key, value, joined, q_proj_weight, k_proj_weight, v_proj_weight, in_proj_bias),
        *(bias_k, bias_v, key_padding_mask, attn_mask),
        heads=num_heads,
        batch_first=False,
        add_zero=add_zero_attn,
        dropout_p=dropout_p if training else 0.0,
        is_causal=is_causal,
        weighed=need_weights,
        averaged=average_attn_weights,
    )
    return linear(mixed, out_proj_weight, out_proj_bias), weights

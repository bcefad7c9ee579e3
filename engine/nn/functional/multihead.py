"""Attention between the heads of projected sequences, with the masks of `MultiheadAttention`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from engine.base.dtypes import DType, bool_
from engine.base.errors import ShapeError
from engine.frontend.ops.creation import zeros_like
from engine.frontend.tensor import Tensor
from engine.nn.functional.attention import scaled_dot_product_attention
from engine.nn.functional.dropouts import dropout


def _additive(mask: Tensor, name: str, shapes: Sequence[Sequence[int]], dtype: DType) -> Tensor:
    if tuple(mask.shape) not in shapes:
        wanted = " or ".join(str(list(shape)) for shape in shapes)
        raise ShapeError(f"{name} has shape {list(mask.shape)}, but should have {wanted}")
    if mask.dtype is bool_:
        return zeros_like(mask, dtype=dtype).masked_fill(mask, -math.inf)
    if not mask.dtype.is_floating_point:
        raise ShapeError(f"{name} is {mask.dtype}; use bool (True hides) or floats to add")
    return mask.to(dtype)


def joint_mask(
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


def attend_heads(
    heads: Sequence[Tensor], mask: Tensor | None, dropout_p: float, causal: bool, weighed: bool
) -> tuple[Tensor, Tensor | None]:
    """The result for a query, a key and a value, and if `weighed` the weights."""
    query, key, value = heads
    if not weighed:
        return scaled_dot_product_attention(query, key, value, mask, dropout_p, causal), None
    scores = (query * query.shape[-1] ** -0.5) @ key.transpose(-2, -1)
    weights = dropout((scores if mask is None else scores + mask).softmax(-1), dropout_p)
    return weights @ value, weights

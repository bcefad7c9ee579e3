"""Causal attention as the language models share it, and the cache that lets them decode."""

from collections.abc import Sequence
from typing import Protocol

import engine
import engine.nn.functional as F
from engine import Tensor
from zoo.errors import ContextError


class LayerCache(Protocol):
    """Keeps one block's keys and values. Another way to keep them needs no change to a model."""

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, positions: Tensor) -> Tensor:
        """Stores the new keys and values, and attends to all that are stored up to each query."""


Cache = Sequence[LayerCache]


class DenseCache:
    """Room for `shape` [batch, heads, capacity, head size], beside and in the dtype of `like`."""

    def __init__(self, shape: tuple[int, int, int, int], like: Tensor) -> None:
        self.keys, self.values = like.new_zeros(shape), like.new_zeros(shape)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, positions: Tensor) -> Tensor:
        if len(positions) != 1:
            raise ValueError("with this cache all rows share their positions: give them as [time]")
        self.keys.index_copy_(2, positions[0], keys.to(self.keys.dtype))
        self.values.index_copy_(2, positions[0], values.to(self.values.dtype))
        seen = _count(self.keys.shape[2], positions) <= positions[0, :, None]
        return F.scaled_dot_product_attention(
            queries, self.keys, self.values, seen, enable_gqa=True
        )


def read_positions(
    tokens: Tensor, positions: Tensor | None, mask: Tensor | None, cache: Cache | None, context: int
) -> Tensor:
    """Checks a model's arguments, and gives the positions as [batch or 1, time]."""
    if tokens.ndim != 2:
        raise ValueError(f"expected token ids [batch, time], not the shape {list(tokens.shape)}")
    if cache is not None and (positions is None or mask is not None):
        raise ValueError("with a cache, give the tokens' positions and no mask")
    if positions is not None:
        return positions if positions.ndim == 2 else positions[None]
    if tokens.shape[1] > context:
        raise ContextError(
            f"the sequence has {tokens.shape[1]:,} tokens, and the model's context is "
            f"{context:,}. Shorten it, or split it into windows."
        )
    return _count(tokens.shape[1], tokens)[None]


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    positions: Tensor,
    mask: Tensor | None,
    cache: LayerCache | None,
) -> Tensor:
    """Maps [batch, time, heads, head size] to [batch, time, heads × head size].

    The keys and values may have fewer heads, each shared by a group of the queries'.
    """
    queries, keys, values = (x.transpose(1, 2) for x in (queries, keys, values))
    if cache is None:
        mixed = F.scaled_dot_product_attention(
            queries, keys, values, mask, is_causal=True, enable_gqa=True
        )
    else:
        mixed = cache.attend(queries, keys, values, positions)
    return mixed.transpose(1, 2).flatten(2)


def _count(length: int, beside: Tensor) -> Tensor:
    return engine.arange(length, device=beside.device)

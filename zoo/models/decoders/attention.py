"""Causal attention as the language models share it, and the cache that lets them decode."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import engine
import engine.nn.functional as F
from engine import Tensor, nn
from zoo.errors import ContextError
from zoo.models.settings import COMMON_VARIANTS, refuse_variants


@dataclass(frozen=True)
class LayerCache:
    """One block's pages of keys and values, and the pages [batch, width] of each row, in order."""

    pages: nn.PagedCache
    table: Tensor


Cache = Sequence[LayerCache]


def refuse_other_attention(table: Mapping[str, Any], context: int) -> None:
    """In a config.json, all that would keep a token from seeing just the tokens up to itself."""
    refuse_variants(table, COMMON_VARIANTS | {"is_causal": (True,)})
    for key in ("sliding_window", "attention_chunk_size"):
        if not (type(window := table.get(key)) is int and window >= context):
            refuse_variants({key: window}, {key: ()})
    kinds = table.get("layer_types")
    for kind in kinds if isinstance(kinds, list) else [kinds]:
        refuse_variants({"layer_types": kind}, {"layer_types": ("full_attention",)})


def read_positions(
    tokens: Tensor, positions: Tensor | None, mask: Tensor | None, cache: Cache | None, context: int
) -> Tensor:
    """Checks a model's arguments, and gives the positions as [batch or 1, time]."""
    if tokens.ndim != 2:
        raise ValueError(f"expected token ids [batch, time], not the shape {list(tokens.shape)}")
    if cache is not None and (positions is None or mask is not None):
        raise ValueError("with a cache, give the tokens' positions and no mask")
    if positions is not None:
        positions = positions if positions.ndim == 2 else positions[None]
        return positions if cache is None else positions.expand_as(tokens)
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
    dropout: float = 0.0,
) -> Tensor:
    """Maps [batch, time, heads, head size] to [batch, time, heads × head size].

    The keys and values may have fewer heads, each shared by a group of the queries'.
    """
    queries, keys, values = (x.transpose(1, 2) for x in (queries, keys, values))
    if cache is None:
        mixed = F.scaled_dot_product_attention(
            queries, keys, values, mask, dropout, is_causal=True, enable_gqa=True
        )
    else:
        mixed = cache.pages.attend(queries, keys, values, cache.table, positions)
    return mixed.transpose(1, 2).flatten(2)


def _count(length: int, beside: Tensor) -> Tensor:
    return engine.arange(length, device=beside.device)

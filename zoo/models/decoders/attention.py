"""Causal attention as the language models share it, with a cache or without."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import engine
import engine.nn.functional as F
from engine import Tensor
from zoo.base.errors import ContextError
from zoo.models.decoders.caches import Cache, LayerCache
from zoo.models.decoders.rotary import Rope, Rotation


@dataclass(frozen=True)
class Positions:
    """Where a batch's tokens stand, and which others each may see."""

    numbers: Tensor  # [batch or 1, time]. With a cache, a negative one marks padding.
    mask: Tensor | None  # [batch, 1, time, time]
    documents: Tensor | None  # [batch, time]. A new one starts wherever the number changes.
    rotations: Mapping[Rope, Rotation] = field(default_factory=dict)


def read_positions(
    tokens: Tensor,
    positions: Tensor | None,
    mask: Tensor | None,
    cache: Cache | None,
    documents: Tensor | None,
    context: int,
) -> Positions:
    """Checks a model's arguments."""
    if tokens.ndim != 2:
        raise ValueError(f"expected token ids [batch, time], not the shape {list(tokens.shape)}")
    if cache is not None and (positions is None or mask is not None or documents is not None):
        raise ValueError("with a cache, give the tokens' positions, and no mask or documents")
    if positions is None:
        if tokens.shape[1] > context:
            raise ContextError(
                f"the sequence has {tokens.shape[1]:,} tokens, and the model's context is "
                f"{context:,}. Shorten it, or split it into windows."
            )
        positions = engine.arange(tokens.shape[1], device=tokens.device)
    positions = positions if positions.ndim == 2 else positions[None]
    return Positions(positions if cache is None else positions.expand_as(tokens), mask, documents)


def attend(
    queries: Tensor,
    keys: Tensor | None,
    values: Tensor | None,
    positions: Positions,
    cache: LayerCache | None,
    dropout: float = 0.0,
    **scoring: Any,
) -> Tensor:
    """Maps [batch, time, heads, head size] to [batch, time, heads × head size].

    The keys and values may have fewer heads, each shared by a group of the queries'. They are None
    if the cache has them already. `scoring` is the scale, window, softcap and sinks.
    """
    heads: list[Any] = [x if x is None else x.transpose(1, 2) for x in (queries, keys, values)]
    if cache is None:
        seen = {"attn_mask": positions.mask, "documents": positions.documents, **scoring}
        mixed = F.scaled_dot_product_attention(
            heads[0], heads[1], heads[2], dropout_p=dropout, is_causal=True, enable_gqa=True, **seen
        )
    else:
        mixed = cache.memory.attend(*heads, cache.table, positions.numbers, **scoring)
    return mixed.transpose(1, 2).flatten(2)

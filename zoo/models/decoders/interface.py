"""What training, decoding, quantizing and serving may ask of a model that continues text."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import engine
from engine import Tensor, nn
from zoo.models.base import Model, Settings
from zoo.models.decoders.attention import Positions, read_positions
from zoo.models.decoders.caches import Cache, CacheShape, Keys
from zoo.models.decoders.cuts import Cuts, by_outputs
from zoo.models.settings import COMMON_VARIANTS, refuse_variants


@dataclass(frozen=True)
class LanguageSettings(Settings):
    vocabulary: int
    context: int
    layers: int
    heads: int
    width: int
    tied: bool  # whether the head is the embedding

    def caches(self) -> tuple[CacheShape | None, ...]:
        """What each block keeps while decoding. None if it reads another block's."""
        raise NotImplementedError

    def cache_regime(self, length: int) -> int:
        """Sequences cache the same tokens alike only if their lengths give the same number."""
        return 0

    def outgrows_cache(self, length: int) -> bool:
        """Whether a sequence that has just reached this length must be read again."""
        return False

    def refuse_other_attention(self, table: Mapping[str, Any]) -> None:
        """In the config.json that these settings came from, all that says that a token sees other
        tokens than it does here."""
        refuse_variants(table, COMMON_VARIANTS | {"is_causal": (True,)})
        windows = {each.window for each in self.caches() if isinstance(each, Keys)}
        for key in ("sliding_window", "attention_chunk_size"):
            is_idle = type(window := table.get(key)) is int and window >= self.context
            if not is_idle and (key != "sliding_window" or window not in tuple(windows)):
                refuse_variants({key: window}, {key: ()})
        given = table.get("layer_types")
        if given is not None and given != self.layer_kinds():
            kinds = given if isinstance(given, list) else [given]
            for kind in kinds:
                refuse_variants(
                    {"layer_types": kind}, {"layer_types": tuple({*self.layer_kinds()})}
                )
            raise ValueError(f"layer_types must be {self.layer_kinds()} with the other settings")

    def layer_kinds(self) -> list[str]:
        """As config.json's layer_types."""
        return ["full_attention"] * self.layers


class Hidden(NamedTuple):
    features: Tensor  # [batch, time, width], the head's input
    router_logits: tuple[Tensor, ...] = ()  # [batch, time, experts], of each block with experts


class LanguageModel(Model):
    """Maps token ids [batch, time] to logits [batch, time, vocabulary].

    `positions` is [time] or [batch, time]; with a cache, a negative one marks padding. `mask`
    [batch, 1, time, time] narrows what causal attention sees. So do `documents` [batch, time], more
    cheaply: a new one starts wherever the number changes, and a token sees only its own.
    """

    kind = "decoder"
    embedding: nn.Module
    blocks: nn.ModuleList
    norm: nn.Module
    head: nn.Module

    def run_blocks(self, tokens: Tensor, positions: Positions, cache: Cache | None) -> Hidden:
        raise NotImplementedError

    def logits(self, features: Tensor) -> Tensor:
        """The head, and whatever the family does to its outputs."""
        return self.head(features)

    def penalty(self, hidden: Hidden, real: Tensor) -> Tensor | None:
        """What training adds to a token's mean loss. `real` [batch, time] is false on padding."""
        return None

    def hidden(
        self,
        tokens: Tensor,
        positions: Tensor | None = None,
        mask: Tensor | None = None,
        cache: Cache | None = None,
        documents: Tensor | None = None,
    ) -> Hidden:
        checked = read_positions(tokens, positions, mask, cache, documents, self.config.context)
        return self.run_blocks(tokens, checked, cache)

    def features(
        self,
        tokens: Tensor,
        positions: Tensor | None = None,
        mask: Tensor | None = None,
        cache: Cache | None = None,
        documents: Tensor | None = None,
    ) -> Tensor:
        return self.hidden(tokens, positions, mask, cache, documents).features

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor | None = None,
        mask: Tensor | None = None,
        documents: Tensor | None = None,
    ) -> Tensor:
        return self.logits(self.features(tokens, positions, mask, documents=documents))

    def keeps_whole(self, name: str) -> bool:
        """Whether the matrix of this name is too small or too delicate to be quantized."""
        return False

    def published_format(self, name: str) -> nn.BlockFormat | None:
        """If the checkpoint has this matrix packed, for estimates made before its download."""
        return None

    def tensor_cuts(self) -> Cuts:
        return by_outputs(self.embedding) + by_outputs(self.head)

    def example(self, length: int) -> tuple[Tensor]:
        return (engine.zeros(1, length, dtype=engine.int64, device=self.device),)

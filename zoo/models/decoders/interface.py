"""What training, decoding, quantizing and serving may ask of a model that continues text."""

from dataclasses import dataclass

import engine
from engine import Tensor, nn
from zoo.models.base import Model, Settings
from zoo.models.decoders.attention import Cache
from zoo.models.decoders.cuts import Cuts, by_outputs


@dataclass(frozen=True)
class LanguageSettings(Settings):
    vocabulary: int
    context: int
    layers: int
    heads: int
    width: int
    tied: bool  # whether the head is the embedding


class LanguageModel(Model):
    """Maps token ids [batch, time] to logits [batch, time, vocabulary]."""

    kind = "decoder"
    embedding: nn.Module
    blocks: nn.ModuleList
    norm: nn.Module
    head: nn.Module

    def features(
        self,
        tokens: Tensor,
        positions: Tensor | None = None,
        mask: Tensor | None = None,
        cache: Cache | None = None,
    ) -> Tensor:
        """The head's input. `positions` is [time] or [batch, time]; with a cache, a negative one
        marks padding. `mask` [batch, 1, time, time] narrows what causal attention sees."""
        raise NotImplementedError

    def logits(self, features: Tensor) -> Tensor:
        """The head, and whatever the family does to its outputs."""
        return self.head(features)

    def forward(
        self, tokens: Tensor, positions: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        return self.logits(self.features(tokens, positions, mask))

    def tensor_cuts(self) -> Cuts:
        return by_outputs(self.embedding) + by_outputs(self.head)

    def example(self, length: int) -> tuple[Tensor]:
        return (engine.zeros(1, length, dtype=engine.int64, device=self.device),)

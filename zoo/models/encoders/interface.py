"""What the tasks and commands may ask of a model that reads a whole text at once."""

from dataclasses import dataclass
from typing import Self

import engine
from engine import Tensor
from zoo.models.base import Model, Settings

GUESSED_SHARE = 0.15  # of a text's tokens, in pretraining


@dataclass(frozen=True)
class EncoderSettings(Settings):
    vocabulary: int
    context: int
    layers: int
    heads: int
    width: int
    hidden: int
    segments: int  # how many texts a sequence may join
    head: str
    labels: tuple[str, ...]

    def with_head(self, head: str, labels: tuple[str, ...] = ()) -> Self:
        """The same backbone, with only what this head needs."""
        raise NotImplementedError


class Encoder(Model):
    """`forward(tokens, mask, segments, chosen)` gives what the head does."""

    kind = "encoder"

    def encode(
        self, tokens: Tensor, mask: Tensor | None = None, segments: Tensor | None = None
    ) -> Tensor:
        """The last block's features [batch, time, width]."""
        raise NotImplementedError

    def example(self, length: int) -> tuple[Tensor | None, ...]:
        tokens = engine.zeros(1, length, dtype=engine.int64, device=self.device)
        guessed = tokens[:, : max(int(GUESSED_SHARE * length), 1)]
        return tokens, None, None, guessed if self.config.head == "tokens" else None

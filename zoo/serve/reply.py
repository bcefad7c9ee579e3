"""Turns one choice's tokens into text that is safe to send: whole characters, no stop string."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from zoo.decoding.sampling import Score
from zoo.decoding.scheduler import Continuation
from zoo.tokenizer import Tokenizer
from zoo.tokenizer.stream import TextStream


class Scored(NamedTuple):
    token: int
    offset: int  # in the reply's text
    score: Score


@dataclass(frozen=True)
class Delta:
    """What a choice has gained since its last delta."""

    index: int
    text: str = ""
    scored: list[Scored] = field(default_factory=list)
    finish_reason: str | None = None


class Reply:
    """Unless it is streamed, all of it comes in one delta."""

    def __init__(
        self,
        index: int,
        sequence: Continuation,
        tokenizer: Tokenizer,
        stops: Sequence[str],
        streamed: bool,
    ) -> None:
        self.index, self.sequence = index, sequence
        self.first_token_time: float | None = None  # by time.monotonic
        self._stream = TextStream(tokenizer, sequence.tokens)
        self._stops, self._streamed = stops, streamed
        self._sent = 0  # characters
        self._held = ""
        self._scored: list[Scored] = []

    def advance(self) -> Delta | None:
        """Call it after each step that changed the sequence."""
        self.first_token_time = self.first_token_time or time.monotonic()
        sequence, before = self.sequence, len(self._held)
        if sequence.generated:
            token = sequence.tokens[-1]
            if sequence.alternatives is not None:
                self._scored.append(Scored(token, self._sent + before, sequence.scores[-1]))
            if sequence.finish_reason != "stop":
                self._held += self._stream.push(token)
        hits = (self._held.find(stop, max(before - len(stop) + 1, 0)) for stop in self._stops)
        if (hit := min((place for place in hits if place >= 0), default=None)) is not None:
            return self._release(hit, "stop")
        if sequence.finish_reason:
            return Delta(self.index, self._held, self._scored, sequence.finish_reason)
        if self._streamed and (count := self._safe_length()):
            return self._release(count, None)
        return None

    def _safe_length(self) -> int:
        """Up to where a stop string may have begun."""
        for start in range(len(self._held) if self._stops else 0):
            if any(stop.startswith(self._held[start:]) for stop in self._stops):
                return start
        return len(self._held)

    def _release(self, count: int, finish_reason: str | None) -> Delta:
        text, self._held = self._held[:count], self._held[count:]
        self._sent += count
        scored = [each for each in self._scored if each.offset < self._sent]
        del self._scored[: len(scored)]
        return Delta(self.index, text, scored, finish_reason)

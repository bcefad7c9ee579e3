"""Turns one choice's tokens into text that is safe to send: whole characters, no stop string."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

from zoo.decoding.continuation import Continuation
from zoo.decoding.sampling import Score
from zoo.decoding.stops import StopFilter
from zoo.serve.options import Options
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
        self, index: int, sequence: Continuation, tokenizer: Tokenizer, options: Options
    ) -> None:
        self.index, self.sequence = index, sequence
        self.first_token_time: float | None = None  # by time.monotonic
        self._stream = TextStream(tokenizer, sequence.tokens, raw=bool(options.shown))
        self._options = options
        self._stops = StopFilter(options.stops, options.keeps_stop)
        self._decoded = self._certain = 0  # characters; the certain are no part of a stop string
        self._read = 0  # tokens
        self._is_plain = not (options.stops or options.shown) and sequence.alternatives is None
        self._unsent: list[str] = []
        self._scored: list[Scored] = []

    def advance(self) -> Delta | None:
        """Call it when the sequence has changed. Any tokens after a stop string are taken back."""
        self.first_token_time = self.first_token_time or time.monotonic()
        sequence = self.sequence
        while self._read < sequence.generated and not self._stops.has_stopped:
            if piece := self._read_all() if self._is_plain else self._read_token():
                self._unsent.append(piece)
                self._certain += len(piece)
        if self._stops.has_stopped:
            del sequence.tokens[sequence.prompt_length + self._read :]
            return self._release("stop")
        if sequence.finish_reason:
            text = "".join(self._unsent) + self._stops.flush()
            return Delta(self.index, text, self._scored, sequence.finish_reason)
        return self._release(None) if self._options.stream and self._unsent else None

    def _read_all(self) -> str:
        """The text of all new tokens, where none needs a look of its own."""
        sequence = self.sequence
        hides_end = sequence.finish_reason == "stop" and not self._options.keeps_stop
        tokens = sequence.tokens[sequence.prompt_length + self._read : -1 if hides_end else None]
        self._read = sequence.generated
        return self._stream.push_all(tokens)

    def _read_token(self) -> str:
        """The text that the next token makes certain."""
        sequence, options = self.sequence, self._options
        token = sequence.tokens[sequence.prompt_length + self._read]
        if sequence.alternatives is not None:
            self._scored.append(Scored(token, self._decoded, sequence.scores[self._read]))
        self._read += 1
        is_end = sequence.finish_reason == "stop" and self._read == sequence.generated
        if is_end and not options.keeps_stop:
            return ""
        piece = self._stream.push(token) + options.shown.get(token, "")
        self._decoded += len(piece)
        return piece if self._read <= options.sampling.min_tokens else self._stops.push(piece)

    def _release(self, finish_reason: str | None) -> Delta:
        text, self._unsent = "".join(self._unsent), []
        scored = [each for each in self._scored if each.offset < self._certain]
        del self._scored[: len(scored)]
        return Delta(self.index, text, scored, finish_reason)

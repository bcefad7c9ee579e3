"""A request that has been read and checked: its replies, and how to write them."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from zoo.decoding.sampling import Chooser
from zoo.decoding.scheduler import Continuation
from zoo.serve.grammar import Matcher, Vocabulary
from zoo.serve.options import Options
from zoo.serve.reply import Delta, Reply
from zoo.tokenizer import Tokenizer

Json = dict[str, Any]

LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for -inf, which JSON lacks


@dataclass(frozen=True)
class Served:
    """What reading a request needs to know of the model."""

    name: str
    tokenizer: Tokenizer
    spelling: Vocabulary
    vocabulary: int
    context: int


class Job(ABC):
    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, served: Served, options: Options) -> None:
        self.served, self.options = served, options
        self.replies: list[Reply] = []  # `n` for each prompt
        self._id, self._created = f"{self.ID_PREFIX}-{secrets.token_hex(12)}", int(time.time())

    @abstractmethod
    def choice(self, delta: Delta) -> Json:
        """Of a response that is not streamed."""

    @abstractmethod
    def chunk_choices(self, delta: Delta) -> list[Json]:
        """One for each chunk that the delta becomes."""

    def add_replies(
        self,
        prompt: Sequence[int],
        max_tokens: int,
        alternatives: int | None,
        scores_prompt: bool = False,
        matcher: Matcher | None = None,
    ) -> None:
        options, tokenizer = self.options, self.served.tokenizer
        ends = () if options.ignore_eos and not matcher else tokenizer.end_tokens
        for number in range(options.n):
            chooser = Chooser(options.sampling, number, matcher.copy() if matcher else None)
            sequence = Continuation(
                list(prompt), max_tokens, chooser, ends, alternatives, scores_prompt
            )
            reply = Reply(len(self.replies), sequence, tokenizer, options.stops, options.stream)
            self.replies.append(reply)

    def response(self, deltas: Sequence[Delta]) -> Json:
        choices = [self.choice(delta) for delta in sorted(deltas, key=lambda delta: delta.index)]
        return self._envelope(self.OBJECT, choices) | {"usage": self.usage()}

    def chunks(self, delta: Delta) -> list[Json]:
        usage = {"usage": None} if self.options.include_usage else {}
        choices = self.chunk_choices(delta)
        return [self._envelope(self.CHUNK_OBJECT, [choice]) | usage for choice in choices]

    def usage_chunk(self) -> Json:
        return self._envelope(self.CHUNK_OBJECT, []) | {"usage": self.usage()}

    def usage(self) -> Json:
        """A prompt counts once, however many choices follow it."""
        firsts = [reply.sequence for reply in self.replies[:: self.options.n]]
        prompt = sum(sequence.prompt_length for sequence in firsts)
        generated = sum(reply.sequence.generated for reply in self.replies)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": sum(each.reused or 0 for each in firsts)},
        }

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        identity = {"id": self._id, "object": kind, "created": self._created}
        return {**identity, "model": self.served.name, "choices": choices}


def finite(logprob: float) -> float:
    return logprob if logprob > LEAST_LOGPROB else LEAST_LOGPROB

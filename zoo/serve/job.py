"""A request that has been read and checked: its replies, and how to write them."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from zoo.decoding.continuation import Continuation
from zoo.decoding.defaults import Defaults
from zoo.decoding.sampling import Chooser, Score
from zoo.serve.errors import ApiError
from zoo.serve.fields import Fields
from zoo.serve.grammar import Grammar, Grammars, Matcher
from zoo.serve.options import read_options
from zoo.serve.reply import Delta, Reply
from zoo.serve.spelling import Spelling
from zoo.tokenizer import Tokenizer

Json = dict[str, Any]  # in which a long array may be an iterator

MAX_SCORED = 2**19  # tokens of one request that have log-probabilities; each takes up to 400 bytes
LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for -inf, which JSON lacks


@dataclass(frozen=True)
class Served:
    """What reading a request needs to know of the model."""

    name: str
    tokenizer: Tokenizer
    spelling: Spelling
    grammars: Grammars
    defaults: Defaults
    vocabulary: int
    context: int


class Job(ABC):
    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, body: Fields, served: Served, client: bytes) -> None:
        """`client` tells the sender from all others. It has one length."""
        self.served, self.client = served, client
        self.options = read_options(body, served.vocabulary, served.defaults)
        self.replies: list[Reply] = []  # `n` for each prompt
        self.scored = 0  # the most tokens that can have log-probabilities
        self._id, self._created = f"{self.ID_PREFIX}-{secrets.token_hex(12)}", int(time.time())

    @abstractmethod
    def choice(self, delta: Delta) -> Json:
        """Of a response that is not streamed."""

    @abstractmethod
    def chunk_choices(self, delta: Delta) -> list[Json]:
        """One for each chunk that the delta becomes."""

    def compile(self, text: str, param: str) -> Grammar:
        if self.options.ignore_eos:
            message = f"ignore_eos cannot go with {param}, after which only the end may come."
            raise ApiError(message, "ignore_eos")
        return self.served.grammars.compile(text, param, self.client)

    def add_replies(
        self,
        prompt: Sequence[int],
        max_tokens: int,
        alternatives: int | None,
        grammar: Grammar | None,
        scores_prompt: bool = False,
    ) -> None:
        options, tokenizer = self.options, self.served.tokenizer
        if options.sampling.min_tokens > max(max_tokens, self.served.defaults.sampling.min_tokens):
            message = f"min_tokens is over the {max_tokens} tokens that the reply may have."
            raise ApiError(message, "min_tokens")
        if alternatives is not None:
            self._count_scored(options.n * max_tokens + scores_prompt * len(prompt))
        ends = options.stop_tokens.union(() if options.ignore_eos else tokenizer.end_tokens)
        prompt_scores = list[Score]() if scores_prompt else None
        for number in range(options.n):
            matcher = Matcher(grammar, len(self.replies)) if grammar else None
            sequence = Continuation(
                list(prompt),
                max_tokens,
                Chooser(options.sampling, number, matcher),
                ends,
                alternatives,
                prompt_scores,
                client=self.client,
                request=self._id,
                salt=self.client + options.salt,
            )
            self.replies.append(Reply(len(self.replies), sequence, tokenizer, options))

    def response(self, deltas: Sequence[Delta]) -> Json:
        choices = [self.choice(delta) for delta in sorted(deltas, key=lambda delta: delta.index)]
        return self._envelope(self.OBJECT, choices) | {"usage": self.usage()}

    def chunks(self, delta: Delta) -> list[Json]:
        so_far = self.usage() if self.options.continuous_usage else None
        usage = {"usage": so_far} if self.options.include_usage else {}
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

    def _count_scored(self, tokens: int) -> None:
        self.served.spelling.load()
        self.scored += tokens
        if self.scored > MAX_SCORED:
            raise ApiError(
                f"logprobs could be needed for over {MAX_SCORED} tokens, which is the limit. Ask "
                "for fewer choices or prompts, or for a lower max_tokens.",
                "logprobs",
            )

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        identity = {"id": self._id, "object": kind, "created": self._created}
        return {**identity, "model": self.served.name, "choices": choices}


def finite(logprob: float) -> float:
    return logprob if logprob > LEAST_LOGPROB else LEAST_LOGPROB

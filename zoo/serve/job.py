"""A request that has been read and checked: its replies, and how to write them."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from zoo.decoding.continuation import Continuation
from zoo.decoding.sampling import Chooser, Score
from zoo.serve.constraints import read_limits
from zoo.serve.errors import ApiError
from zoo.serve.fields import Fields
from zoo.serve.grammar import Grammar, Matcher
from zoo.serve.options import read_options
from zoo.serve.reply import Delta, Reply
from zoo.serve.served import Served
from zoo.serve.writing import json_pieces

Json = dict[str, Any]  # in which a long array may be an iterator

MAX_SCORED = 2**19  # tokens of one request that have log-probabilities; each takes up to 400 bytes
LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for -inf, which JSON lacks


class Counts(NamedTuple):
    """Of tokens."""

    prompt: int
    cached: int
    generated: int


class Job(ABC):
    ID_PREFIX: ClassVar[str]

    def __init__(self, body: Fields, served: Served, client: bytes) -> None:
        """`client` tells the sender from all others. It has one length."""
        self.served, self.client = served, client
        self.options = read_options(body, served.tokenizer, served.vocabulary, served.defaults)
        self.limits = read_limits(body, served.tokenizer, served.vocabulary)
        self.replies: list[Reply] = []  # `n` for each prompt
        self.scored = 0  # the most tokens that can have log-probabilities
        self.id, self.created = self.ID_PREFIX + secrets.token_hex(12), int(time.time())

    @abstractmethod
    def response(self, deltas: Sequence[Delta]) -> Json:
        """If it is not streamed."""

    def opening(self) -> Iterator[str]:
        """A stream is the text of its opening, of each delta's events, and of its closing."""
        return iter(())

    @abstractmethod
    def events(self, delta: Delta) -> Iterator[str]: ...

    @abstractmethod
    def closing(self, error: ApiError | None) -> Iterator[str]: ...

    def translate(self, text: str, param: str) -> str:
        return self.served.grammars.translate(text, param, self.client)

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
                Chooser(options.sampling, number, self.limits.around(matcher)),
                ends,
                alternatives,
                prompt_scores,
                client=self.client,
                request=self.id,
                salt=self.client + options.salt,
                adapter=self.served.adapter,
            )
            self.replies.append(Reply(len(self.replies), sequence, tokenizer, options))

    def counts(self) -> Counts:
        """A prompt counts once, however many choices follow it."""
        firsts = [reply.sequence for reply in self.replies[:: self.options.n]]
        return Counts(
            sum(each.prompt_length for each in firsts),
            sum(each.reused or 0 for each in firsts),
            sum(reply.sequence.generated for reply in self.replies),
        )

    def identity(self, kind: str) -> Json:
        return {"id": self.id, "object": kind, "model": self.served.name}

    def token_logprobs(self, delta: Delta) -> Iterator[Json]:
        def entry(token: int, logprob: float) -> Json:
            name, content = self.served.spelling.spell(token)
            return {"token": name, "logprob": finite(logprob), "bytes": list(content)}

        return (
            entry(token, score.logprob) | {"top_logprobs": [entry(*x) for x in score.alternatives]}
            for token, _, score in delta.scored
            if token not in self.replies[delta.index].sequence.end_tokens
        )

    def _count_scored(self, tokens: int) -> None:
        self.served.spelling.load()
        self.scored += tokens
        if self.scored > MAX_SCORED:
            raise ApiError(
                f"logprobs could be needed for over {MAX_SCORED} tokens, which is the limit. Ask "
                "for fewer choices or prompts, or for a lower max_tokens.",
                "logprobs",
            )


class ChoicesJob(Job):
    """Its response is a list of choices, and its stream is chunks of them."""

    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    @abstractmethod
    def choice(self, delta: Delta) -> Json:
        """Of a response that is not streamed."""

    @abstractmethod
    def chunk_choices(self, delta: Delta) -> Iterable[Json]:
        """One for each chunk that the delta becomes."""

    def response(self, deltas: Sequence[Delta]) -> Json:
        choices = [self.choice(delta) for delta in sorted(deltas, key=lambda delta: delta.index)]
        return self._envelope(self.OBJECT) | {"choices": choices, "usage": self._usage()}

    def events(self, delta: Delta) -> Iterator[str]:
        end = "]}\n\n"
        if self.options.include_usage:
            so_far = json.dumps(self._usage()) if self.options.continuous_usage else "null"
            end = f'], "usage": {so_far}}}\n\n'
        for choice in self.chunk_choices(delta):
            yield self._chunk_start
            yield from json_pieces(choice) if self.scored else [json.dumps(choice)]
            yield end

    def closing(self, error: ApiError | None) -> Iterator[str]:
        if error:
            yield f"data: {json.dumps(error.body())}\n\n"
        elif self.options.include_usage:
            yield f'{self._chunk_start}], "usage": {json.dumps(self._usage())}}}\n\n'
        yield "data: [DONE]\n\n"

    @cached_property
    def _chunk_start(self) -> str:
        """Written once, since a busy server sends thousands of chunks a second."""
        return f'data: {json.dumps(self._envelope(self.CHUNK_OBJECT))[:-1]}, "choices": ['

    def _envelope(self, kind: str) -> Json:
        return self.identity(kind) | {"created": self.created}

    def _usage(self) -> Json:
        counts = self.counts()
        return {
            "prompt_tokens": counts.prompt,
            "completion_tokens": counts.generated,
            "total_tokens": counts.prompt + counts.generated,
            "prompt_tokens_details": {"cached_tokens": counts.cached},
        }


def finite(logprob: float) -> float:
    return logprob if logprob > LEAST_LOGPROB else LEAST_LOGPROB

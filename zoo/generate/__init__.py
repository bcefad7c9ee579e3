"""Continues a sequence of tokens, one at a time, from a cache of keys and values."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from zoo.base.errors import ContextError, ZooError
from zoo.decoding.capacity import Capacity, chunking, pages_for
from zoo.decoding.continuation import Continuation
from zoo.decoding.defaults import Defaults
from zoo.decoding.drafts import Draft, drafter_for
from zoo.decoding.runner import Runner
from zoo.decoding.sampling import Chooser, Sampling
from zoo.decoding.scheduler import Scheduler
from zoo.decoding.speculation import drafted_rows
from zoo.decoding.stops import StopFilter
from zoo.models.decoders.interface import LanguageModel
from zoo.tokenizer import Tokenizer
from zoo.tokenizer.stream import TextStream

__all__ = ["Decoder", "Generation", "Sampling", "generate"]

LEAST_CAPACITY = 256
RESERVED_TOKENS = 1024  # A reply's room in the cache at first. A longer reply doubles the cache.


class Generation:
    """An iterator of a continuation's text, in pieces of whole characters."""

    def __init__(
        self,
        tokens: Iterator[int],
        tokenizer: Tokenizer,
        before: Sequence[int],
        stops: Sequence[str] = (),
    ) -> None:
        self.tokens: list[int] = []  # so far, with the end token if one came
        self.seconds: list[float] = []  # that each token took; the first includes the prompt
        self.finish_reason: str | None = None  # "stop" at an end token or stop string, or "length"
        self._source, self._end_tokens = tokens, tokenizer.end_tokens
        self._text, self._stops = TextStream(tokenizer, before), StopFilter(stops)

    def __iter__(self) -> "Generation":
        return self

    def __next__(self) -> str:
        while self.finish_reason is None:
            began = time.perf_counter()
            if (token := next(self._source, None)) is None:
                self.finish_reason = "length"
                break
            self.tokens.append(token)
            self.seconds.append(time.perf_counter() - began)
            if token in self._end_tokens:
                self.finish_reason = "stop"
                break
            piece = self._stops.push(self._text.push(token))
            if self._stops.has_stopped:
                self.finish_reason = "stop"
            if piece:
                return piece
        if rest := self._stops.flush():
            return rest
        raise StopIteration


class Decoder:
    """Keeps a model's plans and cache between generations, which it runs one after another.

    A prompt that starts as an earlier sequence did costs only its new part. So make a new
    decoder when the weights change. A `draft`, which is "lookup" or a smaller model with the same
    tokenizer, guesses tokens ahead. It changes only the speed.
    """

    def __init__(
        self, model: LanguageModel, tokenizer: Tokenizer, draft: Draft | None = None
    ) -> None:
        self.model, self.tokenizer, self._draft = model, tokenizer, draft
        self._scheduler: Scheduler | None = None
        self._current: Continuation | None = None

    def generate(
        self,
        prompt: Sequence[int],
        max_tokens: int | None = None,
        sampling: Sampling | None = None,
        stops: Sequence[str] = (),
    ) -> Generation:
        """With no `max_tokens`, goes on to an end token or to the end of the context.

        A `sampling` is taken as it is. With none, the checkpoint's defaults apply.
        """
        if sampling is None:
            defaults = Defaults.of(self.model)
            sampling, stops = defaults.sampling, stops or defaults.stops
            max_tokens = self.fit(prompt, defaults.max_tokens) if max_tokens is None else max_tokens
        prompt = [int(token) for token in prompt]
        count = self._check(prompt, max_tokens)
        return Generation(self._continue(prompt, count, sampling), self.tokenizer, prompt, stops)

    def fit(self, prompt: Sequence[int], limit: int | None) -> int | None:
        """A `max_tokens` of `limit`, or of all that fit after the prompt if those are fewer."""
        return limit if limit and len(prompt) + limit <= self.model.config.context else None

    def _check(self, prompt: Sequence[int], max_tokens: int | None) -> int:
        config = self.model.config
        room = config.context - len(prompt)
        if not prompt:
            raise ZooError("the prompt is empty. Give at least one token to continue.")
        if strays := [token for token in prompt if not 0 <= token < config.vocabulary]:
            raise ZooError(
                f"the prompt has the token {strays[0]}, and the model knows 0 to "
                f"{config.vocabulary - 1}. Use the tokenizer that the model was trained with."
            )
        if room < 1:
            raise ContextError(
                f"the prompt has {len(prompt):,} tokens, which leaves no room in the model's "
                f"context of {config.context:,}. Shorten it."
            )
        if max_tokens is not None and max_tokens < 0:
            raise ZooError(f"max_tokens cannot be negative, as {max_tokens} is.")
        if max_tokens is not None and max_tokens > room:
            raise ContextError(
                f"the prompt's {len(prompt):,} tokens and {max_tokens:,} new ones exceed the "
                f"model's context of {config.context:,}. Shorten the prompt, or pass "
                f"--max-tokens {room} or fewer."
            )
        return room if max_tokens is None else max_tokens

    def _continue(self, prompt: list[int], count: int, sampling: Sampling) -> Iterator[int]:
        if self._scheduler and self._current:
            self._scheduler.remove(self._current)
        ends = self.tokenizer.end_tokens
        self._current = sequence = Continuation(list(prompt), count, Chooser(sampling), ends)
        scheduler = self._schedule(sequence, len(prompt) + min(count, RESERVED_TOKENS))
        for place in range(len(prompt), len(prompt) + count):
            if self._current is not sequence:
                raise ZooError("this decoder has begun another generation. Use one for each.")
            while len(sequence.tokens) <= place:
                if sequence.error:
                    raise sequence.error
                if len(sequence.tokens) > scheduler.runner.capacity.context:
                    scheduler = self._schedule(sequence, len(sequence.tokens))
                with self._evaluating():
                    scheduler.step()
            yield sequence.tokens[place]

    def _schedule(self, sequence: Continuation, length: int) -> Scheduler:
        """A whole context's cache may be larger than the model, so it grows in powers of two."""
        context = min(
            max(LEAST_CAPACITY, 1 << (length - 1).bit_length()), self.model.config.context
        )
        if not self._scheduler or self._scheduler.runner.capacity.context < context:
            drafted = drafted_rows(self.model, slots=1) if self._draft else 0
            capacity = Capacity(
                context, pages_for(context), 1, *chunking(self.model), None, drafted
            )
            runner = Runner(self.model, self.tokenizer.vocabulary, capacity)
            self._scheduler = Scheduler(runner, drafter_for(self._draft, runner))
        self._scheduler.add(sequence)
        return self._scheduler

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        training = [m for m in self.model.modules() if m.training] if self.model.training else []
        for module in training:
            module.training = False
        try:
            yield
        finally:
            for module in training:
                module.training = True


def generate(
    model: LanguageModel,
    tokenizer: Tokenizer,
    prompt: Sequence[int],
    max_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
) -> Generation:
    """Streams the text that follows the `prompt`'s tokens; `"".join` gives all of it.

    A setting that is None is the checkpoint's, or else neutral. A `top_k` of 0 keeps all tokens.
    """
    decoder, defaults = Decoder(model, tokenizer), Defaults.of(model)
    sampling = defaults.sampling_with(
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
    )
    count = decoder.fit(prompt, defaults.max_tokens) if max_tokens is None else max_tokens
    return decoder.generate(prompt, count, sampling, defaults.stops)

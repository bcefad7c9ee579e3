"""Continues a sequence of tokens, one at a time, from a cache of keys and values."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile

import engine
from engine import Tensor
from zoo.errors import ContextError, NotFiniteError, ZooError
from zoo.models import LanguageModel
from zoo.sampling import NOT_FINITE, Sampling
from zoo.tokenizer import TextStream, Tokenizer

__all__ = ["Decoder", "Generation", "Sampling", "generate"]

CHUNKS = (32, 256)  # A prompt is read in pieces of these sizes, so all prompts share two plans.
LEAST_CAPACITY = 256
RESERVED_TOKENS = 1024  # A reply's room in the cache at first. A longer reply doubles the cache.


class Generation:
    """An iterator of a continuation's text, in pieces of whole characters."""

    def __init__(self, tokens: Iterator[int], tokenizer: Tokenizer, before: Sequence[int]) -> None:
        self.tokens: list[int] = []  # so far, with the end token if one came
        self.seconds: list[float] = []  # that each token took; the first includes the prompt
        self.finish_reason: str | None = None  # "stop" at an end token, or else "length"
        self._source, self._end_tokens = tokens, tokenizer.end_tokens
        self._text = TextStream(tokenizer, before)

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
            elif piece := self._text.push(token):
                return piece
        raise StopIteration


class Decoder:
    """Keeps a model's plans and cache between generations, which it runs one after another.

    A prompt that starts as the last sequence did costs only its new part. So make a new decoder
    when the weights change.
    """

    def __init__(self, model: LanguageModel, tokenizer: Tokenizer) -> None:
        self.model, self.tokenizer = model, tokenizer
        self._device = model.norm.weight.device
        self._capacity = 0
        self._cached: list[int] = []  # the tokens whose keys and values the cache holds
        self._current: object = None

    def generate(
        self, prompt: Sequence[int], max_tokens: int | None, sampling: Sampling
    ) -> Generation:
        """With no `max_tokens`, goes on to an end token or to the end of the context."""
        prompt = [int(token) for token in prompt]
        count = self._check(prompt, max_tokens)
        return Generation(self._continue(prompt, count, sampling), self.tokenizer, prompt)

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

    def _continue(self, sequence: list[int], count: int, sampling: Sampling) -> Iterator[int]:
        self._current = turn = object()
        generator = sampling.make_generator()
        choose = engine.jit(lambda logits: sampling.choose(logits, generator))
        pairs = zip(self._cached, sequence[:-1], strict=False)
        self._cached = [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
        self._reserve(len(sequence) + min(count, RESERVED_TOKENS))
        for _ in range(count):
            if self._current is not turn:
                raise ZooError("this decoder has begun another generation. Use one for each.")
            with self._evaluating():
                token = int(choose(self._next_logits(sequence)).item())
            if token == NOT_FINITE:
                raise NotFiniteError(
                    "the model's logits are NaN or infinite. Pass --dtype fp32 or bf16; "
                    "if that does not help, its weights are damaged."
                )
            sequence.append(token)
            yield token

    def _next_logits(self, sequence: list[int]) -> Tensor:
        self._reserve(len(sequence))
        last = len(sequence) - 1
        while (start := len(self._cached)) < last:
            size = CHUNKS[-1] if last - start > CHUNKS[-1] // 2 else CHUNKS[0]
            piece = sequence[start : min(start + size, last)]
            # Padding goes to the last slot, which is written again before anything attends to it.
            padding = size - len(piece)
            positions = [*range(start, start + len(piece)), *[self._capacity - 1] * padding]
            self._prefill(self._tensor(piece + [0] * padding)[None], self._tensor(positions))
            self._cached += piece
        logits = self._decode(self._tensor(sequence[last:])[None], self._tensor([last]))
        self._cached.append(sequence[last])
        return logits

    def _reserve(self, length: int) -> None:
        """A step attends over the whole cache, so it is no larger than the next power of two."""
        capacity = max(LEAST_CAPACITY, 1 << (length - 1).bit_length())
        if (capacity := min(capacity, self.model.config.context)) <= self._capacity:
            return
        model, cache, known = self.model, self.model.make_cache(capacity), self.tokenizer.vocabulary

        def prefill(tokens: Tensor, positions: Tensor) -> None:
            model(tokens, positions, cache=cache)  # Unread logits are never computed.

        def decode(token: Tensor, position: Tensor) -> Tensor:
            logits: Tensor = model(token, position, cache=cache)
            return logits[:, 0, :known]

        self._prefill, self._decode = engine.jit(prefill), engine.jit(decode)
        self._capacity, self._cached = capacity, []

    def _tensor(self, values: list[int]) -> Tensor:
        return engine.tensor(values, device=self._device)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        training = [m for m in self.model.modules() if m.training] if self.model.training else []
        for module in training:
            module.training = False
        try:
            with engine.no_grad():
                yield
        finally:
            for module in training:
                module.training = True


def generate(
    model: LanguageModel,
    tokenizer: Tokenizer,
    prompt: Sequence[int],
    max_tokens: int | None = None,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int | None = None,
) -> Generation:
    """Streams the text that follows the `prompt`'s tokens; `"".join` gives all of it."""
    sampling = Sampling(temperature, top_k, top_p, seed)
    return Decoder(model, tokenizer).generate(prompt, max_tokens, sampling)

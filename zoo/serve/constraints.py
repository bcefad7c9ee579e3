"""The limits on a reply's next token that need no grammar. Each is a `Constraint`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from zoo.base.errors import ZooError
from zoo.decoding.sampling import Constraint
from zoo.serve.errors import ApiError
from zoo.serve.fields import Fields, mismatch
from zoo.tokenizer import Tokenizer

MAX_BAD_WORDS = 256
MAX_BAD_WORD_CHARACTERS = 256

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Budget:
    """After so many tokens of a thought, its closing is forced."""

    count: int
    opening: Tokens | None  # None if the prompt has opened the thought
    closing: Tokens


@dataclass(frozen=True)
class Limits:
    """A request's. A mask is a number, with a bit for each token."""

    vocabulary: int
    allowed: int | None
    barred: dict[Tokens, int]  # masks, by the tokens after which they may not come
    budget: Budget | None = None

    def around(self, grammar: Constraint | None) -> Constraint | None:
        """For one reply."""
        is_idle = self.allowed is None and not self.barred and not self.budget
        return grammar if is_idle else _Limited(self, grammar)


class _Limited:
    def __init__(self, limits: Limits, grammar: Constraint | None) -> None:
        self._limits, self._grammar = limits, grammar
        self._lengths = {len(before) for before in limits.barred}
        self._all = 2**limits.vocabulary - 1
        self._tokens: list[int] = []
        budget = limits.budget
        self._thought: int | None = 0 if budget and budget.opening is None else None  # its start
        self._has_thought = False

    def allowed(self, seconds: float) -> bytes | None:
        limits = self._limits
        mask = self._all if limits.allowed is None else limits.allowed
        for length in self._lengths:
            if length <= len(self._tokens):
                mask &= ~limits.barred.get(self._last(length), 0)
        if (forced := self._forced()) is not None:
            mask = 1 << forced
        if self._grammar:
            if (grammatical := self._grammar.allowed(seconds)) is None:
                return None
            mask &= int.from_bytes(grammatical, "little")
        if not mask:
            raise ApiError(
                "no token may come next: the reply's form, bad_words and allowed_token_ids rule "
                "out all of them. Loosen one."
            )
        return mask.to_bytes(-(-limits.vocabulary // 32) * 4, "little")

    def accept(self, token: int) -> None:
        self._tokens.append(token)
        if self._grammar:
            self._grammar.accept(token)
        if (budget := self._limits.budget) and not self._has_thought:
            if self._thought is not None:
                self._has_thought = self._last(len(budget.closing)) == budget.closing
            elif budget.opening and self._last(len(budget.opening)) == budget.opening:
                self._thought = len(self._tokens)

    def _forced(self) -> int | None:
        budget = self._limits.budget
        if not budget or self._thought is None or self._has_thought:
            return None
        if len(self._tokens) - self._thought < budget.count:
            return None
        begun = (n for n in range(len(budget.closing)) if self._last(n) == budget.closing[:n])
        return budget.closing[max(begun)]

    def _last(self, count: int) -> Tokens:
        return tuple(self._tokens[max(len(self._tokens) - count, 0) :])


def read_limits(body: Fields, tokenizer: Tokenizer, vocabulary: int) -> Limits:
    barred: dict[Tokens, int] = {}
    for *before, token in _read_bad_words(body, tokenizer):
        barred[tuple(before)] = barred.get(tuple(before), 0) | 1 << token
    if (tokens := body.get("allowed_token_ids", list)) is None:
        return Limits(vocabulary, None, barred)
    if not tokens or not all(type(token) is int and 0 <= token < vocabulary for token in tokens):
        raise mismatch("allowed_token_ids", f"token ids from 0 to {vocabulary - 1}", tokens)
    return Limits(vocabulary, _mask(tokens, vocabulary), barred)


def _mask(tokens: Iterable[int], vocabulary: int) -> int:
    octets = bytearray(-(-vocabulary // 8))
    for token in tokens:
        octets[token // 8] |= 1 << token % 8
    return int.from_bytes(octets, "little")


def _read_bad_words(body: Fields, tokenizer: Tokenizer) -> Sequence[list[int]]:
    """As in vLLM, each in its usual tokens, with a space before it and without."""
    words = body.get("bad_words", list, [])
    fit = all(isinstance(x, str) and x.strip() and len(x) <= MAX_BAD_WORD_CHARACTERS for x in words)
    if not fit or len(words) > MAX_BAD_WORDS:
        wanted = f"up to {MAX_BAD_WORDS} words of up to {MAX_BAD_WORD_CHARACTERS} characters"
        raise mismatch("bad_words", wanted, words)
    spellings = [space + word.lstrip() for word in words for space in ("", " ")]
    try:
        return list(filter(None, tokenizer.encode_batch(spellings, start=False))) if words else []
    except ZooError as error:
        raise ApiError(f"bad_words: {error}", "bad_words") from error

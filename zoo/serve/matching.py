"""The side of grammars that runs in a sandbox: llguidance's compiler and its matchers."""

from collections.abc import Collection, Sequence

import llguidance
from llguidance.gbnf_to_lark import any_to_lark

_MAX_REASON = 400  # characters


class Matchers:
    """Holds each grammar by a key, and each reply's place in it by the reply's number.

    A method raises ValueError with the reason why a grammar cannot be enforced.
    """

    def __init__(self, definition: str, vocabulary: int, end_tokens: Sequence[int]) -> None:
        self._starts: dict[int, llguidance.LLMatcher] = {}
        self._places: dict[tuple[int, int], llguidance.LLMatcher] = {}
        self._tokenizer: llguidance.LLTokenizer | str
        try:
            self._tokenizer = llguidance.LLTokenizer(
                definition, vocabulary, list(end_tokens) or None
            )
        except ValueError as error:
            self._tokenizer = f"the model's tokenizer is not supported: {error}"

    def translate(self, grammar: str) -> str:
        try:
            return any_to_lark(grammar)
        except MemoryError:
            raise
        except Exception as error:  # The library raises nothing narrower.
            raise ValueError(f"it is not GBNF: {error}"[:_MAX_REASON]) from None

    def compile(self, key: int, grammar: str, living: Collection[int]) -> None:
        """Also forgets all grammars but the `living`."""
        self._starts = {each: start for each, start in self._starts.items() if each in living}
        self._places = {each: place for each, place in self._places.items() if each[0] in living}
        if isinstance(self._tokenizer, str):
            raise ValueError(self._tokenizer)
        start = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0)
        _mask(start)  # A grammar's faults show now, before the reply has begun.
        self._starts[key] = start

    def advance(self, key: int, number: int, tokens: Sequence[int], anew: bool) -> bytes | None:
        """What may follow the reply's further `tokens`. None if this process lacks its past."""
        if anew and key in self._starts:
            self._places[key, number] = self._starts[key].deep_copy()
        if (place := self._places.get((key, number))) is None:
            return None
        for token in tokens:
            if not place.is_stopped():
                place.consume_token(token)
        return _mask(place)


def _mask(matcher: llguidance.LLMatcher) -> bytes:
    mask = matcher.compute_bitmask()
    if matcher.is_error():
        raise ValueError(matcher.get_error().strip().partition("\n")[0][:_MAX_REASON])
    return mask

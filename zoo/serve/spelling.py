"""Spells tokens as bytes, for log-probabilities."""

import functools
import threading

import llguidance

from zoo.serve.errors import ApiError
from zoo.tokenizer import Tokenizer


class Spelling:
    """llguidance's view of a tokenizer, which is built when a request first needs it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._loaded: llguidance.LLTokenizer | None = None
        self._loading = threading.Lock()
        self.spell = functools.lru_cache(2**14)(self._spell)

    def load(self) -> None:
        """Takes up to a second at first, so call it off the event loop."""
        tokenizer = self._tokenizer
        with self._loading:
            try:
                self._loaded = self._loaded or llguidance.LLTokenizer(
                    tokenizer.definition, tokenizer.vocabulary, list(tokenizer.end_tokens) or None
                )
            except ValueError as error:
                message = f"logprobs is not supported with this model's tokenizer ({error})."
                raise ApiError(message, "logprobs", "unsupported_parameter") from error

    def _spell(self, token: int) -> tuple[str, bytes]:
        """A token's name and bytes. A part of a character is named as OpenAI names it."""
        assert self._loaded
        content = self._loaded.decode_bytes([token])
        try:
            return content.decode(), content
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in content), content

"""Turns a reply's tokens into text while they come."""

from collections.abc import Sequence

from zoo.tokenizer.base import Tokenizer
from zoo.tokenizer.channels import Channels

_BROKEN = "\ufffd"  # what a part of a character decodes to
_MAX_BROKEN = 16  # So many of them in a row will never be a character.
_MAX_WINDOW = 64  # tokens


class TextStream:
    """Decodes tokens as they come, and holds a character back until all its bytes are there."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = (), raw: bool = False) -> None:
        """Some tokenizers drop a text's leading space, so give the tokens that come `before`.

        If `raw`, the names of a reply's channels stay as they are.
        """
        self._tokenizer, self._channels = tokenizer, None if raw else Channels()
        text = self._decode(before[-4:])
        self._restart(before[-4:] if text.strip(_BROKEN) == text else None)

    def _restart(self, tokens: Sequence[int] | None) -> None:
        """After these tokens, or after a word."""
        # The tokens last sent, then those held back.
        self._window = self._tokenizer.encode("a", start=False) if tokens is None else list(tokens)
        self._settled = len(self._window)
        self._sent = len(self._decode(self._window).rstrip(_BROKEN))

    def push(self, token: int) -> str:
        """The text that this token completes, which may be none."""
        text = self._push(token)
        if self._channels is None or not 0 <= token < self._tokenizer.vocabulary:
            return text
        return self._channels.push(self._tokenizer.spelling(token), text)

    def push_all(self, tokens: Sequence[int]) -> str:
        """As `push` for each. Ordinary tokens are decoded together, which takes far less time."""
        in_header = self._channels is not None and self._channels.is_in_header
        if tokens and not in_header and self._tokenizer.are_ordinary(tokens):
            text, last = self._decode([*self._window, *tokens]), self._decode(tokens[-1:])
            if _BROKEN not in last:  # Or it may spoil a whole run of bytes, as in Llama 2's.
                piece = text[self._sent :]
                self._window, self._settled, self._sent = [tokens[-1]], 1, len(last)
                return piece
        return "".join(map(self.push, tokens))

    def _push(self, token: int) -> str:
        if not self._tokenizer.has_text(token):
            return ""
        self._window.append(token)
        text = self._decode(self._window)
        whole = text.rstrip(_BROKEN)
        if len(text) - len(whole) > _MAX_BROKEN:
            piece = text[self._sent :]
            self._restart(None)
            return piece
        piece, self._sent = whole[self._sent :], max(self._sent, len(whole))
        if piece and whole == text:
            self._restart(self._window[self._settled :])
        elif len(self._window) > _MAX_WINDOW:  # Each of them has ended inside a character.
            self._restart(self._window[-_MAX_BROKEN:])
            self._settled = 0
        return piece

    def _decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens, special=False)

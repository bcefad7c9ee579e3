"""Turns a reply's tokens into text while they come."""

from collections.abc import Sequence

from zoo.tokenizer.base import Tokenizer

_BROKEN = "\ufffd"  # what a part of a character decodes to


class TextStream:
    """Decodes tokens as they come, and holds a character back until all its bytes are there."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = ()) -> None:
        """Some tokenizers drop a text's leading space, so give the tokens that come `before`."""
        self._tokenizer = tokenizer
        self._window = list(before[-4:])  # the tokens last sent, then those held back
        if self._decode(self._window).strip(_BROKEN) != self._decode(self._window):
            self._window = tokenizer.encode("a", start=False)
        self._settled = len(self._window)
        self._sent = len(self._decode(self._window))

    def push(self, token: int) -> str:
        """The text that this token completes, which may be none."""
        self._window.append(token)
        text = self._decode(self._window)
        whole = text.rstrip(_BROKEN)
        piece, self._sent = whole[self._sent :], max(self._sent, len(whole))
        if piece and whole == text:
            self._window = self._window[self._settled :]
            self._settled, self._sent = len(self._window), len(self._decode(self._window))
        return piece

    def _decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens, special=False)

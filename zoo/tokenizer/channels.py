"""gpt-oss and Gemma 4 name the channel that each part of a reply is in. A reader sees their
reasoning between <think> and </think>, as other models write it."""

import re

from zoo.tokenizer.conversation import END_THINK, THINK

_MAX_HEADER = 100  # characters
_OPENINGS = ("<|channel|>", "<|channel>")
_USUAL = re.compile(r"(?:assistant)?(?:(analysis|thought\n)|final|commentary)")


class Channels:
    def __init__(self) -> None:
        self._header: str | None = None  # while one is being read
        self._is_thinking = False

    @property
    def is_in_header(self) -> bool:
        return self._header is not None

    def push(self, spelling: str, text: str) -> str:
        """What to show of a token's `text`. A header that says more than a channel stays."""
        if spelling in _OPENINGS or (spelling == "<|start|>" and self._is_thinking):
            self._header = self._header or ""
            return ""
        if spelling == "<channel|>":  # The prompt may have opened it.
            self._is_thinking = False
            return END_THINK
        if self._header is None:
            return text
        header = self._header = self._header + text
        if spelling != "<|message|>" and "\n" not in header and len(header) < _MAX_HEADER:
            return ""
        self._header, usual = None, _USUAL.fullmatch(header)
        return self._turn_to(thinking=bool(usual and usual[1])) + ("" if usual else header)

    def _turn_to(self, thinking: bool) -> str:
        has_changed, self._is_thinking = thinking != self._is_thinking, thinking
        return (THINK if thinking else END_THINK) if has_changed else ""

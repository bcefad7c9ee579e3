"""Reads a value as models write it outside of JSON: as in Python, or as Gemma 4 does."""

import json
import re
from typing import Any

from zoo.serve.fields import MAX_NESTING

GEMMA_QUOTE = '<|"|>'

_WORDS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_ESCAPED = dict(zip("nrtbf\\/'\"", "\n\r\t\b\f\\/'\"", strict=True))
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|.)", re.DOTALL)
# Some templates escape nothing, so a quote ends a string only where a value may end.
_QUOTED = re.compile(r"""(["'])((?:[^\\]|\\.)*?)\1(?=\s*(?:[,:)\]}]|\Z))""", re.DOTALL)
_SCALAR = re.compile(r"-?\d+(?:\.\d+)?(?:[eE][+-]?\d+)?|[A-Za-z]+")
_BARE_KEY = re.compile(r"[^\s:=,(){}\[\]][^:=,(){}\[\]\n]*")
_SPACE = re.compile(r"\s*")
_BRACKETS = {"{": "}", "[": "]", "(": ")"}


class LiteralReader:
    """Its methods raise ValueError where the text is wrong, or has not all come."""

    def __init__(self, text: str) -> None:
        self._text, self.place = text, 0

    def whole(self) -> Any:
        value = self._value(0)
        if self._text[self.place :].strip():
            raise ValueError("more follows the value")
        return value

    def members(self, opening: str, depth: int = 0) -> dict[str, Any]:
        """As in `{key: value}` or `(key=value)`."""
        self._expect(opening)
        found = {}
        while not self._take(closing := _BRACKETS[opening]):
            key = self._string()
            key = self._match(_BARE_KEY)[0].strip() if key is None else key
            self._expect("=" if opening == "(" else ":")
            found[key] = self._value(depth + 1)
            self._end_item(closing)
        return found

    def _value(self, depth: int) -> Any:
        if depth > MAX_NESTING:
            raise ValueError("it nests too deep")
        if (string := self._string()) is not None:
            return string
        if self._sees("{"):
            return self.members("{", depth)
        if opening := next(filter(self._take, "[("), None):
            items = []
            while not self._take(closing := _BRACKETS[opening]):
                items.append(self._value(depth + 1))
                self._end_item(closing)
            return items
        word = self._match(_SCALAR)[0]
        value = _WORDS[word] if word in _WORDS else json.loads(word)
        json.dumps(value, allow_nan=False)  # JSON has no infinity.
        return value

    def _string(self) -> str | None:
        if self._take(GEMMA_QUOTE):
            start, end = self.place, self._text.index(GEMMA_QUOTE, self.place)
            self.place = end + len(GEMMA_QUOTE)
            return self._text[start:end]
        if not (self._sees('"') or self._sees("'")):
            return None
        halves = _ESCAPE.sub(_unescaped, self._match(_QUOTED)[2]).encode("utf-16", "surrogatepass")
        return halves.decode("utf-16", "replace")

    def _end_item(self, closing: str) -> None:
        if not self._sees(closing):
            self._expect(",")

    def _sees(self, mark: str) -> bool:
        self._match(_SPACE)
        return self._text.startswith(mark, self.place)

    def _take(self, mark: str) -> bool:
        if is_there := self._sees(mark):
            self.place += len(mark)
        return is_there

    def _expect(self, mark: str) -> None:
        if not self._take(mark):
            raise ValueError(f"{mark} is missing")

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str]:
        if not (found := pattern.match(self._text, self.place)):
            raise ValueError("no value is there")
        self.place = found.end()
        return found


def _unescaped(found: re.Match[str]) -> str:
    code = found[1]
    return chr(int(code[1:], 16)) if len(code) > 1 else _ESCAPED.get(code, found[0])

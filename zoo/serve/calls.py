"""Reads tool calls out of a reply, while it arrives."""

import json
import re
from dataclasses import dataclass

from zoo.decoding.stops import earliest_start
from zoo.serve.call_forms import CLOSE_TAG, OPEN_TAG, CallForm
from zoo.serve.tools import Tools

_BETWEEN = re.compile(r"(?:[\s;,]|</?tool_call>)*")  # calls
_MAX_OPENING = 200  # characters of a call before its arguments
_OPENING = re.compile(
    _BETWEEN.pattern
    + r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"(?:name|function)"\s*:\s*"([\w.-]+)"\s*'
    r'(?:,\s*"(?:parameters|arguments)"\s*:\s*(?=\{)|(?=\}))'
)


@dataclass(frozen=True)
class CallPiece:
    index: int
    name: str | None  # in a call's first piece
    arguments: str


def make_reader(tools: Tools, form: CallForm) -> "CallReader | MarkedCallReader":
    if form.is_bare or form.is_tagged:
        return CallReader(tools, form.is_tagged)
    return MarkedCallReader(tools, form)


class MarkedCallReader:
    """For any form. Content is passed on as it comes, and calls when the reply has ended."""

    def __init__(self, tools: Tools, form: CallForm) -> None:
        self._tools, self._form = tools, form
        self._held: list[str] = []
        self._is_calling = self.is_whole = False

    def push(self, text: str, last: bool) -> tuple[str, list[CallPiece]]:
        self._held.append(text)
        content, pieces, trigger = "", list[CallPiece](), self._form.trigger
        if not self._is_calling:
            held = "".join(self._held)
            self._is_calling = trigger in held
            end = held.index(trigger) if self._is_calling else earliest_start(held, trigger)
            content, self._held = held[:end], [held[end:]]
        if last:
            pieces = self._calls(held := "".join(self._held))
            content += "" if pieces else held
        for marker in self._form.tokens:
            content = content.replace(marker, "")
        return content, pieces if self._tools.parallel else pieces[:1]

    def _calls(self, text: str) -> list[CallPiece]:
        """One whose arguments are no JSON, or are cut short, takes the rest of the text."""
        lead = re.escape(self._form.opening.rstrip()[-1])
        middle = r"\s*".join(map(re.escape, self._form.middle.split()))
        opening = re.compile(rf"{lead}\s*([\w.-]{{1,64}})\s*{middle}\s*(?=\{{)")
        pieces, end = list[CallPiece](), 0
        while found := opening.search(text, end):
            if found[1] not in self._tools.functions:
                self.is_whole = False
                return []
            try:
                end, self.is_whole = json.JSONDecoder().raw_decode(text, found.end())[1], True
            except (ValueError, RecursionError):
                end, self.is_whole = len(text), False
            pieces.append(CallPiece(len(pieces), found[1], text[found.end() : end]))
        return pieces


class CallReader:
    """For bare JSON as Llama 3 writes it, or in Qwen's tags. Arguments are passed on as they come.

    A call begins the reply or follows another. Where calls are `tagged`, one may follow content.
    """

    def __init__(self, tools: Tools, tagged: bool) -> None:
        self._tools, self._tagged = tools, tagged and bool(tools.functions)
        self.calls = 0
        self._held = ""
        self._is_content = not tools.functions
        self._depth = 0  # in a call's brackets: 1 is the call's own, more its arguments'
        self._has_arguments = self._in_string = self._escaped = False

    @property
    def is_whole(self) -> bool:
        """Whether there are calls, and the last has ended."""
        return self.calls > 0 and not self._depth

    def push(self, text: str, last: bool) -> tuple[str, list[CallPiece]]:
        """The content and the pieces of calls that are certain by now."""
        content, pieces = "", list[CallPiece]()
        self._held += text
        while self._held:
            if self._is_content:
                content += self._take_content(last)
                if self._is_content:
                    break
            elif self._depth:
                arguments = self._scan()
                pieces += [CallPiece(self.calls - 1, None, arguments)] if arguments else []
            elif opening := self._open():
                pieces.append(opening)
            elif not last and self._may_open():
                break
            else:
                content += self._give_up()
        return content, [piece for piece in pieces if self._tools.parallel or not piece.index]

    def _take_content(self, last: bool) -> str:
        """Up to where a tag begins, or may begin."""
        end = len(held := self._held)
        if self._tagged and OPEN_TAG in held:
            end, self._is_content = held.index(OPEN_TAG), False
        elif self._tagged and not last:
            end = earliest_start(held, OPEN_TAG)
        self._held = held[end:]
        return held[:end]

    def _may_open(self) -> bool:
        rest = self._held[_between(self._held) :]
        begins = rest[:1] == "{" or OPEN_TAG.startswith(rest) or CLOSE_TAG.startswith(rest)
        return begins and len(self._held) < _MAX_OPENING

    def _give_up(self) -> str:
        """What is held is no call. Returns its start as content, but for the last call's end."""
        end = _between(held := self._held)
        self._held, self._is_content = held[end:], True
        if self.calls and not self._held:
            return ""
        return held[:end].split(CLOSE_TAG, 1)[-1] if self.calls else held[:end]

    def _open(self) -> CallPiece | None:
        found = _OPENING.match(self._held, 0, _MAX_OPENING)
        if not found or found[1] not in self._tools.functions:
            return None
        self._held = self._held[found.end() :]
        self._depth, self._has_arguments = 1, self._held[0] == "}"
        self.calls += 1
        return CallPiece(self.calls - 1, found[1], "{}" if self._has_arguments else "")

    def _scan(self) -> str:
        """Takes what is held, up to the end of the call, and returns the arguments' part of it."""
        arguments, taken = [], 0
        for letter in self._held:
            taken += 1
            if self._in_string:
                self._in_string = self._escaped or letter != '"'
                self._escaped = not self._escaped and letter == "\\"
            elif letter == '"':
                self._in_string = True
            else:
                self._depth += (letter in "{[") - (letter in "}]")
            if not self._has_arguments:
                arguments.append(letter)
                self._has_arguments = self._depth == 1
            if not self._depth:
                break
        self._held = self._held[taken:]
        return "".join(arguments)


def _between(text: str) -> int:
    found = _BETWEEN.match(text)
    return found.end() if found else 0

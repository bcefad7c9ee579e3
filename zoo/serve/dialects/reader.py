"""Parts a reply into reasoning, content and tool calls, while it arrives."""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Literal, NamedTuple

from zoo.decoding.stops import earliest_start
from zoo.serve.dialects.calls import BARE_GLUE
from zoo.serve.dialects.dialect import Dialect
from zoo.serve.dialects.thoughts import TAGS
from zoo.tokenizer.conversation import END_THINK, THINK
from zoo.tokenizer.markers import any_of

Kind = Literal["reasoning", "content", "call", "arguments"]

_MAX_HEAD = 300  # characters of a call before its arguments
_BARE_GLUE = re.compile(BARE_GLUE)


class Piece(NamedTuple):
    kind: Kind
    text: str  # of a call, the function's name. Its arguments follow, as JSON.


class Reader:
    """A machine whose states are methods. Each takes what it is certain of from the held text, and
    returns whether another should look at the rest.

    The white space that only sets reasoning and calls apart is left out. With `inline`, reasoning
    stays in the content, between think tags.
    """

    def __init__(self, dialect: Dialect, inline: bool = False) -> None:
        self._dialect, self._inline = dialect, inline
        self._tools, self._form = dialect.tools, dialect.calls
        self._thinking, self._thoughts = dialect.thinking, dialect.thinking.form
        self._triggers = self._form.triggers(self._tools.functions) if self._form else set()
        self._hidden = {*dialect.shown.values(), *self._thoughts.headers}
        self._marks = self._hidden | self._triggers
        if self._thoughts.resuming:  # Any message may be in the channel for reasoning.
            self._marks |= {self._thoughts.opening, self._thoughts.closing}
        self._state: Callable[[], bool] = self._start
        self._closing = self._thoughts.closing  # of the thought that is open
        self._held, self._is_last = "", False
        self._pieces: list[Piece] = []
        self._space = ""  # that has been read, and is sent only if more of its kind follows
        self._trims = self._thinking.is_open  # whether the next text loses its leading space
        self._text: list[str] = []  # all that has come, if it may have calls
        self._calls, self._head, self._name = 0, "", ""
        self._scanner: _Scanner | None = None
        self._searched = 0  # characters of the held text

    @property
    def has_whole_calls(self) -> bool:
        """Whether there are calls, and the last has ended."""
        return self._calls > 0 and self._scanner is None

    def push(self, text: str, last: bool) -> list[Piece]:
        """The pieces that are certain by now."""
        self._held, self._is_last = self._held + text, last
        self._text += [text] if self._form else []
        while self._held and self._state():
            pass
        if last and self._state == self._thought and self._form:
            self._find_calls_in_thought()
        if last and self._state != self._thought and not self._calls and self._space:
            self._pieces.append(Piece("content", self._space))
        pieces, self._pieces = self._pieces, []
        return pieces

    def _find_calls_in_thought(self) -> None:
        """Models sometimes call a tool and stop, with the thought still open."""
        plain = replace(self._thinking, is_open=False, may_open=False)
        again = Reader(replace(self._dialect, thinking=plain))
        pieces = again.push("".join(self._text).replace(self._thoughts.opening, ""), last=True)
        if again.has_whole_calls and pieces[-1].kind == "arguments":
            self._pieces += [each for each in pieces if each.kind in ("call", "arguments")]
            self._calls = again._calls

    def _start(self) -> bool:
        """Only here can a thought in tags begin. A model may repeat the prompt's opening."""
        text, thinking = self._held.lstrip(), self._thinking
        for form in (self._thoughts, TAGS) if thinking.may_open or thinking.is_open else ():
            if text.startswith(form.opening) and not form.resuming:
                self._held, self._closing = text, form.closing
                return self._open_thought(form.opening)
            if form.opening.startswith(text) and not (form.resuming or self._is_last):
                return False
        return self._turn_to(self._thought if thinking.is_open else self._answer)

    def _open_thought(self, opening: str) -> bool:
        self._take(len(opening))
        self._space, self._trims = "", True
        self._emit_inline(THINK)
        return self._turn_to(self._thought)

    def _thought(self) -> bool:
        kind: Kind = "content" if self._inline else "reasoning"
        closing = self._closing
        if not (mark := self._read_until({closing, *self._hidden}, kind)):
            return False
        self._take(len(mark))
        if mark != closing:
            return True
        self._emit_inline(END_THINK)
        self._space, self._trims = "", True
        return self._turn_to(self._answer)

    def _answer(self) -> bool:
        """Only here can a bare call begin."""
        return self._turn_to(self._call if self._form and self._form.is_bare else self._content)

    def _content(self) -> bool:
        if not (mark := self._read_until(self._marks, "content")):
            return False
        if mark in self._triggers:
            return self._turn_to(self._call)
        if mark == self._thoughts.opening and self._thoughts.resuming:
            self._closing = self._thoughts.closing
            return self._open_thought(mark)
        self._take(len(mark))
        return True

    def _call(self) -> bool:
        assert self._form
        if found := self._form.first_head.match(self._held, 0, _MAX_HEAD):
            if self._open_call(found):
                return True
        elif not self._is_last and len(self._held) < _MAX_HEAD and self._may_be_call():
            return False
        return self._give_up()

    def _may_be_call(self) -> bool:
        if self._triggers:
            return True
        glue = _BARE_GLUE.match(self._held)
        rest = self._held[glue.end() if glue else 0 :]
        return rest.startswith("{") or "<tool_call>".startswith(rest)

    def _give_up(self) -> bool:
        """What is held begins no call."""
        trigger = any_of(self._triggers).match(self._held)
        self._emit("content", self._take(trigger.end() if trigger else 0))
        return self._turn_to(self._content)

    def _open_call(self, head: re.Match[str]) -> bool:
        assert self._form
        if head["name"] not in self._tools.functions:
            return False
        self._name, self._head = head["name"], self._take(head.end())
        if self._form.syntax:
            return self._turn_to(self._arguments)
        self._begin_call()
        self._scanner = _Scanner(self._form.is_wrapped, has_arguments=self._held[0] == "{")
        if self._held[0] != "{":
            self._emit_call("arguments", "{}")
        return self._turn_to(self._json)

    def _begin_call(self) -> None:
        self._calls, self._space = self._calls + 1, ""
        self._emit_call("call", self._name)

    def _json(self) -> bool:
        assert self._scanner
        arguments, length = self._scanner.scan(self._held)
        self._take(length)
        self._emit_call("arguments", arguments)
        if self._scanner.has_ended:
            self._scanner = None
            self._turn_to(self._after_call)
        return True

    def _arguments(self) -> bool:
        """Those that are not JSON are given when they are whole, or else stay content."""
        assert self._form and self._form.syntax
        syntax = self._form.syntax
        ender, held = syntax.ender(self._form.closing), self._held
        has_news, self._searched = ender in held[max(self._searched - len(ender), 0) :], len(held)
        parameters = self._tools.functions[self._name].get("parameters", {})
        if has_news and (read := syntax.read(held, parameters, ender)):
            self._take(read[1])
            self._begin_call()
            self._emit_call("arguments", json.dumps(read[0], ensure_ascii=False))
            return self._turn_to(self._after_call)
        if self._is_last:
            self._held = self._head + held
            return self._give_up()
        return False

    def _after_call(self) -> bool:
        """Any content waits for the next call, or for the end."""
        assert self._form
        form = self._form
        held, start = self._held, max(self._searched - _MAX_HEAD, 0)
        self._searched = len(held)
        if (head := form.following_head.match(held, 0, _MAX_HEAD)) and self._open_call(head):
            return True
        head = None if form.is_bare else form.first_head.search(held, start)
        is_call = head is not None and head["name"] in self._tools.functions
        if not (is_call or self._is_last):
            return False
        ending = form.ending.match(held)
        end = head.start() if head and is_call else len(held)
        text = self._take(end)[ending.end() if ending else 0 :]
        self._emit("content", text if text.strip() else "")
        self._held = self._held.lstrip("\n")
        return self._turn_to(self._call)

    def _turn_to(self, state: Callable[[], bool]) -> bool:
        self._state, self._searched = state, 0
        return True

    def _take(self, count: int) -> str:
        text, self._held = self._held[:count], self._held[count:]
        return text

    def _read_until(self, marks: Collection[str], kind: Kind) -> str:
        """Passes on the text before the first mark, and returns that if it has come whole."""
        held, end, first = self._held, len(self._held), ""
        if not (marks := [mark for mark in marks if mark[0] in held]):
            self._emit(kind, self._take(end))
            return ""
        if not self._is_last:  # A longer mark may still come of a whole one.
            end = min(earliest_start(held, mark) for mark in marks)
        hits = [(at, -len(mark), mark) for mark in marks if 0 <= (at := held.find(mark)) < end]
        if hit := min(hits, default=None):
            end, _, first = hit
        self._emit(kind, self._take(end))
        return first

    def _emit(self, kind: Kind, text: str) -> None:
        for mark in self._hidden:
            text = text.replace(mark, "")
        if self._trims and not self._inline:
            text = text.lstrip()
        if not text:
            return
        text, self._trims = self._space + text, False
        kept = text.rstrip() if kind == "reasoning" else text.rstrip("\n" * bool(self._triggers))
        self._space = text[len(kept) :]
        if kept:
            self._pieces.append(Piece(kind, kept))

    def _emit_inline(self, tag: str) -> None:
        if self._inline:
            self._pieces.append(Piece("content", self._space + tag))

    def _emit_call(self, kind: Kind, text: str) -> None:
        if text and (self._tools.parallel or self._calls == 1):
            self._pieces.append(Piece(kind, text))


class _Scanner:
    """Finds the end of a call's arguments in JSON, and then that of any object around them."""

    def __init__(self, is_wrapped: bool, has_arguments: bool) -> None:
        self._depth = self._outside = int(is_wrapped)
        self._in_arguments = has_arguments
        self._in_string = self._escaped = self.has_ended = False

    def scan(self, text: str) -> tuple[str, int]:
        """The arguments' part of the text, and how much of it belongs to the call."""
        arguments = 0
        for length, letter in enumerate(text, 1):
            if self._in_string:
                self._in_string = self._escaped or letter != '"'
                self._escaped = not self._escaped and letter == "\\"
            elif letter == '"':
                self._in_string = True
            else:
                self._depth += (letter in "{[") - (letter in "}]")
            if self._in_arguments:
                arguments, self._in_arguments = length, self._depth > self._outside
            if not self._depth:
                self.has_ended = True
                return text[:arguments], length
        return text[:arguments], len(text)

"""Finds out what a template writes, by trying it on small conversations."""

import json
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from zoo.base.errors import ZooError
from zoo.tokenizer.chat_template import TemplateLimitError
from zoo.tokenizer.conversation import END_THINK, THINK, Message, Renderer
from zoo.tokenizer.markers import any_of

_QUESTION, _ANSWER, _LATER, _CALLED, _OFFERED, _VALUE, _RESULT = (
    f"probe{letter}q" for letter in "abcdefg"
)
_CHAT = [
    {"role": "user", "content": _QUESTION},
    {"role": "assistant", "content": _ANSWER},
    {"role": "user", "content": _LATER},
]
_IDENTITIES = "call_probe1234", "probe1234"
_SCHEMA = {"type": "object", "properties": {"x": {"type": "string", "description": "A word."}}}
PROBE_TOOLS = [
    {
        "type": "function",
        "function": {"name": _OFFERED, "description": "Looks it up.", "parameters": _SCHEMA},
    }
]


@dataclass(frozen=True)
class TurnFormat:
    """A template that fails on a question and its answer has none of these."""

    wants_parts: bool = False
    end: str = ""  # The token or the text that ends a reply.
    earlier_end: str = ""  # The token that ends an answer once the chat has gone on, if another.
    stops_at_earlier_end: bool = False  # Not if that also ends an answer's reasoning.
    closing: str = ""  # All that follows the last answer's words.
    opening: str = ""  # The token that a chat begins with.
    asking: str = ""  # What follows the user's last words in a prompt.
    tokens: frozenset[str] = frozenset()  # All the added tokens that mark off turns.
    fault: TemplateLimitError | None = None


@dataclass(frozen=True)
class ToolFormat:
    writes_calls: bool = False  # and their results
    lists_tools: bool = False
    no_content: str | None = ""  # What it wants as the content of a message that only calls.
    wants_json: bool = False  # Whether it wants a call's arguments as text.
    wants_short_ids: bool = False  # of nine letters and digits, as Mistral's
    wraps_results: bool = False  # in <tool_response> tags
    takes_system: bool = True
    wants_whole_tools: bool = False  # Whether it fails on a tool with no description or parameters.
    asks_for_tags: bool = False  # It writes no calls, but asks for them in <tool_call> tags.


def find_turn_format(renderer: Renderer, ends: Collection[str]) -> TurnFormat:
    """`ends` spells the tokens that are known to end a reply."""
    try:
        for wants_parts in (False, True):
            trial = replace(renderer, wants_parts=wants_parts)
            if _QUESTION in (asked := _try(trial, _CHAT[:1], True)):
                return _turn_format(trial, asked, ends)
    except TemplateLimitError as error:
        return TurnFormat(fault=error)
    return TurnFormat()


def _turn_format(renderer: Renderer, asked: str, ends: Collection[str]) -> TurnFormat:
    markers = renderer.markers
    spellings = {each for each in (*markers.ids, *markers.others) if each.strip()}
    token = any_of(spellings - {THINK, END_THINK})

    def leading(text: str) -> list[str]:
        """The tokens that come before any other text."""
        found = token.match(text := text.lstrip())
        return [found[0], *leading(text[found.end() :][:1000])] if found else []

    asking = asked.rpartition(_QUESTION)[2]
    last = _try(renderer, _CHAT[:2]).partition(_ANSWER)[2][:1000]
    between = _try(renderer, _CHAT, True).partition(_ANSWER)[2].partition(_LATER)[0][:1000]
    # GLM ends a turn only by opening the next. Cohere closes the response, and then the turn.
    closers = leading(last) or token.findall(last)[:1] or leading(between)
    preferred = [each for each in closers if each in ends or each in leading(asking)[:1]]
    if not token.sub("", last).strip():  # Then none of them opens a turn.
        preferred[:0] = [
            a for a, b in zip(leading(last), leading(between), strict=False) if a == b
        ][-1:]
    if not (end := next(iter(preferred + closers), "")):
        shared = os.path.commonprefix([last, between])  # noqa: RUF071 (not paths)
        end = shared.strip() or last.strip() or between.rstrip()
        end = end.partition("\n")[0] if last.strip() else end
    earlier_end = "" if end in between else "".join(leading(between)[:1])
    thought = {**_CHAT[1], "reasoning_content": _VALUE, "thinking": _VALUE}
    reasoned = _try(renderer, [_CHAT[0], thought]) if earlier_end else ""
    return TurnFormat(
        wants_parts=renderer.wants_parts,
        end=end,
        earlier_end=earlier_end,
        stops_at_earlier_end=earlier_end not in reasoned.partition(_VALUE)[2],
        closing=last,
        opening="".join(leading(asked)[:1]),
        asking=asking,
        tokens=frozenset(token.findall(last + between + asking)),
    )


def find_tool_format(renderer: Renderer) -> ToolFormat:
    """The renderer offers `PROBE_TOOLS`."""
    lists_tools = _OFFERED in (offer := _try(renderer, _CHAT[:1], True))
    bare = {"tools": [{"type": "function", "function": {"name": _OFFERED}}]}
    is_picky = not _try(replace(renderer, variables=renderer.variables | bare), _CHAT[:1], True)
    usual = ToolFormat(lists_tools=lists_tools, wants_whole_tools=lists_tools and is_picky)
    for wants_json, no_content, identity in product((False, True), ("", None), _IDENTITIES):
        encode: Callable[[Any], Any] = json.dumps if wants_json else dict
        function = {"name": _CALLED, "arguments": encode({"x": _VALUE})}
        calls = [{"id": identity, "type": "function", "function": function}]
        asked = {"role": "assistant", "content": no_content, "tool_calls": calls}
        result = {"role": "tool", "name": _CALLED, "tool_call_id": identity, "content": _RESULT}
        text = _try(renderer, [_CHAT[0], asked, result], True)
        if all(word in text for word in (_CALLED, _VALUE, _RESULT)):
            wraps = "<tool_response>" in text.partition(_VALUE)[2]
            return replace(
                usual,
                writes_calls=True,
                no_content=no_content,
                wraps_results=wraps,
                wants_json=wants_json,
                wants_short_ids=len(identity) == 9,
            )
    system = _try(renderer, [{"role": "system", "content": _VALUE}, _CHAT[0]], True)
    tags = lists_tools and "<tool_call>" in offer
    return replace(usual, takes_system=_VALUE in system, asks_for_tags=tags)


def _try(renderer: Renderer, messages: Sequence[Message], prompt: bool = False) -> str:
    """A template may refuse a probe and still take the conversations that it was made for."""
    try:
        return renderer.text(messages, prompt)
    except TemplateLimitError:
        raise
    except ZooError:
        return ""

"""Writes tools, calls and their results as ordinary messages, for a template that has no form for
them. Training and serving must write them alike."""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from zoo.tokenizer.conversation import Message

_OFFER = "You can call the functions below."
_FORM = (
    "To call one, reply with nothing but JSON in the form "
    '{"name": the function\'s name, "parameters": an object with its arguments}.'
)


def spell_out(messages: Sequence[Message], tools: Sequence[Any] | None) -> list[Message]:
    """A turn's calls stay one turn, and so do their results, as roles may have to alternate."""
    plain: list[Message] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            lines = (f"The function returned: {message['content']}" for message in run)
            plain.append({"role": "user", "content": "\n".join(lines)})
        else:
            plain += map(_with_calls_as_text, run)
    return with_tools_listed(plain, tools, f"{_OFFER} {_FORM}")


def with_tools_listed(
    messages: Sequence[Message], tools: Sequence[Any] | None, heading: str = _OFFER
) -> list[Message]:
    """In the system message."""
    if not tools:
        return list(messages)
    lines = [json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools]
    system = [message["content"] for message in messages[:1] if message["role"] == "system"]
    listing = {"role": "system", "content": "\n\n".join([*system, heading, *lines])}
    return [listing, *messages[len(system) :]]


def _with_calls_as_text(message: Message) -> Message:
    rest = dict(message)
    if not (calls := rest.pop("tool_calls", None)):
        return rest
    lines = [message["content"]] if message.get("content") else []
    for function in (call["function"] for call in calls):
        written = {"name": function["name"], "parameters": function["arguments"]}
        lines.append(json.dumps(written, ensure_ascii=False))
    return rest | {"content": "\n".join(lines)}

"""Writes tools, calls and their results as ordinary messages, for a template that has no form for
them. Training and serving must write them alike."""

import json
from collections.abc import Sequence
from typing import Any

from zoo.tokenizer.conversation import Message

_OFFER = "You can call the functions below."
_FORM = (
    "To call one, reply with nothing but JSON in the form "
    '{"name": the function\'s name, "parameters": an object with its arguments}.'
)


def spell_out(
    messages: Sequence[Message], tools: Sequence[Any] | None, takes_system: bool = True
) -> list[Message]:
    """Roles may have to alternate. So a turn's calls stay one turn, and their results become one,
    with the user's next words. Unless the template `takes_system`, the user offers the tools."""
    turns: list[list[Message]] = []
    for message in messages:
        last = turns[-1][-1] if turns else None
        if last and _belong_together(last, message):
            turns[-1].append(message)
        else:
            turns.append([message])
    plain = list(map(_joined, turns))
    listed = with_tools_listed(plain, tools, f"{_OFFER} {_FORM}")
    if takes_system or len(listed) == len(plain):
        return listed
    offer = {"role": "user", "content": listed[0]["content"]}
    if plain and plain[0]["role"] == "user":
        return [_joined([offer, plain[0]]), *plain[1:]]
    return [offer, *plain]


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


def with_calls_as_text(message: Message) -> Message:
    rest = dict(message)
    if not (calls := rest.pop("tool_calls", None)):
        return rest
    lines = [message["content"]] if message.get("content") else []
    for function in (call["function"] for call in calls):
        written = {"name": function["name"], "parameters": function["arguments"]}
        lines.append(json.dumps(written, ensure_ascii=False))
    return rest | {"content": "\n".join(lines)}


def _belong_together(first: Message, second: Message) -> bool:
    """A joined turn has the first's weight and reasoning, so the second may have no other."""
    is_alike = _role(first) == _role(second) and first.get("weight") == second.get("weight")
    is_about_tools = _is_about_tools(first) or _is_about_tools(second)
    return is_alike and is_about_tools and not second.get("reasoning_content")


def _is_about_tools(message: Message) -> bool:
    return message["role"] == "tool" or bool(message.get("tool_calls"))


def _role(message: Message) -> str:
    return "user" if message["role"] == "tool" else str(message["role"])


def _joined(turn: Sequence[Message]) -> Message:
    parts = [
        {"role": "user", "content": f"The function returned: {message['content']}"}
        if message["role"] == "tool"
        else with_calls_as_text(message)
        for message in turn
    ]
    return {**parts[0], "content": "\n".join(part["content"] for part in parts)}

"""Puts tools, calls and their results into a shape that a template writes. For one that has no form
for them, they become ordinary messages. Training and serving must write them alike."""

import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any

from zoo.tokenizer.chat_format import ToolFormat
from zoo.tokenizer.conversation import Message

_OFFER = "You can call the functions below."
_FORM = (
    "To call one, reply with nothing but JSON in the form "
    '{"name": the function\'s name, "parameters": an object with its arguments}.'
)
_WRAPPED = re.compile(r"<tool_response>(.*)</tool_response>", re.DOTALL)


def fit_tools(messages: Sequence[Message], tools: Any, form: ToolFormat) -> list[Message]:
    unlisted = None if form.lists_tools else tools
    if not form.writes_calls:
        return _spell_out(messages, unlisted, form)
    return [_fitted(message, form) for message in _with_tools_listed(messages, unlisted)]


def is_about_tools(message: Message) -> bool:
    return message["role"] == "tool" or bool(message.get("tool_calls"))


def _fitted(message: Message, form: ToolFormat) -> Message:
    fitted = dict(message)
    if calls := message.get("tool_calls"):
        fitted["content"] = message.get("content") or form.no_content
        fitted["tool_calls"] = [_fitted_call(call, form) for call in calls]
    elif message["role"] == "tool":
        if form.wants_short_ids:
            fitted["tool_call_id"] = _short_id(message.get("tool_call_id"))
        if form.wraps_results and (wrapped := _WRAPPED.fullmatch(message["content"].strip())):
            fitted["content"] = wrapped[1].strip()
    return fitted


def _fitted_call(call: Any, form: ToolFormat) -> Any:
    fitted = {**call, "id": _short_id(call.get("id"))} if form.wants_short_ids else call
    if form.wants_json and not isinstance(arguments := call["function"]["arguments"], str):
        text = json.dumps(arguments, ensure_ascii=False)
        return {**fitted, "function": {**call["function"], "arguments": text}}
    return fitted


def _short_id(given: str | None) -> str:
    is_short = given and len(given) == 9
    return str(given) if is_short else hashlib.sha256(ascii(given).encode()).hexdigest()[:9]


def _spell_out(
    messages: Sequence[Message], tools: Sequence[Any] | None, form: ToolFormat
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
    plain = [_joined(turn, form.asks_for_tags) for turn in turns]
    listed = _with_tools_listed(plain, tools, f"{_OFFER} {_FORM}")
    if form.takes_system or len(listed) == len(plain):
        return listed
    offer = {"role": "user", "content": listed[0]["content"]}
    if plain and plain[0]["role"] == "user":
        return [_joined([offer, plain[0]]), *plain[1:]]
    return [offer, *plain]


def _with_tools_listed(
    messages: Sequence[Message], tools: Sequence[Any] | None, heading: str = _OFFER
) -> list[Message]:
    """In the system message."""
    if not tools:
        return list(messages)
    lines = [json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools]
    system = [message["content"] for message in messages[:1] if message["role"] == "system"]
    listing = {"role": "system", "content": "\n\n".join([*system, heading, *lines])}
    return [listing, *messages[len(system) :]]


def with_calls_as_text(message: Message, in_tags: bool = False) -> Message:
    rest = dict(message)
    if not (calls := rest.pop("tool_calls", None)):
        return rest
    lines = [message["content"]] if message.get("content") else []
    for function in (call["function"] for call in calls):
        key = "arguments" if in_tags else "parameters"
        call = json.dumps(
            {"name": function["name"], key: function["arguments"]}, ensure_ascii=False
        )
        lines.append(f"<tool_call>\n{call}\n</tool_call>" if in_tags else call)
    return rest | {"content": "\n".join(lines)}


def _belong_together(first: Message, second: Message) -> bool:
    """A joined turn has the first's weight and reasoning, so the second may have no other."""
    is_alike = _role(first) == _role(second) and first.get("weight") == second.get("weight")
    has_tools = is_about_tools(first) or is_about_tools(second)
    return is_alike and has_tools and not second.get("reasoning_content")


def _role(message: Message) -> str:
    return "user" if message["role"] == "tool" else str(message["role"])


def _joined(turn: Sequence[Message], in_tags: bool = False) -> Message:
    parts = [
        {"role": "user", "content": f"The function returned: {message['content']}"}
        if message["role"] == "tool"
        else with_calls_as_text(message, in_tags)
        for message in turn
    ]
    return {**parts[0], "content": "\n".join(part["content"] for part in parts)}

"""Reads a request's items into the messages that chat templates expect."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from zoo.serve.errors import ApiError
from zoo.serve.fields import Fields, mismatch
from zoo.serve.messages import ROLES, check_count, read_arguments
from zoo.serve.tools import Message

_KINDS = ("message", "reasoning", "function_call", "function_call_output", "item_reference")
_TEXTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")

Find = Callable[[str, str], dict[str, Any]]  # a stored item, by its id and the field that has that


def read_input(body: Fields, history: Sequence[Message], find: Find, context: int) -> list[Message]:
    """The `history` and what follows it."""
    if isinstance(given := body.require("input"), str):
        return [*history, {"role": "user", "content": given}]
    if not isinstance(given, list):
        raise mismatch("input", "a string or an array of items", given)
    check_count(len(given), context, "input")
    items = (_resolved(item, find) for item in body.children("input"))
    if not (messages := with_items(history, items)):
        raise ApiError("input is empty. Give at least one message.", "input", "empty_array")
    return messages


def with_items(history: Sequence[Message], items: Iterable[Fields]) -> list[Message]:
    """An assistant's reasoning, words and calls are items in a row, and become one message."""
    messages, names = [dict(each) for each in history], dict[str, str]()
    names |= {x["id"]: x["function"]["name"] for m in history for x in m.get("tool_calls", ())}

    def turn(*absent: str) -> Message:
        """The assistant's last message if it has none of these fields yet, or else a new one."""
        last = messages[-1] if messages else {"role": ""}
        if last["role"] != "assistant" or any(map(last.get, absent)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in items:
        if (kind := item.choice("type", _KINDS, "message")) == "reasoning":
            if text := _read_text(item, "content") or _read_text(item, "summary"):
                turn("reasoning_content", "content", "tool_calls")["reasoning_content"] = text
        elif kind == "function_call":
            name, identity = item.require("name", str), item.require("call_id", str)
            function = {"name": name, "arguments": read_arguments(item)}
            call = {"id": identity, "type": "function", "function": function}
            names[identity], last = name, turn()
            last["tool_calls"] = [*last.get("tool_calls", ()), call]
        elif kind == "function_call_output":
            messages.append(_read_result(item, names))
        elif (role := ROLES[item.choice("role", ROLES.keys() - {"tool"})]) == "assistant":
            turn("content")["content"] = _read_text(item, "content")
        else:
            item.require("content")
            messages.append({"role": role, "content": _read_text(item, "content")})
    return messages


def with_instructions(instructions: str | None, messages: Sequence[Message]) -> list[Message]:
    """Many templates take only one system message, so those that come first are joined."""
    count = next((n for n, each in enumerate(messages) if each["role"] != "system"), len(messages))
    texts = [*filter(None, [instructions]), *(each["content"] for each in messages[:count])]
    system = [{"role": "system", "content": "\n\n".join(texts)}] if texts else []
    return [*system, *messages[count:]]


def _resolved(item: Fields, find: Find) -> Fields:
    if item.get("type", str) != "item_reference" and item.table.keys() != {"id"}:
        return item
    return Fields(find(item.require("id", str), item.path("id")))


def _read_result(item: Fields, names: dict[str, str]) -> Message:
    item.require("output")
    if (identity := item.require("call_id", str)) not in names:
        raise ApiError(
            f"{item.path('call_id')} answers no function_call before it. Send that item too, or "
            "name its response in previous_response_id.",
            item.path("call_id"),
        )
    content = _read_text(item, "output")
    return {"role": "tool", "tool_call_id": identity, "name": names[identity], "content": content}


def _read_text(item: Fields, name: str) -> str:
    if (given := item.table.get(name)) is None or isinstance(given, str):
        return given or ""
    if not isinstance(given, list):
        raise mismatch(item.path(name), "a string or an array of text parts", given)
    return "\n".join(
        part.require(
            "text" if part.choice("type", (*_TEXTS, "refusal")) in _TEXTS else "refusal", str
        )
        for part in item.children(name)
    )

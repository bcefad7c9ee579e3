"""Reads a chat's messages into the form that chat templates expect."""

from typing import Any

from zoo.serve.errors import ApiError
from zoo.serve.fields import Fields, mismatch, parse_json
from zoo.serve.tools import Message

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system"}


def read_messages(body: Fields) -> list[Message]:
    if not body.require("messages", list):
        raise ApiError("messages is empty. Give at least one message.", "messages", "empty_array")
    return [each for message in body.children("messages") for each in _read_message(message)]


def _read_message(message: Fields) -> list[Message]:
    """Llama 3's template takes one call to a turn and drops its text, so each gets a message."""
    role = _ROLES[message.choice("role", _ROLES)]
    if role != "assistant":
        message.require("content")
    plain = {"role": role, "content": _read_content(message)}
    plain |= {key: text for key in ("name", "tool_call_id") if (text := message.get(key, str))}
    if role != "assistant":
        return [plain]
    message.refuse("function_call", "Use tool_calls.")
    calls = [
        {"role": role, "content": "", "tool_calls": [_read_call(call)]}
        for call in message.children("tool_calls")
    ]
    return [plain, *calls] if plain["content"] or not calls else calls


def _read_content(message: Fields) -> str:
    content = message.table.get("content")
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise mismatch(message.path("content"), "a string or an array of text parts", content)
    return "".join(
        part.require(part.choice("type", ("text", "refusal")), str)
        for part in message.children("content")
    )


def _read_call(call: Fields) -> dict[str, Any]:
    call.choice("type", ["function"], "function")
    function = call.child("function")
    arguments = function.table.get("arguments") or {}
    if isinstance(arguments, str):  # A template wants an object, but a model may have written none.
        try:
            arguments = parse_json(arguments, function.path("arguments"))
        except ApiError as error:
            if error.code != "invalid_json":
                raise
    described = {"name": function.require("name", str), "arguments": arguments}
    return {"id": call.get("id", str, ""), "type": "function", "function": described}

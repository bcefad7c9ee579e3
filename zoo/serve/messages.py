"""Reads a chat's messages into the form that chat templates expect."""

from typing import Any

from zoo.serve.errors import ApiError
from zoo.serve.fields import Fields, mismatch, parse_json
from zoo.serve.tools import Message
from zoo.tokenizer.conversation import REASONING_FIELDS

ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system"}


def read_messages(body: Fields, context: int) -> list[Message]:
    if not (count := len(body.require("messages", list))):
        raise ApiError("messages is empty. Give at least one message.", "messages", "empty_array")
    check_count(count, context, "messages")
    return list(map(_read_message, body.children("messages")))


def check_count(count: int, context: int, param: str) -> None:
    if count > context:
        raise ApiError(
            f"This model's maximum context length is {context} tokens. There are {count} messages. "
            "Send fewer.",
            param,
            "context_length_exceeded",
        )


def read_arguments(function: Fields) -> Any:
    """A template wants an object, but a model may have written none."""
    arguments = function.table.get("arguments") or {}
    try:
        if isinstance(arguments, str):
            return parse_json(arguments, function.path("arguments"))
    except ApiError as error:
        if error.code != "invalid_json":
            raise
    return arguments


def _read_message(message: Fields) -> Message:
    role = ROLES[message.choice("role", ROLES)]
    if role != "assistant":
        message.require("content")
        message.refuse("tool_calls", "Only the assistant makes calls.", [])
    message.refuse("function_call", "Use tool_calls.")
    message.refuse("audio", "The model reads only text.")
    message.refuse("images", "The model reads only text.", [])
    message.refuse("tools", "Give them as the request's tools.", [])
    for name in ("prefix", "partial"):  # as DeepSeek's, Mistral's and Kimi's clients ask
        message.refuse(name, "Use continue_final_message.", False)
    plain = {"role": role, "content": _read_content(message) or message.get("refusal", str, "")}
    plain |= {key: text for key in ("name", "tool_call_id") if (text := message.get(key, str))}
    if reasoning := message.get(message.spelling(*REASONING_FIELDS), str):
        plain["reasoning_content"] = reasoning
    if calls := list(map(_read_call, message.children("tool_calls"))):
        plain["tool_calls"] = calls
    return plain


def _read_content(message: Fields) -> str:
    content = message.table.get("content")
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise mismatch(message.path("content"), "a string or an array of text parts", content)
    return "\n".join(
        part.require(part.choice("type", ("text", "refusal")), str)
        for part in message.children("content")
    )


def _read_call(call: Fields) -> dict[str, Any]:
    call.choice("type", ["function"], "function")
    function = call.child("function")
    described = {"name": function.require("name", str), "arguments": read_arguments(function)}
    return {"id": call.get("id", str, ""), "type": "function", "function": described}

"""Reads a chat's messages, in the forms of OpenAI, transformers and ShareGPT."""

import json
import reprlib
from collections.abc import Collection, Mapping
from typing import Any

from zoo.data.text.fields import Ledger, is_blank
from zoo.data.text.rows import RowError, cell_text, field_name, named_fields, parse_cell
from zoo.tokenizer.conversation import REASONING_FIELDS

Message = dict[str, Any]

# Each says whether a turn is trained on, as OpenAI, axolotl, ms-swift and torchtune spell it.
# With each, the value that means yes.
_SWITCHES = {
    **dict.fromkeys(("weight", "train", "training", "trainable", "loss", "loss_mask"), True),
    "masked": False,
}
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "bot", "chatbot", "model", "ai"), "assistant"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard"), "assistant"),  # as in ShareGPT
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("tool", "function", "ipython", "observation", "tool_response"), "tool"),
}
_TRUTHS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def first_of(candidates: Collection[str], names: Collection[str]) -> str | None:
    return next((name for name in candidates if name in names), None)


def truth(value: Any) -> bool | None:
    """Of JSON's or a table's true, false, 1 or 0."""
    return _TRUTHS.get(str(value).strip().lower())


def read_messages(value: Any, name: str, ledger: Ledger) -> list[Message]:
    turns = parse_cell(value)
    if not isinstance(turns, list) or not turns:
        raise RowError(f"{name} must be a list of messages, not {reprlib.repr(value)}")
    messages: list[Message] = []
    for number, turn in enumerate(turns, 1):
        message = _message(turn, f"message {number}", ledger)
        if messages and _is_further_call(messages[-1], message):
            messages[-1]["tool_calls"] += message["tool_calls"]
        else:
            messages.append(message)
    return messages


def read_history(value: Any) -> list[Message]:
    """Earlier questions and answers, in pairs as LLaMA-Factory and ms-swift have them."""
    pairs = parse_cell(value)
    if not (isinstance(pairs, list) and all(isinstance(p, list) and len(p) == 2 for p in pairs)):
        raise RowError(f"history must be pairs of question and answer, not {reprlib.repr(value)}")
    return [
        {"role": role, "content": cell_text(text, "history")}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def read_tools(value: Any, name: str) -> list[Any]:
    """As transformers takes them: each a function within an object that gives its type."""
    tools = parse_cell(value)
    tools = list(map(parse_cell, tools if isinstance(tools, list) else [tools]))
    if not all(isinstance(tool, dict) and tool.keys() & {"name", "function"} for tool in tools):
        raise RowError(f"{name} must be a list of functions' schemas, not {reprlib.repr(value)}")
    return [
        tool if isinstance(tool.get("function"), dict) else {"type": "function", "function": tool}
        for tool in tools
    ]


def _is_further_call(last: Message, message: Message) -> bool:
    """ms-swift gives each of several parallel calls a message. A model makes them in one turn."""
    is_only_a_call = message.keys() <= {"role", "content", "tool_calls", "weight"}
    is_alike = "tool_calls" in last and last.get("weight") == message.get("weight")
    return is_alike and is_only_a_call and "tool_calls" in message and not message["content"]


def _message(turn: Any, name: str, ledger: Ledger) -> Message:
    fields = named_fields(turn, name)
    speaker = first_of(("role", "from"), fields)
    words = first_of(("content", "value"), fields)
    given = {key for key, value in fields.items() if not is_blank(value)}
    calls = first_of(("tool_calls", "function_call"), given)
    thoughts = [key for key in REASONING_FIELDS if key in given]
    if not (speaker and (words or calls or thoughts)):
        raise RowError(f"{name} needs role and content, or from and value")
    role = _ROLES.get(field_name(cell_text(fields[speaker], f"the role of {name}")))
    if role is None:
        shown = reprlib.repr(fields[speaker])
        raise RowError(f"{name} has the role {shown}, not system, user, assistant or tool")
    if role == "call":
        role, calls, words = "assistant", words, None
    content = fields[words] if words else None
    if content is None and (calls or thoughts):
        content = ""
    message = {"role": role, **_content(content, role, name)}
    labels = sorted(given & {"name", "tool_call_id"})
    message |= {key: cell_text(fields[key], f"the {key} of {name}") for key in labels}
    if (calls or thoughts) and role != "assistant":
        raise RowError(f"{name} has {calls or thoughts[0]}, which only the assistant's may have")
    if calls:
        message["tool_calls"] = _calls(fields[calls], name)
    if thoughts:
        message["reasoning_content"] = cell_text(fields[thoughts[0]], f"the reasoning of {name}")
    switches = [key for key in _SWITCHES if key in given]
    if role == "assistant" and not all(_says_train(fields, key, name) for key in switches):
        message["weight"] = 0
    is_good = {"label"} if truth(fields.get("label")) else set()
    used = {speaker, words, calls, *labels, *thoughts[:1], *switches, *is_good}
    ledger.enter(fields, list(filter(None, used)))
    return message


def _content(content: Any, role: str, name: str) -> Message:
    """A text, a list of parts, or whatever a tool returned."""
    parts = content if isinstance(content, list) else [content]
    if role == "tool" and not all(isinstance(p, str) or _is_part(p, "text") for p in parts):
        return {"content": json.dumps(content, ensure_ascii=False)}
    texts: dict[str, list[str]] = {"content": []}
    for part in parts:
        kind = next((kind for kind in ("text", "thinking") if _is_part(part, kind)), None)
        if kind and (other := first_of(_SWITCHES, part)) and not _says_train(part, other, name):
            raise RowError(
                f"a part of {name} has {other}, but a turn is trained whole or not at all"
            )
        key = "reasoning_content" if kind == "thinking" else "content"
        texts.setdefault(key, []).append(cell_text(part[kind] if kind else part, name))
    return {key: "\n".join(each) for key, each in texts.items()}  # as the server joins them


def _is_part(part: Any, kind: str) -> bool:
    return (
        isinstance(part, dict) and part.get(kind) is not None and ("type" in part or len(part) == 1)
    )


def _says_train(fields: Mapping[str, Any], key: str, name: str) -> bool:
    if (value := truth(fields[key])) is None:
        raise RowError(
            f"{name} has the {key} {reprlib.repr(fields[key])}, but a turn is trained whole or "
            "not at all; give 0 or 1"
        )
    return value == _SWITCHES[key]


def _calls(value: Any, name: str) -> list[Any]:
    """OpenAI's arguments are JSON in a string. Templates want the object."""
    given, calls = parse_cell(value), []
    for call in given if isinstance(given, list) else [given]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise RowError(f"a tool call in {name} needs a name, unlike {reprlib.repr(call)}")
        arguments = parse_cell(function.get("arguments") or function.get("parameters") or {})
        if not isinstance(arguments, dict):
            shown = reprlib.repr(arguments)
            raise RowError(f"the arguments of a call in {name} must be a JSON object, not {shown}")
        identity = {} if call.get("id") is None else {"id": call["id"]}
        function = {"name": function["name"], "arguments": arguments}
        calls.append({**identity, "type": "function", "function": function})
    return calls

"""Recognizes the common layouts of a row, and turns it into a chat or a document."""

import ast
import json
import reprlib
from collections.abc import Collection
from typing import Any

from zoo.data.text.rows import RowError, cell_text, field_name, named_fields

Chat = list[dict[str, str]]  # Messages, each with a role and a content.

LAYOUTS = (
    "messages; conversations; instruction and output; instruction and response; "
    "prompt and completion; question and answer; or text"
)
_TURN_FIELDS = ("messages", "conversations", "conversation")
# The first of each that a row has is taken: Alpaca rows may carry a templated prompt as well.
_QUESTION_FIELDS = ("instruction", "prompt", "question", "input")
_ANSWER_FIELDS = ("output", "response", "completion", "answer")
_CONTEXT_FIELDS = ("input", "context")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant"),
}


def has_layout(names: Collection[str]) -> bool:
    pair = _first(_QUESTION_FIELDS, names) and _first(_ANSWER_FIELDS, names)
    return bool(pair or _first((*_TURN_FIELDS, "text"), names))


def question_field(row: Any) -> str | None:
    return _first(_QUESTION_FIELDS, named_fields(row, "a row"))


def read_row(row: Any) -> Chat | str:
    """A chat that ends with the assistant's last turn, or else a document's text."""
    fields = named_fields(row, "a row")
    question, answer = _first(_QUESTION_FIELDS, fields), _first(_ANSWER_FIELDS, fields)
    if name := _first(_TURN_FIELDS, fields):
        chat = _turns(fields[name], name)
    elif question and answer:
        chat = _question(fields, question) + _side(fields[answer], answer, "assistant")
    elif "text" in fields:
        return cell_text(fields["text"], "text")
    else:
        raise RowError(f"its fields are {reprlib.repr(list(fields))}, but it needs {LAYOUTS}")
    roles = [message["role"] for message in chat]
    if "assistant" not in roles:
        raise RowError("the assistant has no turn, so there is nothing to learn")
    chat = chat[: len(roles) - roles[::-1].index("assistant")]
    system = cell_text(fields.get("system") or fields.get("system_prompt") or "", "system")
    if system.strip() and "system" not in roles:
        chat.insert(0, {"role": "system", "content": system})
    return chat


def _question(fields: dict[str, Any], name: str) -> Chat:
    """Alpaca's input and Dolly's context follow the instruction, after a blank line."""
    chat = _side(fields[name], name, "user")
    for extra in _CONTEXT_FIELDS:
        context = "" if fields.get(extra) is None else cell_text(fields[extra], extra)
        is_quoted = name == "prompt" and context in chat[-1]["content"]  # By a template.
        if extra != name and context.strip() and not is_quoted:
            chat[-1]["content"] += f"\n\n{context}"
    if fields.get("history") not in (None, "", "[]", []):
        raise RowError("it has a history of earlier turns; give the whole chat as messages")
    if not chat[-1]["content"].strip():
        raise RowError(f"it asks nothing: {name} is empty")
    return chat


def _side(value: Any, name: str, role: str) -> Chat:
    if isinstance(value, list):
        return _turns(value, name)
    return [{"role": role, "content": cell_text(value, name)}]


def _turns(value: Any, name: str) -> Chat:
    turns = _parse_cell(value) if isinstance(value, str) else value
    if not isinstance(turns, list) or not turns:
        raise RowError(f"{name} must be a list of messages, not {reprlib.repr(value)}")
    return [_message(turn, f"message {number}") for number, turn in enumerate(turns, 1)]


def _parse_cell(text: str) -> Any:
    """A table's cell holds the messages as JSON, or as pandas writes a list."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
    return text


def _message(turn: Any, name: str) -> dict[str, str]:
    fields = named_fields(turn, name)
    speaker, content = _first(("role", "from"), fields), _first(("content", "value"), fields)
    if fields.get("tool_calls"):
        raise RowError(f"{name} calls a tool, and only text can be trained on")
    if fields.get("weight") == 0:
        raise RowError(f"{name} has the weight 0, but every answer is trained on; remove that turn")
    if not (speaker and content):
        raise RowError(f"{name} needs role and content, or from and value")
    role = _ROLES.get(field_name(cell_text(fields[speaker], f"the role of {name}")))
    if role is None:
        given = reprlib.repr(fields[speaker])
        raise RowError(f"{name} has the role {given}, not system, user or assistant")
    parts = fields[content] if isinstance(fields[content], list) else [fields[content]]
    texts = [part.get("text", part) if isinstance(part, dict) else part for part in parts]
    return {"role": role, "content": "".join(cell_text(text, name) for text in texts)}


def _first(candidates: Collection[str], names: Collection[str]) -> str | None:
    return next((name for name in candidates if name in names), None)

"""Reads trl's rows of a prompt alone, and of a prompt with a better and a worse reply."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from zoo.data.text import chats
from zoo.data.text.fields import SPLIT_FIELDS, Ledger, is_blank
from zoo.data.text.messages import Message, read_messages
from zoo.data.text.rows import RowError, cell_text

Content = str | list[Message]  # A text is continued as it is, with no chat template.
SIDES = ("chosen", "rejected")
PICTURES = dict.fromkeys(("image", "images"), "holds what is not text, which the model cannot see")


@dataclass(frozen=True)
class Prompt:
    content: Content
    variables: dict[str, Any] = field(default_factory=dict)  # For the template, such as `tools`.


def read_prompt(fields: dict[str, Any], ledger: Ledger) -> Prompt:
    """The other fields are the caller's to use."""
    if is_blank(fields["prompt"]):
        raise RowError("its prompt is empty")
    ledger.enter(fields, fields.keys() - {*PICTURES, *SPLIT_FIELDS})
    return _framed(_content(fields, "prompt", ledger), fields)


def read_preference(fields: dict[str, Any], ledger: Ledger) -> tuple[Prompt, list[Content]]:
    """With no prompt, that is what the two sides begin with. The replies are of its form."""
    sides = [_content(fields, name, ledger) for name in SIDES]
    if isinstance(sides[0], str) != isinstance(sides[1], str):
        raise RowError("chosen and rejected must both be text, or both be messages")
    given = None if is_blank(fields.get("prompt")) else _content(fields, "prompt", ledger)
    if given is None or _is_repeated(given, sides):
        start = min(shared_length(*sides), *(len(side) - 1 for side in sides))
        if start > 0 and sides[0][start - 1] == " ":
            start -= 1
        if start < 1 or (isinstance(sides[0], str) and _asks_elsewhere(fields, sides[0])):
            raise RowError(
                "it has no prompt, and chosen and rejected do not begin with the same one. If "
                "another column has it, add --column prompt=COLUMN"
            )
        given, sides = sides[0][:start], [side[start:] for side in sides]
    elif not isinstance(sides[0], str):
        given = _as_messages(given, "user")
    prompt = _framed(given, fields)
    if not isinstance(prompt.content, str):
        sides = [_as_messages(side, "assistant") for side in sides]
        for name, side in zip(SIDES, sides, strict=True):
            if _as_messages(side, "assistant")[0]["role"] != "assistant":
                raise RowError(f"after the prompt, {name} must go on with the assistant's turn")
            if any("weight" in turn for turn in _as_messages(side, "assistant")):
                raise RowError(f"a turn of {name} is marked as not to be trained on, but all are")
    ledger.enter(fields, {"prompt", *SIDES, *chats.FRAME_FIELDS})
    return prompt, sides


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Of the start that they have in common."""
    unlike = (n for n, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(unlike, min(len(first), len(second)))


def _content(fields: dict[str, Any], name: str, ledger: Ledger) -> Content:
    """LLaMA-Factory gives a reply as one message, with no list around it."""
    given = fields[name]
    if isinstance(given, dict):
        given = [given]
    elif isinstance(given, str) and given.startswith("{") and chats.is_list(f"[{given}]"):
        given = f"[{given}]"
    return read_messages(given, name, ledger) if chats.is_list(given) else cell_text(given, name)


def _is_repeated(prompt: Content, sides: list[Content]) -> bool:
    """Some sets have whole conversations as their sides, and the prompt beside them."""
    if isinstance(chat := sides[0], str):
        return False
    if isinstance(prompt, str):
        return any(prompt.strip() in turn["content"] for turn in chat[:-1])
    return len(chat) > len(prompt) and chat[: len(prompt)] == prompt


def _asks_elsewhere(fields: dict[str, Any], chosen: str) -> bool:
    """Then two replies only happen to begin alike."""
    name = chats.question_field(fields)
    return bool(name and not is_blank(fields[name]) and str(fields[name]).strip() not in chosen)


def _as_messages(content: Content, role: str) -> list[Message]:
    return [{"role": role, "content": content}] if isinstance(content, str) else content


def _framed(content: Content, fields: dict[str, Any]) -> Prompt:
    """A text with a system message, a history or tools is a chat."""
    if isinstance(content, str) and all(is_blank(fields.get(x)) for x in chats.FRAME_FIELDS):
        return Prompt(content)
    messages = list(_as_messages(content, "user"))
    return Prompt(messages, chats.add_frame(messages, fields))

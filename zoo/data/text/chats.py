"""Recognizes the common layouts of a row, and turns it into a chat or a document."""

import reprlib
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from zoo.data.text.fields import Ledger, is_blank
from zoo.data.text.messages import Message, first_of, parse_cell, read_messages, read_tools, truth
from zoo.data.text.rows import RowError, cell_text, named_fields
from zoo.tokenizer.chat_template import RESERVED_VARIABLES
from zoo.tokenizer.conversation import REASONING_FIELDS

LAYOUTS = (
    "messages; conversations; instruction and output; instruction and response; "
    "prompt and completion; question and answer; or text"
)
_TURN_FIELDS = ("messages", "conversations", "conversation")
# The first of each that a row has is taken: Alpaca rows may carry a templated prompt as well.
_QUESTION_FIELDS = ("instruction", "prompt", "question", "input")
_ANSWER_FIELDS = ("output", "response", "completion", "answer")
_CONTEXT_FIELDS = ("input", "context")
# These are harmless where they are true.
_VERDICT_FIELDS = ("label", "kto_tag", "weight", "train", "correct", "is_correct")

_REFUSED = {
    **dict.fromkeys(("weight", "sample_weight"), "weighs the row, but all rows count alike"),
    **dict.fromkeys(
        ("chosen", "rejected", "chosen_response", "rejected_response", "rejected_messages"),
        "is for preference training, which is not supported. To learn the better answers, give "
        "them as completion, without chosen and rejected",
    ),
    **dict.fromkeys(
        ("image", "images", "image_url", "video", "videos", "audio", "audios"),
        "holds what is not text, and the answers would be learnt without it",
    ),
    **dict.fromkeys(
        ("input_ids", "attention_mask", "completion_mask", "assistant_masks", "loss_mask"),
        "belongs to rows that are tokens already. Give only the text or the messages",
    ),
    **dict.fromkeys(
        ("train_detail", "training_detail", "loss_scale"),
        "weighs parts of a turn, but a turn is trained whole or not at all",
    ),
}
_REFUSED_IN_CHATS = _REFUSED | {
    **dict.fromkeys(
        (*_VERDICT_FIELDS, "labels", "score", "reward", "rating"),
        "says how good an answer is, but every answer would be learnt as good. Keep only the good "
        "rows, without that field",
    ),
    "history": "holds earlier turns. Give the whole chat as messages",
    **dict.fromkeys(
        ("choices", "options"), "belongs to the question. Write them into the question's text"
    ),
    "refusal": "stands in for an answer. Give it as the content",
}


@dataclass(frozen=True)
class Chat:
    """It ends with an answer. One with the `weight` 0 is not trained on."""

    messages: list[Message]
    variables: dict[str, Any] = field(default_factory=dict)  # For the template, such as `tools`.
    is_pair: bool = False  # Whether it was given as two texts, and not as messages.


def has_layout(names: Collection[str]) -> bool:
    """Preference rows have one too, so that they are refused by name."""
    pair = first_of(_QUESTION_FIELDS, names) and first_of(_ANSWER_FIELDS, names)
    return bool(pair or first_of((*_TURN_FIELDS, "text"), names)) or {"chosen", "rejected"} <= {
        *names
    }


def question_field(row: Any) -> str | None:
    return first_of(_QUESTION_FIELDS, named_fields(row, "a row"))


def is_chat(row: Any) -> bool:
    """Or is meant as one, as it is no document."""
    fields = named_fields(row, "a row")
    is_pair = first_of(_QUESTION_FIELDS, fields) and first_of(_ANSWER_FIELDS, fields)
    return bool(is_pair or _turn_field(fields) or "text" not in fields)


def make_ledger(for_chats: bool) -> Ledger:
    return Ledger(_REFUSED_IN_CHATS if for_chats else _REFUSED)


def read_document(row: Any, ledger: Ledger) -> str:
    fields = named_fields(row, "a row")
    text = cell_text(fields["text"], "text")
    for name in ("output", "response", "completion"):
        if isinstance(answer := fields.get(name), str) and answer.strip() not in text:
            raise RowError(f"it has text and {name}. If the text asks for that, name it prompt")
    ledger.enter(fields, ["text", "weight"] if truth(fields.get("weight")) else ["text"])
    return text


def read_chat(row: Any, ledger: Ledger) -> Chat:
    fields = named_fields(row, "a row")
    given = {name for name, value in fields.items() if not is_blank(value)}
    question, answer = first_of(_QUESTION_FIELDS, fields), first_of(_ANSWER_FIELDS, fields)
    turns = _turn_field(fields)
    used = {name for name in _VERDICT_FIELDS if truth(fields.get(name))}
    if turns:
        messages = read_messages(fields[turns], turns, ledger)
        if answer and answer in given and messages[-1]["role"] != "assistant":
            messages = _as_prompt(messages) + _side(fields, answer, "assistant", ledger)
            used.add(answer)
        used.add(turns)
    elif question and answer:
        prompt = _question(fields, question, ledger)
        messages = _as_prompt(prompt) + _side(fields, answer, "assistant", ledger)
        used |= {question, answer, *_CONTEXT_FIELDS}
    else:
        ledger.enter(fields, ())
        raise RowError(f"its fields are {reprlib.repr(list(fields))}, but it needs {LAYOUTS}")
    roles = [message["role"] for message in messages]
    if "assistant" not in roles:
        raise RowError("the assistant has no turn, so there is nothing to learn")
    messages = messages[: len(roles) - roles[::-1].index("assistant")]
    if (name := first_of(REASONING_FIELDS, given)) and "reasoning_content" not in messages[-1]:
        messages[-1]["reasoning_content"] = cell_text(fields[name], name)
        used.add(name)
    if name := first_of(("system", "system_prompt"), given):
        _add_system(messages, cell_text(fields[name], name), name)
        used.add(name)
    variables = _variables(fields, given)
    ledger.enter(fields, used | {"tools", "functions", "documents", "chat_template_kwargs"})
    is_pair = not turns and not any(_is_list(fields[str(name)]) for name in (question, answer))
    return Chat(messages, variables, is_pair)


def _turn_field(fields: dict[str, Any]) -> str | None:
    """Rows that were joined from several sets have each other's fields, empty."""
    if filled := first_of(_TURN_FIELDS, [name for name in fields if not is_blank(fields[name])]):
        return filled
    has_other = any(not is_blank(fields.get(name)) for name in (*_ANSWER_FIELDS, "text"))
    return None if has_other else first_of(_TURN_FIELDS, fields)


def _as_prompt(messages: list[Message]) -> list[Message]:
    return [each | {"weight": 0} if each["role"] == "assistant" else each for each in messages]


def _question(fields: dict[str, Any], name: str, ledger: Ledger) -> list[Message]:
    """Alpaca's input and Dolly's context follow the instruction, after a blank line."""
    chat = _side(fields, name, "user", ledger)
    for extra in _CONTEXT_FIELDS:
        if extra == name or fields.get(extra) is None:
            continue
        context = cell_text(fields[extra], extra)
        is_quoted = name == "prompt" and context in chat[-1]["content"]  # By a template.
        if context.strip() and not is_quoted:
            chat[-1]["content"] += f"\n\n{context}"
    if not chat[-1]["content"].strip() and chat[-1]["role"] == "user":
        raise RowError(f"it asks nothing: {name} is empty")
    return chat


def _side(fields: dict[str, Any], name: str, role: str, ledger: Ledger) -> list[Message]:
    if _is_list(fields[name]):
        return read_messages(fields[name], name, ledger)
    return [{"role": role, "content": cell_text(fields[name], name)}]


def _is_list(value: Any) -> bool:
    """Of messages. In a table's cell that is text, but so is an answer that is a list."""
    if not (isinstance(value, str) and value.lstrip().startswith("[")):
        return isinstance(value, list)
    turns = parse_cell(value)
    return isinstance(turns, list) and any(
        isinstance(turn, dict) and {"role", "content"} <= turn.keys() for turn in turns
    )


def _add_system(messages: list[Message], system: str, name: str) -> None:
    own = [message["content"] for message in messages if message["role"] == "system"]
    if not own:
        messages.insert(0, {"role": "system", "content": system})
    elif not any(system.strip() in content for content in own):
        raise RowError(f"its field {name!r} and its system message differ; keep one of them")


def _variables(fields: dict[str, Any], given: Collection[str]) -> dict[str, Any]:
    variables = {}
    if name := first_of(("tools", "functions"), given):
        variables["tools"] = read_tools(fields[name], name)
    if "documents" in given:
        variables["documents"] = parse_cell(fields["documents"])
    if "chat_template_kwargs" in given:
        arguments = parse_cell(fields["chat_template_kwargs"])
        if not isinstance(arguments, dict) or not all(isinstance(key, str) for key in arguments):
            raise RowError(f"chat_template_kwargs must be an object, not {reprlib.repr(arguments)}")
        if reserved := first_of(sorted(RESERVED_VARIABLES), arguments):
            raise RowError(f"chat_template_kwargs may not set {reserved}")
        variables |= {key: value for key, value in arguments.items() if value is not None}
    return variables

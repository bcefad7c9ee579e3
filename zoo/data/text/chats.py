"""Recognizes the common layouts of a row, and turns it into a chat or a document."""

import reprlib
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from zoo.data.text.fields import Ledger, is_blank
from zoo.data.text.messages import (
    Message,
    first_of,
    read_history,
    read_messages,
    read_tools,
    truth,
)
from zoo.data.text.rows import ColumnError, RowError, cell_text, named_fields, parse_cell
from zoo.tokenizer.chat_template import RESERVED_VARIABLES
from zoo.tokenizer.conversation import REASONING_FIELDS

LAYOUTS = (
    "messages; conversations; instruction and output; instruction and response; "
    "prompt and completion; question and answer; or text (name other columns as in "
    "--column prompt=COLUMN, or make a text of them with --template)"
)
_TURN_FIELDS = ("messages", "conversations", "conversation")
# The first of each that a row has is taken: Alpaca rows may carry a templated prompt as well.
_QUESTION_FIELDS = ("instruction", "prompt", "question", "input", "query")
_ANSWER_FIELDS = ("output", "response", "completion", "answer")
_CONTEXT_FIELDS = ("input", "context", "passage")
_SYSTEM_FIELDS = ("system", "system_prompt")
_SETTING_FIELDS = ("enable_thinking", "reasoning_effort")  # of a template
_TEMPLATE_FIELDS = ("tools", "functions", "documents", "chat_template_kwargs", *_SETTING_FIELDS)
FRAME_FIELDS = (*_SYSTEM_FIELDS, *_TEMPLATE_FIELDS, "history")  # What `add_frame` reads.
# What only a chat has a place for.
_CHAT_FIELDS = frozenset(
    (*_TURN_FIELDS, *_SYSTEM_FIELDS, *_TEMPLATE_FIELDS, *REASONING_FIELDS, "history")
)
# A row's `reasoning` may be a setting, as in Nemotron's and gpt-oss's data.
_REASONING_SETTINGS: dict[str, dict[str, Any]] = {
    **{word: {"enable_thinking": True} for word in ("on", "true")},
    **{word: {"enable_thinking": False} for word in ("off", "false")},
    **{word: {"reasoning_effort": word} for word in ("low", "medium", "high")},
}
# These are harmless where they are true.
_VERDICT_FIELDS = (
    *("label", "kto_tag", "weight", "train", "correct", "is_correct"),
    *("is_safe", "is_good", "desirable", "accepted", "thumbs_up"),
)

_REFUSED = {
    **dict.fromkeys(("weight", "sample_weight"), "weighs the row, but all rows count alike"),
    **dict.fromkeys(
        (
            *("chosen", "rejected", "chosen_response", "rejected_response", "rejected_messages"),
            *("preferred_output", "non_preferred_output"),
        ),
        "is for preference training: `zoo train dpo` takes prompt, chosen and rejected. To learn "
        "only the better answers, give them as completion, without chosen and rejected",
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
        (*_VERDICT_FIELDS, "labels", "score", "reward", "rating", "helpfulness", "correctness"),
        "says how good an answer is, but every answer would be learnt as good. Keep only the good "
        "rows, without that field",
    ),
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


def rivals_of(named: Collection[str], fields: Collection[str]) -> list[str]:
    """The fields that would be read in place of those that the user has named."""
    sides = [side for side in (_QUESTION_FIELDS, _ANSWER_FIELDS) if first_of(side, named)]
    if first_of(_TURN_FIELDS, named) or ("text" in named and not sides):
        sides = [_QUESTION_FIELDS, _ANSWER_FIELDS]
    rivals = {*_TURN_FIELDS, "text", *(name for side in sides for name in side)} if sides else ()
    return [name for name in fields if name in rivals and name not in named]


def question_field(row: Any) -> str | None:
    return first_of(_QUESTION_FIELDS, named_fields(row, "a row"))


def is_chat(row: Any) -> bool:
    """Or is meant as one, as it is no document."""
    fields = named_fields(row, "a row")
    is_pair = first_of(_QUESTION_FIELDS, fields) and first_of(_ANSWER_FIELDS, fields)
    return bool(is_pair or _turn_field(fields) or "text" not in fields)


def has_seam(row: Any) -> bool:
    """Whether it is a prompt and a completion that were cut from one text: there is a space or a
    line break where they meet, or no prompt at all."""
    fields = named_fields(row, "a row")
    if not _is_plain_pair(fields):
        return False
    return not (fields["prompt"][-1:].strip() and fields["completion"][:1].strip())


def read_pair(row: Any, ledger: Ledger) -> tuple[str, str]:
    """A prompt, and the completion that goes straight on from it."""
    fields = named_fields(row, "a row")
    if not _is_plain_pair(fields):
        raise RowError(
            "other rows are a prompt and its completion as one text, but this has the fields "
            f"{reprlib.repr(list(fields))}. To train all as chats, give them as messages"
        )
    ledger.enter(fields, {"prompt", "completion", *_true_verdicts(fields)})
    return cell_text(fields["prompt"], "prompt"), cell_text(fields["completion"], "completion")


def _is_plain_pair(fields: dict[str, Any]) -> bool:
    sides = [fields.get(name) for name in ("prompt", "completion")]
    if not all(isinstance(side, str) and not is_list(side) for side in sides):
        return False
    given = {name for name, value in fields.items() if not is_blank(value)}
    others = {*_QUESTION_FIELDS, *_CONTEXT_FIELDS} & given - {"prompt"}
    return given.isdisjoint(_CHAT_FIELDS) and all(str(fields[x]) in str(sides[0]) for x in others)


def _true_verdicts(fields: dict[str, Any]) -> set[str]:
    return {name for name in _VERDICT_FIELDS if truth(fields.get(name))}


def make_ledger(for_chats: bool) -> Ledger:
    return Ledger(_REFUSED_IN_CHATS if for_chats else _REFUSED)


def read_document(row: Any, ledger: Ledger) -> str:
    fields = named_fields(row, "a row")
    text = cell_text(fields["text"], "text")
    for name in ("output", "response", "completion"):
        if isinstance(answer := fields.get(name), str) and answer.strip() not in text:
            raise ColumnError(f"it has text and {name}. If the text asks for that, name it prompt")
    ledger.enter(fields, ["text", "weight"] if truth(fields.get("weight")) else ["text"])
    return text


def read_chat(row: Any, ledger: Ledger) -> Chat:
    fields = named_fields(row, "a row")
    given = {name for name, value in fields.items() if not is_blank(value)}
    question, answer = first_of(_QUESTION_FIELDS, fields), first_of(_ANSWER_FIELDS, fields)
    turns = _turn_field(fields)
    used = _true_verdicts(fields)
    if turns:
        messages = read_messages(fields[turns], turns, ledger)
        if answer and answer in given and messages[-1]["role"] != "assistant":
            messages = _as_prompt(messages) + _side(fields, answer, "assistant", ledger)
            used.add(answer)
        used.add(turns)
    elif question and answer:
        prompt = _question(fields, question, ledger)
        messages = _as_prompt(prompt) + _side(fields, answer, "assistant", ledger)
        used |= {question, answer, *_parts(fields, question)}
    else:
        ledger.enter(fields, ())
        raise RowError(f"its fields are {reprlib.repr(list(fields))}, but it needs {LAYOUTS}")
    roles = [message["role"] for message in messages]
    if "assistant" not in roles:
        raise RowError("the assistant has no turn, so there is nothing to learn")
    messages = messages[: len(roles) - roles[::-1].index("assistant")]
    variables = add_frame(messages, fields)
    if name := first_of(REASONING_FIELDS, given):
        reasoning = cell_text(fields[name], name)
        if setting := _REASONING_SETTINGS.get(reasoning.strip().lower()):
            variables = setting | variables
        elif reasoning.strip() not in messages[-1]["content"]:
            messages[-1].setdefault("reasoning_content", reasoning)
        used.add(name)
    if name := first_of(_SYSTEM_FIELDS, given):
        used.add(name)
    ledger.enter(fields, used | {"history", *_TEMPLATE_FIELDS})
    is_pair = not turns and not any(is_list(fields[str(name)]) for name in (question, answer))
    return Chat(messages, variables, is_pair)


def add_frame(messages: list[Message], fields: dict[str, Any]) -> dict[str, Any]:
    """Puts a row's history and system message before the messages, and returns its variables."""
    given = {name for name, value in fields.items() if not is_blank(value)}
    if "history" in given:
        start = messages[0]["role"] == "system"
        messages[start:start] = read_history(fields["history"])
    variables = _variables(fields, given)
    if name := first_of(_SYSTEM_FIELDS, given):
        _add_system(messages, cell_text(fields[name], name), name)
    if _lists_tools(messages[0], variables.get("tools", ())):
        del variables["tools"]
    return variables


def _turn_field(fields: dict[str, Any]) -> str | None:
    """Rows that were joined from several sets have each other's fields, empty."""
    if filled := first_of(_TURN_FIELDS, [name for name in fields if not is_blank(fields[name])]):
        return filled
    has_other = any(not is_blank(fields.get(name)) for name in (*_ANSWER_FIELDS, "text"))
    return None if has_other else first_of(_TURN_FIELDS, fields)


def _as_prompt(messages: list[Message]) -> list[Message]:
    return [each | {"weight": 0} if each["role"] == "assistant" else each for each in messages]


def _parts(fields: dict[str, Any], question: str) -> list[str]:
    """The fields that follow it after a blank line, such as Alpaca's input and Dolly's context."""
    others = () if _is_alpaca(fields) else ("prompt",)
    return [name for name in (*others, "question", *_CONTEXT_FIELDS) if name != question]


def _is_alpaca(fields: dict[str, Any]) -> bool:
    """Then a prompt or a text is only these in some template."""
    return {"instruction", "input", "output"} <= fields.keys()


def _question(fields: dict[str, Any], name: str, ledger: Ledger) -> list[Message]:
    chat = _side(fields, name, "user", ledger)
    asked = chat[-1]["content"]
    for extra in _parts(fields, name):
        part = "" if fields.get(extra) is None else cell_text(fields[extra], extra)
        # A prompt may have been made of the other fields, by a template.
        is_quoted = (name == "prompt" or extra not in _CONTEXT_FIELDS) and part in asked
        is_made = extra == "prompt" and asked.strip() and _holds(part, asked)
        if part.strip() and not (is_quoted or is_made):
            chat[-1]["content"] = "\n\n".join(filter(None, [chat[-1]["content"], part]))
    text = "" if _is_alpaca(fields) else cell_text(fields.get("text") or "", "text")
    if not (_holds(text, asked) or _holds(chat[-1]["content"], text)):
        raise ColumnError(
            f"it has text beside {name}, and neither holds the other. If the text belongs to the "
            "question, name it context. If not, remove it"
        )
    if not chat[-1]["content"].strip() and chat[-1]["role"] == "user":
        raise RowError(f"it asks nothing: {name} is empty")
    return chat


def _holds(text: str, part: str) -> bool:
    return " ".join(part.split()) in " ".join(text.split())


def _lists_tools(message: Message, tools: Any) -> bool:
    """Hermes' rows have their tools in a field, and in the system message as well."""
    if not (tools and message["role"] == "system" and "</tools>" in message["content"]):
        return False
    return all(str(tool["function"].get("name")) in message["content"] for tool in tools)


def _side(fields: dict[str, Any], name: str, role: str, ledger: Ledger) -> list[Message]:
    if is_list(fields[name]):
        return read_messages(fields[name], name, ledger)
    return [{"role": role, "content": cell_text(fields[name], name)}]


def is_list(value: Any) -> bool:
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
    variables = {name: parse_cell(fields[name]) for name in _SETTING_FIELDS if name in given}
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

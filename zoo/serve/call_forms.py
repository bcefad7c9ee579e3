"""Finds the form in which a model writes tool calls: the one that training would teach it."""

import functools
import re
from dataclasses import dataclass, field

from zoo.errors import ZooError
from zoo.serve.errors import ApiError
from zoo.serve.tools import Message, Tools
from zoo.tokenizer import Tokenizer
from zoo.tokenizer.chat_format import PROBE_TOOLS
from zoo.tokenizer.conversation import END_THINK
from zoo.tokenizer.tool_text import with_calls_as_text

PYTHON_TAG = "<|python_tag|>"  # which Llama 3 may write before a call
OPEN_TAG, CLOSE_TAG = "<tool_call>", "</tool_call>"

_QUESTION = {"role": "user", "content": "Hello"}
_CALL = re.compile(r'(.*?)medlar(.*?)\{\s*"x":\s*"damson"\s*\}(.*)', re.DOTALL)


@dataclass(frozen=True)
class CallForm:
    """A call is `opening`, the function's name, `middle`, the arguments as JSON, and `closing`."""

    opening: str = '{"name": "'
    middle: str = '", "parameters": '
    closing: str = "}"
    tokens: dict[str, int] = field(default_factory=dict)  # The added tokens that it may have.

    @property
    def is_bare(self) -> bool:
        """As Llama 3 writes it, and as it is spelled out for a template that has no form."""
        return self.opening.lstrip().startswith("{") and "parameters" in self.middle

    @property
    def is_tagged(self) -> bool:
        """As Qwen writes it."""
        return bool(re.fullmatch(rf'{OPEN_TAG}\s*\{{\s*"name":\s*"', self.opening.lstrip()))

    @property
    def trigger(self) -> str:
        """What tells that calls begin."""
        opening = self.opening.strip()
        return next(filter(opening.startswith, (*self.tokens, OPEN_TAG)), opening)


def call_form(tools: Tools, tokenizer: Tokenizer) -> CallForm:
    form = _find_form(tokenizer) if tools.functions and tokenizer.chat_template else CallForm()
    if form is None:
        raise ApiError(
            "tools is not supported with this model: the server reads a call only as a name and "
            "then JSON, and the chat template writes it in another form. Leave tools out.",
            "tools",
            "unsupported_parameter",
        )
    return form


def with_whole_turns(messages: list[Message], tokenizer: Tokenizer) -> list[Message]:
    """Some templates write only one call of a turn, or no text beside calls."""
    if not any("tool_calls" in each for each in messages) or not tokenizer.tool_format.writes_calls:
        return messages
    takes_text, takes_several = _abilities(tokenizer)
    form, fitted = _find_form(tokenizer), []
    for message in messages:
        calls, has_text = message.get("tool_calls", []), bool(message["content"])
        if not calls or ((takes_text or not has_text) and (takes_several or len(calls) == 1)):
            fitted.append(message)
        elif form and form.is_bare:
            fitted.append(dict(with_calls_as_text(message)))
        else:
            if has_text:
                fitted.append({key: value for key, value in message.items() if key != "tool_calls"})
            rest = {"role": "assistant", "content": ""} if has_text else message
            groups = [calls] if takes_several else [[call] for call in calls]
            fitted += [rest | {"tool_calls": group} for group in groups]
    return fitted


@functools.lru_cache(maxsize=4)
def _find_form(tokenizer: Tokenizer) -> CallForm | None:
    def tokens_in(text: str) -> dict[str, int]:
        added = tokenizer.added_tokens.items()
        return {each: token for each, token in added if each.strip() and each in text + PYTHON_TAG}

    try:
        if not tokenizer.tool_format.writes_calls:
            return CallForm(tokens=tokens_in(""))
        chat = [_QUESTION, _calling("", "damson")]
        tokens, marks = tokenizer.encode_chat_marked(chat, tools=PROBE_TOOLS)
    except ZooError as error:
        raise ApiError(f"tools: {error}", "tools") from error
    answer = tokenizer.decode(token for token, mark in zip(tokens, marks, strict=True) if mark)
    _, has_thought, answer = answer.rpartition(END_THINK)
    if not (found := _CALL.match(answer.lstrip() if has_thought else answer)):
        return None
    opening, middle, closing = found.groups()
    # A call's id is the server's to give.
    closing = "" if "call00000" in closing else tokenizer.without_end(closing).rstrip()
    if not opening.strip() or "medlar" in middle:
        return None
    return CallForm(opening, middle, closing, tokens_in(opening + middle + closing))


@functools.lru_cache(maxsize=4)
def _abilities(tokenizer: Tokenizer) -> tuple[bool, bool]:
    """Whether the template writes text beside a call, and whether several calls in a turn."""

    def writes(text: str, *words: str) -> bool:
        turn = _calling(text, *words)
        results = [
            {"role": "tool", "tool_call_id": call["id"], "content": "quince"}
            for call in turn["tool_calls"]
        ]
        try:
            chat = [_QUESTION, turn, *results]
            tokens = tokenizer.encode_chat(chat, fit_tools=True, tools=PROBE_TOOLS)
        except ZooError:
            return False
        return all(word in tokenizer.decode(tokens) for word in (text, *words))

    return writes("sloe", "damson"), writes("", "damson", "loquat")


def _calling(text: str, *words: str) -> Message:
    functions = ({"name": "medlar", "arguments": {"x": word}} for word in words)
    calls = [
        {"id": f"call{number:05d}", "type": "function", "function": function}
        for number, function in enumerate(functions)
    ]
    return {"role": "assistant", "content": text, "tool_calls": calls}

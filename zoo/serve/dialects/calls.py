"""Finds the form in which a model writes tool calls: the one that training would teach it."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass

from zoo.base.errors import ZooError
from zoo.serve.dialects.arguments import SYNTAXES, Syntax, loosely
from zoo.serve.dialects.thoughts import thought_form
from zoo.serve.errors import ApiError
from zoo.serve.tools import Message
from zoo.tokenizer import Tokenizer
from zoo.tokenizer.chat_format import PROBE_TOOLS
from zoo.tokenizer.tool_text import with_calls_as_text

NAME = "medlar"  # stands for the function's name in a form
PYTHON_TAG = "<|python_tag|>"  # which Llama 3 may write before a call
AWAITING = ("<|call|>", "<|tool_response>", "<|observation|>")  # They ask for the results.

_QUESTION = {"role": "user", "content": "Hello"}
_NUMBER = 7351
_JSON = re.compile(rf'\{{\s*"x":\s*{_NUMBER}\s*\}}')
_ID = re.compile(r"call0000\d")
_TAG = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")
_NAMED = r"(?P<name>[\w.-]{1,64})"
_OBJECT = re.compile(rf'\{{\s*"name":\s*"{NAME}",\s*"(?:parameters|arguments)":\s*\Z')
_ANY_OBJECT = (
    rf'\{{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"(?:name|function)"\s*:\s*"{_NAMED}"\s*'
    r'(?:,\s*"(?:parameters|arguments)"\s*:\s*(?=\{)|(?=\}))'
)
BARE_GLUE = r"(?:[\s;,\[\]]|</?tool_call>)*"  # Models put all of these around bare calls.
# gpt-oss names the function before the channel, as its template does, or after it.
_HARMONY = " to=functions."
_HARMONY_FIRST = f"<|channel|>commentary{_HARMONY}{NAME} <|constrain|>json<|message|>"
_HARMONY_TRIGGERS = (_HARMONY, "<|channel|>commentary to=", "<|channel|>analysis to=")
_HARMONY_HEAD = (
    rf"(?:<\|channel\|>\w+)?\s*to=functions\.{_NAMED}\s*(?:<\|channel\|>\w+\s*)?"
    r"(?:<\|constrain\|>)?\w*\s*<\|message\|>\s*(?=\{)"
)


@dataclass(frozen=True)
class CallForm:
    """Calls are `first` and its arguments, `following` and its arguments for each further call,
    and `closing`."""

    first: str
    following: str  # empty if a turn has only one call
    closing: str
    syntax: Syntax | None = None  # None is JSON

    @property
    def is_bare(self) -> bool:
        """As Llama 3 writes it, and as it is spelled out for a template that has no form."""
        return bool(_OBJECT.match(self.first.lstrip()))

    @property
    def is_wrapped(self) -> bool:
        """Whether the arguments are a member of an object that also has the name."""
        return self.syntax is None and self.first.count("{") > self.first.count("}")

    @property
    def spelled(self) -> str:
        """All the fixed text that calls may have."""
        syntax = vars(self.syntax).values() if self.syntax else ()
        marks = "".join(each for each in syntax if isinstance(each, str))
        return "".join((*self.firsts, self.following, self.closing, marks))

    @property
    def firsts(self) -> tuple[str, ...]:
        """The ways to write `first`."""
        return (self.first, _HARMONY_FIRST) if self.first.startswith(_HARMONY) else (self.first,)

    @property
    def trigger(self) -> str:
        """What tells that calls begin: the text up to the end of the first tag, or to the name.
        Where the name comes first, it is that with its tag."""
        first = self.first.lstrip("\n")
        tag = _TAG.search(first := first.partition(NAME)[0] or first)
        return first[: tag.end()] if tag else first.partition(NAME)[0]

    def triggers(self, names: Iterable[str]) -> set[str]:
        if self.first.startswith(_HARMONY):
            return set(_HARMONY_TRIGGERS)
        return set() if self.is_bare else {self.trigger.replace(NAME, name) for name in names}

    @functools.cached_property
    def first_head(self) -> re.Pattern[str]:
        """Matches up to the arguments, and captures the `name`."""
        if self.is_bare:
            return re.compile(BARE_GLUE + _ANY_OBJECT)
        is_harmony = self.first.startswith(_HARMONY)
        return re.compile(_HARMONY_HEAD if is_harmony else self._head(self.first))

    @functools.cached_property
    def following_head(self) -> re.Pattern[str]:
        if self.is_bare or not self.following:
            return self.first_head
        return re.compile(self._head(self._beyond(self.following)))

    @functools.cached_property
    def ending(self) -> re.Pattern[str]:
        """Matches as much of `closing` as a reply has."""
        marks = re.findall(rf"{_TAG.pattern}|\S", self._beyond(self.closing))
        parts = (rf"(?:\s*{re.escape(mark)})?" for mark in marks)
        return re.compile(BARE_GLUE if self.is_bare else "".join(parts))

    def _beyond(self, text: str) -> str:
        """What follows the call before it."""
        return text.partition("}")[2] if self.is_wrapped else text

    def _head(self, text: str) -> str:
        if found := _OBJECT.search(text):
            return rf"\s*{loosely(text[: found.start()])}\s*{_ANY_OBJECT}"
        pattern = _ID.sub(r"\\w*", loosely(text))
        pattern = pattern.replace(NAME, rf"\s*{_NAMED}", 1).replace(NAME, "(?P=name)")
        return rf"\s*{pattern}" + (r"\s*(?=\{)" if self.syntax is None else r"(?=[^\w.-])")


BARE = CallForm(f'{{"name": "{NAME}", "parameters": ', "", "}")
_OPEN_TAGGED = f'<tool_call>\n{{"name": "{NAME}", "arguments": '
TAGGED = CallForm(_OPEN_TAGGED, f"}}\n</tool_call>\n{_OPEN_TAGGED}", "}\n</tool_call>")


def call_form(tokenizer: Tokenizer) -> CallForm:
    if (form := _find_form(tokenizer)) is None:
        raise ApiError(
            "tools is not supported with this model: its chat template writes calls in a form "
            "that the server cannot read back. Leave tools out.",
            "tools",
            "unsupported_parameter",
        )
    return form


def with_whole_turns(messages: list[Message], tokenizer: Tokenizer) -> list[Message]:
    """Some templates write only one call of a turn, or no text beside calls."""
    if not any("tool_calls" in each for each in messages) or not tokenizer.tool_format.writes_calls:
        return messages
    takes_text, takes_several, takes_both = _abilities(tokenizer)
    form, fitted = _find_form(tokenizer), []
    for message in messages:
        calls, thought = message.get("tool_calls", []), message.get("reasoning_content")
        if calls and thought and message["content"] and takes_text and not takes_both:
            thought += f"\n\n{message['content']}"
            message = message | {"content": "", "reasoning_content": thought}
        has_text = bool(message["content"])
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


@functools.lru_cache(maxsize=64)
def _find_form(tokenizer: Tokenizer) -> CallForm | None:
    try:
        if not tokenizer.tool_format.writes_calls:
            return TAGGED if tokenizer.tool_format.asks_for_tags else BARE
        answer = _written(tokenizer, 1 + _abilities(tokenizer)[1])
    except ZooError as error:
        raise ApiError(f"tools: {error}", "tools") from error
    for syntax in (None, *SYNTAXES):
        parts = answer.split(syntax.write("x", _NUMBER)) if syntax else _JSON.split(answer)
        if len(parts) > 1 and NAME in parts[0] and parts[0].strip() != NAME:
            closing = tokenizer.without_end(parts[-1]).rstrip()
            closing = functools.reduce(str.removesuffix, AWAITING, closing)
            form = CallForm(parts[0], "".join(parts[1:-1]), closing, syntax)
            return form if form.trigger.strip() else None
    return None


def _written(tokenizer: Tokenizer, count: int) -> str:
    """An answer of so many calls, from the end of any empty thought or message."""
    chat = [_QUESTION, _calling("", *[_NUMBER] * count)]
    tokens, marks = tokenizer.encode_chat_marked(chat, tools=PROBE_TOOLS)
    answer = tokenizer.decode(token for token, mark in zip(tokens, marks, strict=True) if mark)
    before, name, after = answer.partition(NAME)
    form = thought_form(tokenizer.template_for(PROBE_TOOLS))
    return before.rpartition(form.resuming or form.closing)[2].lstrip("\n") + name + after


@functools.lru_cache(maxsize=64)
def _abilities(tokenizer: Tokenizer) -> tuple[bool, bool, bool]:
    """Whether the template writes text beside a call, several calls in a turn, and the text of a
    turn that also has reasoning."""

    def writes(text: str, *words: str, **more: str) -> bool:
        turn: Message = _calling(text, *words) | more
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

    both = writes("sloe", "damson", reasoning_content="rowan")
    return writes("sloe", "damson"), writes("", "damson", "loquat"), both


def _calling(text: str, *values: object) -> Message:
    functions = ({"name": NAME, "arguments": {"x": value}} for value in values)
    calls = [
        {"id": f"call{number:05d}", "type": "function", "function": function}
        for number, function in enumerate(functions)
    ]
    return {"role": "assistant", "content": text, "tool_calls": calls}

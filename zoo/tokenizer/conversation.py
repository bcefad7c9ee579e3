"""A conversation as a template sees it: checked, with its markers hidden, and ready to render."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import accumulate
from typing import Any

from zoo.base.errors import ZooError
from zoo.tokenizer.chat_template import MAX_CHARACTERS, render
from zoo.tokenizer.markers import Markers

Message = Mapping[str, Any]
Span = tuple[int, int]  # Its first character, and the one after its last.

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
THINK, END_THINK = "<think>", "</think>"  # An assistant's own markers, which templates look for.


@dataclass(frozen=True)
class Renderer:
    """A template with its variables. Its texts are for `Markers.prepare`."""

    template: str
    markers: Markers
    variables: dict[str, Any]
    wants_parts: bool = False  # Templates for pictures read only a list as a message's content.
    limit: int = MAX_CHARACTERS
    now: datetime | None = None

    @property
    def tag(self) -> str:
        """A word that no conversation holds, and that survives a template's filters."""
        return f"_{self.markers.secret}_"

    @property
    def veiled_end_think(self) -> str:
        """Comes out as </think>, but a template cannot cut the reasoning off at it."""
        return f"_{self.markers.secret}-"

    def text(self, messages: Sequence[Message], prompt: bool = False) -> str:
        return self.text_and_blocks(messages, prompt)[0]

    def text_and_blocks(
        self, messages: Sequence[Message], prompt: bool = False
    ) -> tuple[str, list[Span]]:
        """With the spans that the template itself marks as the assistant's."""
        given = list(map(_with_parts, messages) if self.wants_parts else messages)
        variables = self.variables | {"messages": given, "add_generation_prompt": prompt}
        try:
            pieces = render(self.template, variables, self.limit, self.now)
        except ZooError as error:  # It may quote a message, and must not give the secret away.
            raise type(error)(re.sub(r"\d{20,}", "", self.markers.reveal(str(error)))) from None
        pieces = [piece.replace(self.veiled_end_think, END_THINK) for piece in pieces]
        edges = list(accumulate(map(len, pieces)))
        return "".join(pieces), list(zip(edges[::2], edges[1::2], strict=False))

    def continued(self, messages: Sequence[Message]) -> str:
        """The text up to the end of the last message's content, as transformers cuts it."""
        if not messages or "content" not in messages[-1]:
            raise ZooError("continue_final_message needs a last message that has content.")
        last = {**messages[-1], "content": f"{messages[-1]['content']}{self.tag} "}
        before, tag, after = self.text([*messages[:-1], last]).rpartition(self.tag)
        if not tag:
            raise ZooError(
                "continue_final_message is set, but the chat template leaves that message's "
                "content out."
            )
        return before if after.startswith(" ") else before.rstrip()

    def end_of(self, messages: Sequence[Message], number: int, prompt: bool = False) -> int | None:
        """How far from the text's end a message's words stop, if the template writes them.

        Of a message that calls tools, that is the name in its last call.
        """
        message = dict(messages[number])
        if calls := message.get("tool_calls"):
            function = calls[-1].get("function", {})
            function = {**function, "name": f"{function.get('name')}{self.tag}"}
            message["tool_calls"] = [*calls[:-1], {**calls[-1], "function": function}]
        else:
            words = message["content"].rstrip()
            message["content"] = words + self.tag + message["content"][len(words) :]
        return self._after_tag(messages, number, message, prompt)

    def start_of(self, messages: Sequence[Message], number: int) -> int | None:
        """How far from the text's end a message's content starts."""
        content = messages[number].get("content") or ""
        words = content.lstrip()
        content = content[: len(content) - len(words)] + self.tag + words
        return self._after_tag(messages, number, {**messages[number], "content": content}, False)

    def _after_tag(
        self, messages: Sequence[Message], number: int, tagged: Message, prompt: bool
    ) -> int | None:
        text = self.text([*messages[:number], tagged, *messages[number + 1 :]], prompt)
        _, tag, after = text.partition(self.tag)
        return len(after.replace(tag, "")) if tag else None


def prepare_messages(messages: Sequence[Message], markers: Markers) -> list[dict[str, Any]]:
    """As transformers passes them on: without nulls, and with reasoning under both its names."""
    prepared = []
    for message in map(_checked, messages):
        own = (THINK, END_THINK) if message["role"] == "assistant" else ()
        fields = markers.hide({k: v for k, v in message.items() if v is not None}, own, depth=2)
        if names := [name for name in REASONING_FIELDS if name in fields]:
            fields = {"thinking": fields[names[0]], **fields, "reasoning_content": fields[names[0]]}
        prepared.append(fields)
    return prepared


def _checked(message: Any) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise ZooError(f"a message needs a role and a content, unlike {reprlib.repr(message)}.")
    content = message.get("content")
    if not (isinstance(content, str) or (content is None and message.get("tool_calls"))):
        raise ZooError(f"a message's content must be text, unlike {reprlib.repr(message)}.")
    return message


def _with_parts(message: Message) -> Message:
    return {**message, "content": [{"type": "text", "text": message.get("content") or ""}]}

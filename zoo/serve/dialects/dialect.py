"""All that one request's replies may hold beside plain text."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from zoo.serve.dialects.calls import PYTHON_TAG, CallForm
from zoo.serve.dialects.thoughts import Thinking
from zoo.serve.tools import Tools
from zoo.tokenizer import Tokenizer


@dataclass(frozen=True)
class Dialect:
    thinking: Thinking
    tools: Tools
    calls: CallForm | None  # if any tool is offered
    tokens: Mapping[str, int]  # the added tokens that its marks have
    shown: Mapping[int, str]  # those of them that are special, and that a reader must see

    @classmethod
    def of(
        cls, tokenizer: Tokenizer, thinking: Thinking, tools: Tools, calls: CallForm | None
    ) -> Self:
        form = thinking.form
        text = "".join((form.opening, form.closing, *form.headers, calls.spelled if calls else ""))
        added = tokenizer.added_tokens
        tokens = {each: token for each, token in added.items() if each in text and each.strip()}
        shown = {token: each for each, token in tokens.items() if not tokenizer.has_text(token)}
        if calls and PYTHON_TAG in added:
            tokens[PYTHON_TAG] = added[PYTHON_TAG]
        return cls(thinking, tools, calls, tokens, shown)

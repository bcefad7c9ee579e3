"""Puts tools, calls and results into a form that the model's template writes whole."""

import functools
import re
from enum import Enum, auto
from typing import Any, NamedTuple

from zoo.errors import ZooError
from zoo.serve.tools import Message, Tools
from zoo.tokenizer import Tokenizer
from zoo.tokenizer.tool_text import spell_out, with_calls_as_text


class CallStyle(Enum):
    NONE = auto()  # The chat has nothing to do with tools.
    SPELLED = auto()  # They are ordinary text, which asks for bare calls.
    BARE = auto()  # The template writes {"name": ..., "parameters": {...}}, as Llama 3's does.
    TAGGED = auto()  # It writes <tool_call>{"name": ..., "arguments": {...}}, as Qwen's does.


_CALLS = {
    CallStyle.BARE: r'"name":\s*"f",\s*"parameters":\s*\{\s*"x":\s*"damson"',
    CallStyle.TAGGED: r'<tool_call>\s*\{"name":\s*"f",\s*"arguments":\s*\{\s*"x":\s*"damson"',
}


class _Abilities(NamedTuple):
    """What a template writes, of what it is given."""

    system: bool  # a system message
    style: CallStyle  # SPELLED, unless it writes tools, results, and calls that can be read back
    whole_turns: bool  # a turn's text and all of its calls; Llama 3's takes just one call


def choose_style(
    messages: list[Message], tools: Tools, tokenizer: Tokenizer, is_held: bool
) -> CallStyle:
    """A reply `is_held` to a grammar, which can tell only a bare call from other text."""
    if not tools.functions and not any(x["role"] == "tool" or "tool_calls" in x for x in messages):
        return CallStyle.NONE
    style = _probe(tokenizer).style
    is_ambiguous = is_held and tools.functions and not tools.required
    return CallStyle.SPELLED if style is CallStyle.TAGGED and is_ambiguous else style


def fit_to_template(
    messages: list[Message], tools: Tools, style: CallStyle, tokenizer: Tokenizer
) -> tuple[list[Any], list[dict[str, Any]] | None]:
    """The messages and the tools to give it. What it cannot write becomes ordinary text."""
    if style is CallStyle.NONE:
        return messages, None
    abilities = _probe(tokenizer)
    if style is CallStyle.SPELLED:
        return spell_out(messages, tools.described(), abilities.system), None
    fitted = [
        each if abilities.whole_turns or _is_one_call(each) else with_calls_as_text(each)
        for each in messages
    ]
    return fitted, tools.described() or None


def _is_one_call(message: Message) -> bool:
    return len(message.get("tool_calls", ())) == 1 and not message["content"]


@functools.lru_cache(maxsize=4)
def _probe(tokenizer: Tokenizer) -> _Abilities:
    def written(*messages: Message, **variables: Any) -> str:
        try:
            return tokenizer.decode(tokenizer.encode_chat(messages, **variables))
        except ZooError:
            return ""

    def with_calls(text: str, *words: str) -> str:
        ids = [f"call{number:05d}" for number in range(len(words))]
        calls = [
            {"id": id, "type": "function", "function": {"name": "f", "arguments": {"x": word}}}
            for id, word in zip(ids, words, strict=True)
        ]
        results = [{"role": "tool", "tool_call_id": id, "content": "quince"} for id in ids]
        turn = {"role": "assistant", "content": text, "tool_calls": calls}
        parameters = {"type": "object", "properties": {"x": {"type": "string", "description": ""}}}
        function = {"name": "f", "description": "medlar", "parameters": parameters}
        return written(question, turn, *results, tools=[{"type": "function", "function": function}])

    question = {"role": "user", "content": "Hello"}
    one, two = with_calls("", "damson"), with_calls("sloe", "damson", "loquat")
    styles = _CALLS if "medlar" in one and "quince" in one else {}
    return _Abilities(
        system="medlar" in written({"role": "system", "content": "medlar"}, question),
        style=next((each for each in styles if re.search(styles[each], one)), CallStyle.SPELLED),
        whole_turns=all(word in two for word in ("sloe", "damson", "loquat")),
    )

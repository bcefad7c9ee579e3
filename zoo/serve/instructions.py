"""Moves a chat's system messages to where its template writes them.

Many templates know only one, at the start, and leave any other out in silence. Mistral's write even
that one only beside a question that comes last.
"""

import functools

from zoo.base.errors import ZooError
from zoo.serve.tools import Message
from zoo.tokenizer import Tokenizer
from zoo.tokenizer.chat_format import PROBE_TOOLS

_ID = "call00001"
_CALL = {"name": "medlar", "arguments": {"x": "sloe"}}
_PROBES: dict[str, Message] = {
    "user": {"role": "user", "content": "Hello"},
    "assistant": {"role": "assistant", "content": "Yes"},
    "call": {
        **{"role": "assistant", "content": ""},
        "tool_calls": [{"id": _ID, "type": "function", "function": _CALL}],
    },
    "tool": {"role": "tool", "tool_call_id": _ID, "content": "Yes"},
}
# By the role of a chat's last message, the shortest chat that ends so.
_ENDINGS = {
    "system": ("system",),
    "assistant": ("system", "user", "assistant"),
    "tool": ("system", "user", "call", "tool"),
}


def with_all_instructions(
    messages: list[Message], tokenizer: Tokenizer, has_tools: bool
) -> list[Message]:
    writes = functools.partial(_writes, tokenizer, has_tools)
    systems = [each for each in messages if each["role"] == "system"]
    others = [each for each in messages if each["role"] != "system"]
    if not systems:
        return messages
    text = "\n\n".join(each["content"] for each in systems)
    come_first = messages[: len(systems)] == systems
    if len(systems) > 1 or not come_first:
        between = () if come_first else ("user", "assistant")
        if writes("system", *between, "system", "user"):
            return messages
        messages = [{"role": "system", "content": text}, *others]
    ending = _ENDINGS.get(messages[-1]["role"])
    if not ending or writes(*ending) is not False:
        return messages
    if not (asked := [number for number, each in enumerate(others) if each["role"] == "user"]):
        return [{"role": "user", "content": text}, *others]
    question = others[asked[-1]]
    others[asked[-1]] = question | {"content": f"{text}\n\n{question['content']}"}
    return others


@functools.lru_cache(maxsize=256)
def _writes(tokenizer: Tokenizer, has_tools: bool, *kinds: str) -> bool | None:
    """Whether the template writes each system message of such a chat. None if it refuses it."""
    words = [f"quince{number}" for number, kind in enumerate(kinds) if kind == "system"]
    systems = ({"role": "system", "content": word} for word in words)
    chat = [next(systems) if kind == "system" else _PROBES[kind] for kind in kinds]
    try:
        tokens = tokenizer.encode_chat(
            chat, fit_tools=True, tools=PROBE_TOOLS if has_tools else None
        )
    except ZooError:
        return None
    return all(word in tokenizer.decode(tokens) for word in words)

"""POST /v1/chat/completions."""

import secrets
from collections import Counter
from collections.abc import Iterator
from typing import Any

from zoo.decoding.sampling import MAX_ALTERNATIVES
from zoo.serve.errors import ApiError
from zoo.serve.fields import Fields
from zoo.serve.formats import read_format
from zoo.serve.job import ChoicesJob, Json
from zoo.serve.messages import read_messages
from zoo.serve.prompts import Conversation
from zoo.serve.reply import Delta
from zoo.serve.served import Served
from zoo.serve.tools import read_tools
from zoo.serve.turns import Turn
from zoo.serve.unsupported import IN_CHATS

_FIELDS = {"content": "content", "reasoning": "reasoning_content"}


class ChatJob(ChoicesJob):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: Fields, served: Served, client: bytes) -> None:
        super().__init__(body, served, client)
        body.refuse_all(IN_CHATS)
        tools, form, alternatives = read_tools(body), read_format(body), _read_alternatives(body)
        messages = read_messages(body, served.context)
        chat = Conversation(messages, tools, "messages", (body, "reasoning_effort"))
        self._turn = Turn(self, body, chat, form, alternatives)
        self._opened: set[int] = set()
        self._calls: Counter[int] = Counter()  # of each choice

    def choice(self, delta: Delta) -> Json:
        message: Json = {"role": "assistant", "content": "", "refusal": None}
        for kind, text in self._turn.read(delta):
            if kind == "call":
                message.setdefault("tool_calls", []).append(_open_call(text))
            elif kind == "arguments":
                message["tool_calls"][-1]["function"]["arguments"] += text
            else:
                message[_FIELDS[kind]] = message.get(_FIELDS[kind], "") + text
        if "tool_calls" in message:
            message["content"] = message["content"] or None
        return {
            "index": delta.index,
            "message": message,
            "logprobs": self._logprobs(delta),
            "finish_reason": self._finish_reason(delta),
        }

    def chunk_choices(self, delta: Delta) -> Iterator[Json]:
        def choice(change: Json, **rest: Any) -> Json:
            plain = {"index": delta.index, "delta": change, "logprobs": None, "finish_reason": None}
            return plain | rest

        if delta.index not in self._opened:
            self._opened.add(delta.index)
            yield choice({"role": "assistant", "content": ""})
        changes = [self._change(delta.index, *piece) for piece in self._turn.read(delta)]
        ends = self.replies[delta.index].sequence.end_tokens
        if any(each.token not in ends for each in delta.scored):
            first = changes.pop(0) if changes else {"content": ""}
            yield choice(first, logprobs=self._logprobs(delta))
        yield from map(choice, changes)
        if delta.finish_reason:
            yield choice({}, finish_reason=self._finish_reason(delta))

    def _change(self, index: int, kind: str, text: str) -> Json:
        if kind in _FIELDS:
            return {_FIELDS[kind]: text}
        self._calls[index] += kind == "call"
        call = _open_call(text) if kind == "call" else {"function": {"arguments": text}}
        return {"tool_calls": [{"index": self._calls[index] - 1, **call}]}

    def _finish_reason(self, delta: Delta) -> str | None:
        return "tool_calls" if self._turn.ends_in_calls(delta) else delta.finish_reason

    def _logprobs(self, delta: Delta) -> Json | None:
        if self.replies[delta.index].sequence.alternatives is None:
            return None
        return {"content": self.token_logprobs(delta), "refusal": None}


def _open_call(name: str) -> Json:
    function = {"name": name, "arguments": ""}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}


def _read_alternatives(body: Fields) -> int | None:
    count = body.integer("top_logprobs", 0, MAX_ALTERNATIVES)
    if body.get("logprobs", bool):
        return count or 0
    if count:
        raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
    return None

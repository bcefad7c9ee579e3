"""POST /v1/chat/completions."""

import secrets
from dataclasses import replace
from typing import Any

from zoo.decoding.sampling import MAX_ALTERNATIVES
from zoo.serve.call_forms import call_form
from zoo.serve.calls import CallPiece, make_reader
from zoo.serve.errors import ApiError
from zoo.serve.fields import Fields
from zoo.serve.formats import compile_format, read_format
from zoo.serve.job import Job, Json, Served, finite
from zoo.serve.messages import read_messages
from zoo.serve.options import fit_context, read_limit
from zoo.serve.prompts import read_prompt
from zoo.serve.reply import Delta
from zoo.serve.tools import read_tools
from zoo.serve.unsupported import IN_CHATS


class ChatJob(Job):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: Fields, served: Served, client: bytes) -> None:
        super().__init__(body, served, client)
        body.refuse_all(IN_CHATS)
        tools, form, alternatives = read_tools(body), read_format(body), _read_alternatives(body)
        asked, usual = read_limit(body, 1), served.defaults.max_tokens
        messages, tokenizer = read_messages(body, served.context), served.tokenizer
        calls = call_form(tools, tokenizer)
        prompt = read_prompt(body, messages, tools, tokenizer, served.context)
        max_tokens = fit_context(len(prompt), asked, usual, served.context, "messages")
        stops = () if tools.required else self.options.stops  # They could only cut the call.
        marks = {} if calls.is_bare else calls.tokens
        shown = {token: text for text, token in marks.items() if not tokenizer.has_text(token)}
        self.options = replace(self.options, stops=stops + tokenizer.stop_texts, shown=shown)
        grammar = compile_format(form, self.compile, tools, calls)
        self.add_replies(prompt, max_tokens, alternatives, grammar)
        self._readers = [make_reader(tools, calls) for _ in self.replies]
        self._opened: set[int] = set()

    def choice(self, delta: Delta) -> Json:
        content, pieces = self._readers[delta.index].push(delta.text, last=True)
        calls: list[Json] = []
        for piece in pieces:
            if piece.name:
                calls.append(_open_call(piece))
            else:
                calls[-1]["function"]["arguments"] += piece.arguments
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if calls:
            message |= {"content": content or None, "tool_calls": calls}
        return {
            "index": delta.index,
            "message": message,
            "logprobs": self._logprobs(delta),
            "finish_reason": self._finish_reason(delta),
        }

    def chunk_choices(self, delta: Delta) -> list[Json]:
        def choice(change: Json, **rest: Any) -> Json:
            plain = {"index": delta.index, "delta": change, "logprobs": None, "finish_reason": None}
            return plain | rest

        choices = []
        if delta.index not in self._opened:
            self._opened.add(delta.index)
            choices.append(choice({"role": "assistant", "content": ""}))
        content, pieces = self._readers[delta.index].push(delta.text, bool(delta.finish_reason))
        for piece in pieces:
            call = _open_call(piece) if piece.name else {"function": {"arguments": piece.arguments}}
            choices.append(choice({"tool_calls": [{"index": piece.index, **call}]}))
        ends = self.replies[delta.index].sequence.end_tokens
        if content or any(each.token not in ends for each in delta.scored):
            choices.append(choice({"content": content}, logprobs=self._logprobs(delta)))
        if delta.finish_reason:
            choices.append(choice({}, finish_reason=self._finish_reason(delta)))
        return choices

    def _finish_reason(self, delta: Delta) -> str | None:
        has_calls = self._readers[delta.index].is_whole and delta.finish_reason == "stop"
        return "tool_calls" if has_calls else delta.finish_reason

    def _logprobs(self, delta: Delta) -> Json | None:
        def entry(token: int, logprob: float) -> Json:
            name, content = self.served.spelling.spell(token)
            return {"token": name, "logprob": finite(logprob), "bytes": list(content)}

        sequence = self.replies[delta.index].sequence
        if sequence.alternatives is None:
            return None
        content = (
            entry(token, score.logprob) | {"top_logprobs": [entry(*x) for x in score.alternatives]}
            for token, _, score in delta.scored
            if token not in sequence.end_tokens
        )
        return {"content": content, "refusal": None}


def _open_call(piece: CallPiece) -> Json:
    function = {"name": piece.name, "arguments": piece.arguments}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}


def _read_alternatives(body: Fields) -> int | None:
    count = body.integer("top_logprobs", 0, MAX_ALTERNATIVES)
    if body.get("logprobs", bool):
        return count or 0
    if count:
        raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
    return None

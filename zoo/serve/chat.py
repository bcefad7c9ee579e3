"""POST /v1/chat/completions."""

import json
import secrets
from dataclasses import replace
from typing import Any

from zoo.decoding.sampling import MAX_ALTERNATIVES
from zoo.errors import ZooError
from zoo.serve.errors import ApiError
from zoo.serve.fields import Fields
from zoo.serve.grammar import Matcher
from zoo.serve.job import Job, Json, Served, finite
from zoo.serve.messages import read_messages
from zoo.serve.options import check_characters, fit_context, read_options
from zoo.serve.reply import Delta
from zoo.serve.tools import (
    CALL_TAG,
    CallPiece,
    CallReader,
    Message,
    Tools,
    knows_tools,
    read_tools,
    spell_out,
)

# Each with its remedy, and the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "functions": ("Use tools.", []),
    "function_call": ("Use tool_choice.", "none"),
    "audio": ("The model writes only text.",),
    "modalities": ("The model writes only text.", ["text"], []),
    "web_search_options": ("Offer the model a search function in tools.",),
    "moderation": ("Leave it out.",),
    "reasoning_effort": ("The model has no such setting.", "none"),
    "verbosity": ("The model has no such setting.", "medium"),
}


class ChatJob(Job):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: Fields, served: Served) -> None:
        super().__init__(served, read_options(body, served.vocabulary))
        for name, details in _UNSUPPORTED.items():
            body.refuse(name, *details)
        messages, tools = read_messages(body), read_tools(body)
        if tools.required:  # a stop string could only cut the call
            self.options = replace(self.options, stops=())
        limits = body.integer("max_completion_tokens", 1), body.integer("max_tokens", 1)
        if (alternatives := _read_alternatives(body)) is not None:
            served.spelling.load("logprobs")
        prompt = _encode(messages, tools, served)
        max_tokens = fit_context(len(prompt), limits[0] or limits[1], served.context, "messages")
        self.add_replies(prompt, max_tokens, alternatives, matcher=_matcher(body, tools, served))
        self._readers = [CallReader(tools) for _ in self.replies]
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
        logprobs = self._logprobs(delta)
        if content or (logprobs and logprobs["content"]):
            choices.append(choice({"content": content}, logprobs=logprobs))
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
        content = [
            entry(token, score.logprob) | {"top_logprobs": [entry(*x) for x in score.alternatives]}
            for token, _, score in delta.scored
            if token not in sequence.end_tokens
        ]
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


def _encode(messages: list[Message], tools: Tools, served: Served) -> list[int]:
    tokenizer = served.tokenizer
    if tokenizer.chat_template is None:
        raise ApiError(
            f"{served.name} has no chat template: it continues text. Use /v1/completions, or "
            "serve an instruction-tuned model.",
            "messages",
            "no_chat_template",
        )
    text = json.dumps([messages, tools.functions], ensure_ascii=False)
    check_characters(len(text), served.context, "messages")
    try:
        if knows_tools(tokenizer.chat_template):
            prompt = tokenizer.encode_chat(messages, tools=tools.described() or None)
        else:
            prompt = tokenizer.encode_chat(spell_out(messages, tools))
    except ZooError as error:
        raise ApiError(f"messages: {error}", "messages") from error
    if not prompt:
        raise ApiError("the model's template makes no tokens of these messages.", "messages")
    return prompt


def _matcher(body: Fields, tools: Tools, served: Served) -> Matcher | None:
    form, answers = body.child("response_format"), []
    kind = form.choice("type", ("text", "json_object", "json_schema"), "text")
    if kind == "json_object":
        answers.append({"type": "object"})
    elif kind == "json_schema":
        form.require("json_schema")
        answers.append(form.child("json_schema").get("schema", dict, {"type": "object"}))
    if not (tools.required or answers or tools.strict):
        return None
    matcher = served.spelling.matcher
    calls = tools.schemas(matcher)
    if answers and not tools.required:
        return matcher(answers + calls, "response_format", tag=CALL_TAG if calls else "")
    return matcher(calls, "tools", prose=not tools.required, tag=CALL_TAG)
